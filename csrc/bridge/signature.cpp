#include "bridge/signature.h"

#include "bridge/signature_list.h"

namespace unimem {
namespace signatures {
namespace {

using torch::jit::Stack;
using Kind = Parameter::Kind;

template <typename T>
using Stored = std::remove_reference_t<T>;

template <typename T>
[[gnu::cold]] void push(Stack& stack, const void* argument) {
  stack.emplace_back(*static_cast<const Stored<T>*>(argument));
}

template <typename T>
constexpr Kind kKind = Kind::PassedAsItIs;
template <>
constexpr Kind kKind<In> = Kind::Read;
template <>
constexpr Kind kKind<Out> = Kind::Written;
template <>
constexpr Kind kKind<MaybeIn> = Kind::Optional;
template <>
constexpr Kind kKind<Ins> = Kind::List;
template <>
constexpr Kind kKind<Indices> = Kind::Indices;
template <>
constexpr Kind kKind<MaybeGenerator> = Kind::Generator;
template <>
constexpr Kind kKind<MaybeDevice> = Kind::Device;

template <typename T>
constexpr Parameter kParameter{kSpelling<T>, kKind<T>, &push<T>};

// How a Result is kept in Signature's `results`. This one is for numbers.
template <typename Result>
struct Returned {
  static constexpr size_t kNewTensors = 0;
  Result value = {};

  Result give(void* const*, size_t) { return std::move(value); }
  void take(Result result) { value = std::move(result); }
};

template <>
struct Returned<New> {
  static constexpr size_t kNewTensors = 1;
  at::Tensor value;

  New give(void* const*, size_t) { return std::move(value); }
  void take(New result) { value = std::move(result); }
};

template <typename... Tensors>
struct Returned<std::tuple<New, Tensors...>> {
  using Result = std::tuple<New, Tensors...>;
  static constexpr size_t kNewTensors = 1 + sizeof...(Tensors);
  std::array<at::Tensor, kNewTensors> values;

  [[gnu::noinline]] Result give(void* const*, size_t) { return std::tuple_cat(std::move(values)); }
  [[gnu::noinline]] void take(Result result) {
    std::apply([this](auto&... each) { values = {std::move(each)...}; }, result);
  }
};

// The operands that an op returns are found `back` from the `end` of its arguments.
template <>
struct Returned<Out> {
  static constexpr size_t kNewTensors = 0;

  Out give(void* const* end, size_t back) { return *static_cast<at::Tensor*>(*(end - back)); }
  void take(Out) {}
};

template <typename... Outs>
struct Returned<std::tuple<Out, Outs...>> {
  using Result = std::tuple<Out, Outs...>;
  static constexpr size_t kNewTensors = 0;

  Result give(void* const* end, size_t) {
    return [&]<size_t... kAt>(std::index_sequence<kAt...>) {
      return Result(*static_cast<at::Tensor*>((end - sizeof...(kAt))[kAt])...);
    }(std::index_sequence_for<Out, Outs...>());
  }
  void take(Result) {}
};

template <typename Result>
[[gnu::cold]] void pop(Stack& stack, void* results) {
  if constexpr (!std::is_empty_v<Returned<Result>>) {
    static_cast<Returned<Result>*>(results)->take(c10::impl::PopResult<Result>::call(stack));
  }
}

template <typename T>
  requires(!c10::has_symint<T>::value)
T without_symints(Stored<T>& argument) {
  return argument;
}

template <typename T>
  requires c10::has_symint<T>::value
[[gnu::noinline]] typename c10::remove_symint<T>::type without_symints(Stored<T>& argument) {
  return c10::unpackSymInt<T>(argument);
}

template <typename Function, typename Positions>
struct Calls;

// See Note [A signature costs three calls].
template <typename Result, typename... Ts, size_t... kAt>
struct Calls<Result(Ts...), std::index_sequence<kAt...>> {
  using Kernel = c10::OperatorKernel;
  using Keys = c10::DispatchKeySet;

  static constexpr const Parameter* kParameters[] = {&kParameter<Ts>...};
  static_assert(sizeof...(Ts) <= Signature::kMostParameters);

  static Result entry(Kernel* kernel, Keys keys, Ts... values) {
    void* const arguments[] = {const_cast<std::remove_cvref_t<Ts>*>(&values)...};
    Returned<Result> results;
    static_cast<const UnboxedKernel*>(kernel)->call(keys, arguments, &results);
    // The one operand that an op returns comes first, or last as an `out`.
    constexpr size_t back = kParameters[0]->kind == Kind::Written ? sizeof...(Ts) : 1;
    return results.give(arguments + sizeof...(Ts), back);
  }

  static void with_symints(void* function, Kernel* functor, Keys keys, void* const* arguments,
                           void* results) {
    static_cast<Returned<Result>*>(results)->take(reinterpret_cast<decltype(&entry)>(function)(
        functor, keys, *static_cast<Stored<Ts>*>(arguments[kAt])...));
  }

  static void with_ints(void* function, Kernel* functor, Keys keys, void* const* arguments,
                        void* results) {
    using Function = Result(Kernel*, Keys, typename c10::remove_symint<Ts>::type...);
    static_cast<Returned<Result>*>(results)->take(reinterpret_cast<Function*>(function)(
        functor, keys, without_symints<Ts>(*static_cast<Stored<Ts>*>(arguments[kAt]))...));
  }

  static constexpr Signature describe() {
    Signature::Call symbolic = nullptr;
    if constexpr ((c10::has_symint<Ts>::value || ...)) symbolic = &with_symints;
    return {kParameters,
            kSpelling<Result>,
            Returned<Result>::kNewTensors,
            &pop<Result>,
            symbolic,
            &with_ints,
            [] { return reinterpret_cast<void*>(&entry); },
            &c10::impl::CppSignature::make<Result(Ts...)>};
  }
};

template <typename Function>
constexpr Signature kSignature = {};

template <typename Result, typename... Ts>
constexpr Signature kSignature<Result(Ts...)> =
    Calls<Result(Ts...), std::index_sequence_for<Ts...>>::describe();

template <typename... Functions>
constexpr std::array<const Signature*, sizeof...(Functions)> describe(List<Functions...>) {
  return {&kSignature<Functions>...};
}

void spell(std::string& text, const std::vector<c10::Argument>& arguments) {
  for (const c10::Argument& argument : arguments) {
    const std::string type = argument.real_type()->str();
    text += type;
    if (type == "bool[]") text += std::to_string(argument.N().value_or(0));
    if (const c10::AliasInfo* alias = argument.alias_info()) text += alias->isWrite() ? "!" : "(a)";
    text += ' ';
  }
}

}  // namespace
}  // namespace signatures

Signatures::Signatures() {
  static constexpr auto all = signatures::describe(signatures::All());
  for (const Signature* signature : all) {
    std::string text;
    for (const Parameter* parameter : signature->parameters) {
      text.append(parameter->spelling).push_back(' ');
    }
    by_spelling_.emplace(text.append("-> ").append(signature->returns) + ' ', signature);
  }
}

const Signature* Signatures::find(const c10::FunctionSchema& schema) const {
  std::string text;
  signatures::spell(text, schema.arguments());
  signatures::spell(text.append("-> "), schema.returns());
  const auto found = by_spelling_.find(text);
  return found == by_spelling_.end() ? nullptr : found->second;
}

}  // namespace unimem
