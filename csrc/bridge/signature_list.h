// The signatures of the aten ops that get an unboxed kernel. An op whose signature is missing here
// works all the same, through the boxed bridge, and a signature that no op has does no harm.
#pragma once

#include "bridge/signature.h"

namespace unimem::signatures {

template <typename T>
inline constexpr std::string_view kSpelling = {};

// A short name for a C++ type, and its Parameter::spelling.
#define UNIMEM_TYPE(name, spelling, ...) \
  using name = __VA_ARGS__;              \
  template <>                            \
  inline constexpr std::string_view kSpelling<name> = spelling

UNIMEM_TYPE(In, "Tensor", const at::Tensor&);
UNIMEM_TYPE(Out, "Tensor!", at::Tensor&);
UNIMEM_TYPE(MaybeIn, "Tensor?", const std::optional<at::Tensor>&);
UNIMEM_TYPE(Ins, "Tensor[]", const at::ITensorListRef&);
UNIMEM_TYPE(Indices, "Tensor?[]", const unimem::Indices&);
UNIMEM_TYPE(Int, "int", int64_t);
UNIMEM_TYPE(MaybeInt, "int?", std::optional<int64_t>);
UNIMEM_TYPE(Ints, "int[]", at::IntArrayRef);
UNIMEM_TYPE(MaybeInts, "int[]?", at::OptionalIntArrayRef);
UNIMEM_TYPE(Sym, "SymInt", c10::SymInt);
UNIMEM_TYPE(MaybeSym, "SymInt?", std::optional<c10::SymInt>);
UNIMEM_TYPE(Syms, "SymInt[]", c10::SymIntArrayRef);
UNIMEM_TYPE(MaybeSyms, "SymInt[]?", at::OptionalSymIntArrayRef);
UNIMEM_TYPE(Real, "float", double);
UNIMEM_TYPE(MaybeReal, "float?", std::optional<double>);
UNIMEM_TYPE(Number, "Scalar", const at::Scalar&);
UNIMEM_TYPE(MaybeNumber, "Scalar?", const std::optional<at::Scalar>&);
UNIMEM_TYPE(Bool, "bool", bool);
UNIMEM_TYPE(MaybeBool, "bool?", std::optional<bool>);
UNIMEM_TYPE(Mask2, "bool[]2", std::array<bool, 2>);
UNIMEM_TYPE(Mask3, "bool[]3", std::array<bool, 3>);
UNIMEM_TYPE(Text, "str", std::string_view);
UNIMEM_TYPE(MaybeText, "str?", std::optional<std::string_view>);
UNIMEM_TYPE(Dtype, "ScalarType", at::ScalarType);
UNIMEM_TYPE(MaybeDtype, "ScalarType?", std::optional<at::ScalarType>);
UNIMEM_TYPE(MaybeLayout, "Layout?", std::optional<at::Layout>);
UNIMEM_TYPE(MaybeDevice, "Device?", std::optional<at::Device>);
UNIMEM_TYPE(MaybeGenerator, "Generator?", std::optional<at::Generator>);
UNIMEM_TYPE(New, "Tensor", at::Tensor);
UNIMEM_TYPE(New2, "Tensor Tensor", std::tuple<New, New>);
UNIMEM_TYPE(New3, "Tensor Tensor Tensor", std::tuple<New, New, New>);
UNIMEM_TYPE(Out2, "Tensor! Tensor!", std::tuple<Out, Out>);
UNIMEM_TYPE(Out3, "Tensor! Tensor! Tensor!", std::tuple<Out, Out, Out>);

#undef UNIMEM_TYPE

template <typename... Functions>
struct List {};

// clang-format off
using All = List<
    New(In), New(In, In), New(In, In, In), New(In, In, In, In, In, Int), New(In, In, In, Int),
    New(In, In, In, Int, In), New(In, In, In, MaybeIn, Int), New(In, In, In, MaybeIn, Int, Sym, In),
    New(In, In, In, MaybeInt), New(In, In, In, Number), New(In, In, In, Number, Number),
    New(In, In, In, Number, Number, MaybeIn, Int), New(In, In, In, Number, Number, Bool),
    New(In, In, In, Real, In), New(In, In, In, Bool), New(In, In, In, Bool, Bool), New(In, In, Int),
    New(In, In, Int, Dtype), New(In, In, Int, Int, Bool), New(In, In, Int, Real),
    New(In, In, Ints, Ints, In), New(In, In, Ints, Ints, Ints, Ints, Bool, In),
    New(In, In, Ints, Ints, Ints, Bool, Bool, MaybeInt), New(In, In, MaybeGenerator),
    New(In, In, MaybeIn, Int), New(In, In, MaybeInt, MaybeInt), New(In, In, MaybeReal),
    New(In, In, MaybeText), New(In, In, Number), New(In, In, Number, Number),
    New(In, In, Number, Number, MaybeIn, Int), New(In, In, Number, Bool), New(In, In, Real),
    New(In, In, Real, In), New(In, In, Real, MaybeInt), New(In, In, Sym, Sym, Bool),
    New(In, In, Syms), New(In, In, Syms, Ints, Ints), New(In, In, Syms, MaybeIn, Syms, Syms),
    New(In, In, Syms, MaybeIn, Syms, Syms, Syms),
    New(In, In, Syms, MaybeIn, Syms, Syms, Syms, Syms), New(In, In, Text), New(In, In, Bool),
    New(In, In, Bool, Bool), New(In, In, Bool, Bool, MaybeText, MaybeIn),
    New(In, In, Bool, Bool, Bool), New(In, Indices), New(In, Int), New(In, Int, In),
    New(In, Int, In, In), New(In, Int, In, In, Number), New(In, Int, In, In, Text),
    New(In, Int, In, In, Text, Bool), New(In, Int, In, Number), New(In, Int, In, Number, Text),
    New(In, Int, In, Bool), New(In, Int, MaybeDtype), New(In, Int, Number, Number),
    New(In, Int, Sym, Sym), New(In, Int, Bool), New(In, Int, Bool, MaybeDtype), New(In, Ints),
    New(In, Ints, Int, Sym), New(In, Ints, Int, Bool), New(In, Ints, Ints, Ints, Ints),
    New(In, Ints, Ints, Ints, Bool, Bool, MaybeInt), New(In, Ints, Bool), New(In, Ints, Bool, Int),
    New(In, MaybeDtype), New(In, MaybeGenerator), New(In, MaybeIn, MaybeIn), New(In, MaybeIn, Sym),
    New(In, MaybeInt, Bool), New(In, MaybeInts, MaybeNumber, Bool), New(In, MaybeInts, Bool),
    New(In, MaybeInts, Bool, MaybeDtype), New(In, MaybeNumber, Ints, Bool),
    New(In, MaybeNumber, Ints, Bool, Dtype), New(In, MaybeNumber, MaybeNumber), New(In, MaybeReal),
    New(In, MaybeSym), New(In, Number), New(In, Number, Int, Number),
    New(In, Number, MaybeInts, Bool, MaybeDtype), New(In, Number, Number),
    New(In, Number, Number, Number), New(In, Number, Number, Number, Bool, In),
    New(In, Number, Bool, Bool), New(In, Number, Bool, Bool, MaybeText, MaybeIn),
    New(In, Out, Number, Number, Bool, MaybeGenerator), New(In, Real),
    New(In, Real, MaybeGenerator), New(In, Sym), New(In, Sym, Int),
    New(In, Sym, Bool, MaybeGenerator), New(In, Syms), New(In, Syms, Int, Int, Int),
    New(In, Syms, Int, Bool), New(In, Syms, Ints), New(In, Syms, Ints, Ints, Ints, Ints),
    New(In, Syms, MaybeReal), New(In, Syms, MaybeReal, MaybeReal),
    New(In, Syms, MaybeReal, MaybeReal, MaybeReal), New(In, Syms, Syms, MaybeReal),
    New(In, Syms, Syms, MaybeReal, MaybeReal), New(In, Syms, Syms, MaybeReal, MaybeReal, MaybeReal),
    New(In, Syms, Syms, Bool, MaybeReal), New(In, Syms, Syms, Bool, MaybeReal, MaybeReal),
    New(In, Syms, Syms, Bool, MaybeReal, MaybeReal, MaybeReal), New(In, Syms, Bool, MaybeReal),
    New(In, Syms, Bool, MaybeReal, MaybeReal), New(In, Syms, Bool, MaybeReal, MaybeReal, MaybeReal),
    New(In, Text), New(In, Text, MaybeIn, MaybeIn, MaybeIn, Int, Bool, MaybeNumber), New(In, Bool),
    New(Ins, Int), New(Int, In), New(Number, In), New(Number, In, Bool, Bool),
    New(Real, In, MaybeGenerator), New2(In), New2(In, In, In), New2(In, In, In, In, Int),
    New2(In, In, In, Int, Int, Bool, Mask2), New2(In, In, In, Real, Bool, MaybeIn, MaybeReal),
    New2(In, In, Int), New2(In, In, MaybeIn, Int, Sym), New2(In, In, MaybeIn, Bool),
    New2(In, In, Bool, Bool, Bool), New2(In, Int, Bool), New2(In, Ints), New2(In, Ints, Ints, In),
    New2(In, Ints, Ints, Ints, Ints, Bool), New2(In, MaybeBool, Int, Bool),
    New2(In, MaybeInt, Bool), New2(In, MaybeInts, MaybeNumber, Bool), New2(In, Real, MaybeBool),
    New2(In, Sym, Int, Bool, Bool), New2(In, Text), New2(In, Text, Bool), New2(In, Bool),
    New2(In, Bool, Bool), New3(In), New3(In, In, In, In, In, In, Real, Bool, MaybeIn, MaybeReal),
    New3(In, In, In, In, MaybeIn, Sym, Sym, Sym, Int, Mask3),
    New3(In, In, In, Syms, Syms, Syms, Mask3), New3(In, In, Int),
    New3(In, In, Syms, In, In, MaybeIn, MaybeIn, Mask3), New3(In, In, Bool, Bool),
    New3(In, Int, Bool, Bool), New3(In, Int, Bool, Bool, Bool),
    New3(In, MaybeIn, MaybeIn, Sym, Sym, Sym, Int, Real),
    New3(In, MaybeIn, MaybeIn, Bool, Real, Real), New3(In, Syms, MaybeIn, MaybeIn, Real),
    New3(In, Bool), New3(In, Bool, Bool), New3(In, Bool, Bool, MaybeInt),
    New3(In, Bool, Bool, MaybeText), New3(In, Bool, Bool, Bool), Out(In, In, In, Int, In, Out),
    Out(In, In, In, Int, Out), Out(In, In, In, Int, Real, Out), Out(In, In, In, MaybeIn, Int, Out),
    Out(In, In, In, MaybeIn, Int, Sym, In, Out), Out(In, In, In, Number, Number, MaybeIn, Int, Out),
    Out(In, In, In, Number, Number, Out), Out(In, In, In, Number, Number, Bool, Out),
    Out(In, In, In, Number, Out), Out(In, In, In, Out), Out(In, In, In, Bool, Out),
    Out(In, In, In, Bool, Bool, Out), Out(In, In, Int, Dtype, Out), Out(In, In, Int, Out),
    Out(In, In, Int, Real, Out), Out(In, In, Ints, Ints, In, Out),
    Out(In, In, Ints, Ints, Ints, Ints, Bool, In, Out),
    Out(In, In, Ints, Ints, Ints, Bool, Bool, MaybeInt, Out), Out(In, In, MaybeGenerator, Out),
    Out(In, In, MaybeIn, Int, Out), Out(In, In, MaybeReal, Out), Out(In, In, MaybeText, Out),
    Out(In, In, Number, Number, MaybeIn, Int, Out), Out(In, In, Number, Number, Out),
    Out(In, In, Number, Out), Out(In, In, Number, Bool, Out), Out(In, In, Out),
    Out(In, In, Syms, Ints, Ints, Out), Out(In, In, Syms, MaybeIn, Syms, Syms, Out),
    Out(In, In, Syms, MaybeIn, Syms, Syms, Syms, Syms, Out), Out(In, In, Syms, Out),
    Out(In, In, Text, Out), Out(In, In, Bool, Bool, MaybeText, MaybeIn, Out),
    Out(In, In, Bool, Bool, Out), Out(In, In, Bool, Bool, Bool, Out), Out(In, Indices, Out),
    Out(In, Int, In, In, Number, Out), Out(In, Int, In, In, Out), Out(In, Int, In, In, Text, Out),
    Out(In, Int, In, In, Text, Bool, Out), Out(In, Int, In, Number, Out),
    Out(In, Int, In, Number, Text, Out), Out(In, Int, In, Out), Out(In, Int, In, Bool, Out),
    Out(In, Int, MaybeDtype, Out), Out(In, Int, Number, Number, Out), Out(In, Int, Out),
    Out(In, Int, Sym, Sym, Out), Out(In, Int, Bool, MaybeDtype, Out), Out(In, Int, Bool, Out),
    Out(In, Ints, Int, Sym, Out), Out(In, Ints, Int, Bool, Out),
    Out(In, Ints, Ints, Ints, Ints, Out), Out(In, Ints, Ints, Ints, Bool, Bool, MaybeInt, Out),
    Out(In, Ints, Bool, Int, Out), Out(In, Ints, Bool, Out), Out(In, MaybeGenerator, Out),
    Out(In, MaybeIn, MaybeIn, Out), Out(In, MaybeInt, Bool, Out),
    Out(In, MaybeInts, MaybeNumber, Bool, Out), Out(In, MaybeInts, Bool, MaybeDtype, Out),
    Out(In, MaybeInts, Bool, Out), Out(In, MaybeNumber, Ints, Bool, Dtype, Out),
    Out(In, MaybeNumber, Ints, Bool, Out), Out(In, MaybeNumber, MaybeNumber, Out),
    Out(In, MaybeReal, MaybeReal, MaybeReal, Out), Out(In, MaybeReal, Out),
    Out(In, Number, Int, Number, Out), Out(In, Number, MaybeInts, Bool, MaybeDtype, Out),
    Out(In, Number, Number, Number, Out), Out(In, Number, Number, Number, Bool, In, Out),
    Out(In, Number, Number, Out), Out(In, Number, Out),
    Out(In, Number, Bool, Bool, MaybeText, MaybeIn, Out), Out(In, Number, Bool, Bool, Out),
    Out(In, Out), Out(In, Out, Number, Number, Bool, MaybeGenerator, Out),
    Out(In, Real, MaybeGenerator, Out), Out(In, Sym, Int, Out), Out(In, Sym, Out),
    Out(In, Sym, Bool, MaybeGenerator, Out), Out(In, Syms, Int, Bool, Out),
    Out(In, Syms, Ints, Ints, Ints, Ints, Out), Out(In, Syms, MaybeReal, MaybeReal, MaybeReal, Out),
    Out(In, Syms, MaybeReal, MaybeReal, Out), Out(In, Syms, MaybeReal, Out), Out(In, Syms, Out),
    Out(In, Syms, Syms, MaybeReal, MaybeReal, MaybeReal, Out),
    Out(In, Syms, Syms, MaybeReal, MaybeReal, Out), Out(In, Syms, Syms, MaybeReal, Out),
    Out(In, Syms, Syms, Bool, MaybeReal, MaybeReal, MaybeReal, Out),
    Out(In, Syms, Syms, Bool, MaybeReal, MaybeReal, Out), Out(In, Syms, Syms, Bool, MaybeReal, Out),
    Out(In, Syms, Bool, MaybeReal, MaybeReal, MaybeReal, Out),
    Out(In, Syms, Bool, MaybeReal, MaybeReal, Out), Out(In, Syms, Bool, MaybeReal, Out),
    Out(In, Text, Out), Out(In, Bool, Out), Out(Ins, Int, Out), Out(Int, In, Out),
    Out(Number, In, Out), Out(Number, In, Bool, Bool, Out), Out(Number, Number, Int, Out),
    Out(Number, Number, Int, Real, Out), Out(Number, Number, Number, Out), Out(Out), Out(Out, In),
    Out(Out, In, In), Out(Out, In, In, Number), Out(Out, In, In, Number, Number),
    Out(Out, In, In, Bool), Out(Out, In, MaybeGenerator), Out(Out, In, MaybeText),
    Out(Out, In, Number), Out(Out, In, Real, Real), Out(Out, In, Bool),
    Out(Out, Indices, In, Bool, Bool), Out(Out, Int), Out(Out, Int, In, In),
    Out(Out, Int, In, In, Number), Out(Out, Int, In, In, Text), Out(Out, Int, In, In, Text, Bool),
    Out(Out, Int, In, Number), Out(Out, Int, In, Number, Text), Out(Out, Int, MaybeDtype),
    Out(Out, Int, MaybeGenerator), Out(Out, Int, MaybeInt, MaybeGenerator),
    Out(Out, MaybeGenerator), Out(Out, MaybeIn, MaybeIn), Out(Out, MaybeNumber, MaybeNumber),
    Out(Out, MaybeReal), Out(Out, Number), Out(Out, Number, Int, Number), Out(Out, Number, Number),
    Out(Out, Number, Number, Number), Out(Out, Out, Number, Number, Bool, MaybeGenerator),
    Out(Out, Real, MaybeGenerator), Out(Out, Real, Real, MaybeGenerator), Out(Out, Sym),
    Out(Out, Text), Out(Real, In, MaybeGenerator, Out), Out(Sym, MaybeGenerator, Out),
    Out(Sym, Out), Out(Sym, Sym, Out), Out2(In, In, Int, Out, Out),
    Out2(In, In, MaybeIn, Int, Sym, Out, Out), Out2(In, In, MaybeIn, Bool, Out, Out),
    Out2(In, In, Bool, Bool, Bool, Out, Out), Out2(In, Int, Bool, Out, Out),
    Out2(In, Ints, Ints, In, Out, Out), Out2(In, Ints, Ints, Ints, Ints, Bool, Out, Out),
    Out2(In, Ints, Out, Out), Out2(In, MaybeBool, Int, Bool, Out, Out),
    Out2(In, MaybeInt, Bool, Out, Out), Out2(In, Out, Out), Out2(In, Sym, Int, Bool, Out, Out),
    Out2(In, Sym, Int, Bool, Bool, Out, Out), Out2(In, Text, Out, Out),
    Out2(In, Text, Bool, Out, Out), Out2(In, Bool, Out, Out), Out2(In, Bool, Bool, Out, Out),
    Out3(In, In, In, Syms, Syms, Syms, Out, Out, Out), Out3(In, In, Bool, Bool, Out, Out, Out),
    Out3(In, MaybeIn, MaybeIn, Bool, Real, Real, Out, Out, Out), Out3(In, Out, Out, Out),
    Out3(In, Bool, Out, Out, Out), Out3(In, Bool, Bool, MaybeText, Out, Out, Out),
    Out3(In, Bool, Bool, Out, Out, Out), Bool(In, In),
    New(Int, Int, Int, MaybeDtype, MaybeLayout, MaybeDevice, MaybeBool),
    New2(In, In, Text), New2(In, In, In, Text, In, Mask2),
    // Convolution and batch norm.
    New(In, In, MaybeIn, Syms, Syms, Syms, Bool, Syms, Sym),
    New3(In, In, In, MaybeSyms, Syms, Syms, Syms, Bool, Syms, Sym, Mask3),
    New3(In, MaybeIn, MaybeIn, MaybeIn, MaybeIn, Bool, Real, Real),
    New3(In, MaybeIn, MaybeIn, Out, Out, Bool, Real, Real),
    New3(In, In, MaybeIn, MaybeIn, MaybeIn, MaybeIn, MaybeIn, Bool, Real, Mask3),
    Out3(In, MaybeIn, MaybeIn, MaybeIn, MaybeIn, Bool, Real, Real, Out, Out, Out),
    Out3(In, MaybeIn, MaybeIn, Out, Out, Bool, Real, Real, Out, Out, Out)>;
// clang-format on

}  // namespace unimem::signatures
