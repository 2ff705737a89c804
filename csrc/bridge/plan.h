// What the bridge needs to know of an op, worked out once from its schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensor/loan.h"

namespace unimem {

using Arguments = c10::ArrayRef<c10::IValue>;

class Plan {
 public:
  // torch's own ops stay for good, so their plans are kept. Any other's is made in `place`.
  static const Plan& of(const c10::OperatorHandle& op, std::optional<Plan>& place);

  explicit Plan(const c10::OperatorHandle& op);

  // What this call does with its argument number `position`.
  Loan::Role role(Arguments arguments, size_t position) const {
    const Parameter& parameter = parameters_[position];
    return parameter.only_in_training && !arguments[training_].toBool() ? Loan::Role::Reads
                                                                        : parameter.role;
  }
  bool writes(Arguments arguments, size_t position) const {
    return role(arguments, position) != Loan::Role::Reads;
  }

  // Not for an argument that is only given another shape.
  bool changes_bytes(Arguments arguments, size_t position) const {
    return role(arguments, position) > Loan::Role::Reshapes;
  }
  // Whether any call of the op can. It asks the dispatcher nothing.
  static bool may_change_bytes(const c10::OperatorHandle& op);

  Loan::Kernel kernel;
  bool touches_bytes;  // False for the few ops that only look at or rearrange a tensor's metadata.
  bool may_draw;       // It may draw random numbers.
  bool has_lists;      // It treats each position of its lists alone.
  bool convolves;      // Its kernel asks for scratch, and makes do with less.
  std::optional<size_t> generator;  // The position of that argument.
  std::optional<size_t> table;      // That of one of which it reads only some rows or groups.
  std::optional<size_t> filters;    // That of a convolution's weight.
  // For an engine with no kernel. See torch_unimem/stand_ins.
  std::optional<c10::OperatorHandle> stand_in;

 private:
  struct Parameter {
    Loan::Role role;
    bool only_in_training;
  };

  c10::SmallVector<Parameter, 8> parameters_;
  size_t training_ = 0;
};

}  // namespace unimem
