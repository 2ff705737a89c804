// Unboxed kernels for aten's ops, since on small tensors boxing would cost as much as the op. They
// make a plain call, and hand any other call to the bridge.
#pragma once

#include "bridge/bridge.h"
#include "bridge/signature.h"
#include "tensor/loan.h"

namespace unimem {

// A layout's two dispatch keys.
struct Layout {
  c10::DispatchKey on_cpu, on_device;

  bool is_dense() const { return on_cpu == c10::DispatchKey::CPU; }
};

// A composite that the bridge runs whole, unless `is_taken()`. `kernel` is its boxed form.
struct Detour {
  const char* op;
  bool (*is_taken)();
  decltype(&bridge) kernel;
};

// For the layout whose key is `on_cpu`. `detour` may be null.
c10::KernelFunction unboxed_kernel(const c10::OperatorHandle& op, c10::DispatchKey on_cpu,
                                   const Signature& signature, Loan::Aliases aliases,
                                   const Detour* detour);

// For dense, COO and compressed layouts. `detours` must never die.
void register_unboxed_ops(std::span<const Layout> layouts, std::span<const Detour> detours);

}  // namespace unimem
