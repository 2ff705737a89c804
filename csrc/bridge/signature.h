// The C++ signature of an op, as data.
//
// Note [A signature costs three calls]
// torch's own templates take over half a second to compile for each signature, and aten has
// hundreds. So a signature has only the code that must know its types: a function that takes the
// addresses of its arguments, and two that call a kernel with the arguments at such addresses. One
// function, UnboxedKernel::call, does the work for all of them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace unimem {

using Indices = c10::List<std::optional<at::Tensor>>;

struct Parameter {
  enum class Kind : uint8_t {
    Read,          // const at::Tensor&
    Written,       // at::Tensor&
    Optional,      // const std::optional<at::Tensor>&
    List,          // const at::ITensorListRef&
    Indices,       // const Indices&
    Generator,     // std::optional<at::Generator>
    Device,        // std::optional<c10::Device>
    PassedAsItIs,  // It has no tensor in it.
  };

  std::string_view spelling;  // In a schema, with ! for a write.
  Kind kind;
  void (*push)(torch::jit::Stack& stack, const void* argument);
};

// A call leaves what it returns in `results`: an array of new tensors, a number, or nothing if the
// op returns operands that it wrote.
struct Signature {
  using Call = void (*)(void* function, c10::OperatorKernel* functor, c10::DispatchKeySet keys,
                        void* const* arguments, void* results);

  static constexpr size_t kMostParameters = 12;

  std::span<const Parameter* const> parameters;
  std::string_view returns;  // As a Parameter is spelled.
  size_t new_tensors;
  void (*pop)(torch::jit::Stack& stack, void* results);
  // Of a kernel's unboxed functions. The first is null if no parameter has a SymInt in it.
  Call call_with_symints, call_with_ints;
  void* (*entry)();  // The unboxed function of an UnboxedKernel.
  c10::impl::CppSignature (*for_the_dispatcher)();
};

class UnboxedKernel : public c10::OperatorKernel {
 public:
  virtual void call(c10::DispatchKeySet keys, void* const* arguments, void* results) const = 0;
};

// The known signatures, by their schemas.
class Signatures {
 public:
  Signatures();

  // Null if it is not known.
  const Signature* find(const c10::FunctionSchema& schema) const;

 private:
  std::unordered_map<std::string, const Signature*> by_spelling_;
};

}  // namespace unimem
