#pragma once

#include <type_traits>
#include <utility>

namespace unimem {

// Gives a variable, mostly a thread-local one, another value until the end of the scope.
template <typename Value>
class Scoped {
 public:
  Scoped(Value& variable, std::type_identity_t<Value> value)
      : variable_(variable), outer_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(outer_); }

 private:
  Value& variable_;
  Value outer_;
};

}  // namespace unimem
