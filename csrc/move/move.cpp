// Note [Retags live in aten::to]
// `_to_copy` must return fresh values: copy=True reaches it too, and functionalization and Inductor
// reuse its result. The schema of `aten::to` already allows an alias, so we replace its composite
// kernels, and hand every call that is not a plain move of ours on to torch's.
#include "move/move.h"

#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/to_native.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/audit.h"
#include "base/library.h"
#include "base/scoped.h"
#include "engines/native_results.h"
#include "engines/registry.h"
#include "move/in_backward.h"
#include "move/retag.h"
#include "move/wrappers.h"
#include "native/move.h"
#include "ordering/queue.h"
#include "pool/devices.h"
#include "pool/history.h"
#include "pool/pool.h"
#include "residency/link.h"
#include "residency/prefetch.h"
#include "residency/residency.h"
#include "storage/gpu_blocks.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/shared_memory.h"
#include "tensor/alias.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using std::optional;

const char* const kNoBytes = "move inside a transform or of a wrapper tensor";

const char* const kCopiesAsked = "transfer=\"copy\"";

struct Request {
  c10::Device device;
  optional<at::ScalarType> dtype;
  optional<at::Layout> layout;
  bool pin_memory;
  bool non_blocking;
  bool copy;
  optional<at::MemoryFormat> memory_format;
};

bool is_host_memory(c10::Device device) {
  return device.is_cpu() || device.type() == kUnimem;
}

bool keeps_format(const at::Tensor& self, optional<at::MemoryFormat> format) {
  if (!format || format == at::MemoryFormat::Preserve) return true;
  const bool fits = format == at::MemoryFormat::Contiguous ||
                    self.dim() == (format == at::MemoryFormat::ChannelsLast ? 4 : 5);
  return is_dense(self) && fits && self.is_contiguous(*format);
}

Transfer transfer_for(const at::Tensor& self) {
  const Transfer asked = forced_transfer.value_or(flags::transfer);
  const bool may_not_share =
      asked == Transfer::Share && (records_gradient(self) || may_be_moving_a_gradient());
  return may_not_share ? Transfer::Cow : asked;
}

// Why this move has to copy, or null if it need not.
const char* reason_to_copy(const at::Tensor& self, const Request& request, Transfer transfer) {
  if (request.copy) return "copy=True";
  if (request.dtype && request.dtype != self.scalar_type()) return "change of dtype";
  if (request.layout && request.layout != self.layout()) return "change of layout";
  if (request.pin_memory) return "pin_memory=True";
  if (transfer == Transfer::Copy) return kCopiesAsked;
  if (!can_retag(self)) return kNoBytes;
  if (running_capture && request.non_blocking) return "a graph is being captured";
  return keeps_format(self, request.memory_format) ? nullptr : "change of memory format";
}

bool is_in_a_file(const at::Tensor& tensor) {
  return tensor.is_cpu() && is_dense(tensor) && tensor.has_storage() &&
         private_file_behind(*storage_of(tensor).unsafeGetStorageImpl());
}

template <typename Stock>
at::Tensor copying_move(const at::Tensor& self, Transfer transfer, const char* reason,
                        const Stock& stock) {
  const bool is_wrapper =
      reason == kNoBytes && self.key_set().has(c10::DispatchKey::Python) && !is_being_traced();
  const Scoped why(audit::copy_reason, reason);
  const Scoped parts_move(inner_copies_are_moves, is_wrapper);
  const Scoped in_the_same_way(forced_transfer, transfer);
  at::Tensor result = stock();
  // A checkpoint that is read from its file is in memory once, as one that is used in place.
  if (transfer == Transfer::Cow && reason != kNoBytes && is_in_a_file(self))
    drop_file_pages(byte_range_of(self));
  return result;
}

// A move alone chooses no engine.
void start_if_pinned(const at::Tensor& moved) {
  Engine* engine = queue::chosen_engine();
  if (!residency::is_on(engine)) return;
  const c10::Stream current = c10::impl::VirtualGuardImpl(kUnimem).getStream(moved.device());
  residency::prefetch(*engine, moved.storage(), /*is_on_side_stream=*/current.id() != 0);
}

// A kernel's or a tracer's own moves are no business of the program's.
bool may_be_native(const at::Tensor& self, c10::Device device) {
  return flags::native_moves.load(std::memory_order_relaxed) && self.is_cpu() &&
         find_gpu_kind(device.type()) && !NativeResults::current() && !is_being_traced() &&
         has_plain_bytes(self);
}

template <typename Stock>
at::Tensor move_to_stock_gpu(const at::Tensor& self, Request request, const Stock& stock,
                             bool may_have_offset = true) {
  if (flags::transfer == Transfer::Copy)
    return audit::note_copy(kCopiesAsked, payload_bytes(self)), stock();
  const audit::Span span("aten::to");
  const auto format = request.memory_format.value_or(at::MemoryFormat::Preserve);
  const size_t nbytes = payload_bytes(self);
  const bool is_asked_to_copy = std::exchange(request.copy, false), is_mapped = is_in_a_file(self);
  const char* changes = reason_to_copy(self, request, Transfer::Cow);
  LazyMove moved{{}, changes};
  if (!changes && nbytes < native::smallest_move)
    moved.refusal = "too small to gain from a native move";
  if (!changes && is_asked_to_copy) moved.refusal = "copy=True";
  // The first question can start the self-check, which a program with small moves is spared.
  std::variant<Engine*, std::string> found = nullptr;
  if (!moved.refusal || (is_mapped && !changes && nbytes > 0)) {
    const c10::Device gpu = request.device;
    found = native::engine_for(
        gpu.has_index() ? gpu : c10::impl::VirtualGuardImpl(gpu.type()).getDevice());
  }
  Engine* const engine = found.index() == 0 ? std::get<0>(found) : nullptr;
  if (!moved.refusal) {
    moved = engine ? native_move(self, *engine, format, may_have_offset)
                   : LazyMove{{}, std::get<1>(found).c_str()};
  }
  if (!moved.refusal) return audit::note_retag([&] { return nbytes; }), std::move(moved.result);
  audit::note_copy(moved.refusal, nbytes);
  if (!is_mapped || open_captures > 0) return stock();
  if (engine) moved.result = copy_from_file(self, *engine, format);
  if (!moved.result.defined()) moved.result = stock();
  drop_file_pages(byte_range_of(self));
  return std::move(moved.result);
}

template <typename Stock>
at::Tensor move(const at::Tensor& self, Request request, const Stock& stock) {
  if (request.device.type() == kUnimem) {
    if (const auto gpu = RelabelledGpu::behind(request.device)) return self.to(*gpu);
    flags::note_use();
    request.device = resolve_device(request.device.index());
    if (self.device() == request.device) return stock();
  } else if (!self.is_privateuseone()) {
    return may_be_native(self, request.device) ? move_to_stock_gpu(self, request, stock) : stock();
  } else if (request.device.is_cpu()) {
    request.device = c10::kCPU;  // "cpu:0" is the same place.
  }

  const audit::Span span("aten::to");
  const Transfer transfer = transfer_for(self);
  const bool stays_on_host = is_host_memory(self.device()) && is_host_memory(request.device);
  LazyMove moved{{},
                 stays_on_host ? reason_to_copy(self, request, transfer)
                               : "move to or from another kind of device"};
  if (!moved.refusal && transfer == Transfer::Share) {
    moved.result = sharing_move(self, request.device, request.non_blocking);
  } else if (!moved.refusal) {
    moved = lazy_move(self, request.device, request.non_blocking,
                      request.memory_format.value_or(at::MemoryFormat::Preserve));
  }
  if (moved.refusal) return copying_move(self, transfer, moved.refusal, stock);
  audit::note_retag([&] { return payload_bytes(self); });
  if (request.non_blocking && self.is_cpu() && is_dense(self)) start_if_pinned(moved.result);
  if (history::is_recording && !request.device.is_cpu()) [[unlikely]] {
    for_each_part(moved.result, [](const at::Tensor& part) {
      if (!pool::heap_of(part.storage().data())) history::note_move(part.storage());
    });
  }
  return std::move(moved.result);
}

at::Tensor to_options(const at::Tensor& self, optional<at::ScalarType> dtype,
                      optional<at::Layout> layout, optional<c10::Device> device,
                      optional<bool> pin_memory, bool non_blocking, bool copy,
                      optional<at::MemoryFormat> format) {
  const auto stock = [&] {
    return at::native::to(self, dtype, layout, device, pin_memory, non_blocking, copy, format);
  };
  if (!device) return stock();
  return move(self,
              {*device, dtype, layout, pin_memory.value_or(false), non_blocking, copy, format},
              stock);
}

at::Tensor to_device(const at::Tensor& self, c10::Device device, at::ScalarType dtype,
                     bool non_blocking, bool copy, optional<at::MemoryFormat> format) {
  return move(self, {device, dtype, std::nullopt, false, non_blocking, copy, format},
              [&] { return at::native::to(self, device, dtype, non_blocking, copy, format); });
}

at::Tensor to_other(const at::Tensor& self, const at::Tensor& other, bool non_blocking, bool copy,
                    optional<at::MemoryFormat> format) {
  return move(
      self,
      {other.device(), other.scalar_type(), other.layout(), false, non_blocking, copy, format},
      [&] { return at::native::to(self, other, non_blocking, copy, format); });
}

// Module.to keeps its Parameters, and with them tied weights and optimizers, only if this holds.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const bool dense = is_dense(self) && is_dense(from);
  if (self.is_privateuseone() == from.is_privateuseone() && !(dense && self.is_privateuseone())) {
    return at::native::_has_compatible_shallow_copy_type(self, from);
  }
  // The other layouts cannot be assigned across devices: they assert, or keep their old parts.
  return dense && is_host_memory(self.device()) && is_host_memory(from.device());
}

}  // namespace

void register_moves() {
  const ReplacingKernels replacing;
  auto& composite = kernels_for("aten", c10::DispatchKey::CompositeImplicitAutograd);
  composite.impl("to.dtype_layout", TORCH_FN(to_options));
  composite.impl("to.device", TORCH_FN(to_device));
  composite.impl("to.other", TORCH_FN(to_other));
  composite.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

c10::Storage move_storage_to_stock_gpu(const c10::Storage& storage, c10::Device gpu,
                                       bool non_blocking) {
  const at::Tensor bytes = as_bytes(storage, 0, storage.nbytes());
  const auto stock = [&] {
    return at::native::to(bytes, gpu, at::kByte, non_blocking, /*copy=*/false);
  };
  const Request request{gpu, std::nullopt, std::nullopt, false, non_blocking, false, std::nullopt};
  return move_to_stock_gpu(bytes, request, stock, /*may_have_offset=*/false).storage();
}

c10::Storage share_storage(c10::Storage storage, c10::Device device) {
  if (!device.is_cpu()) return alias_storage(storage, resolve_device(device.index()));
  c10::Storage shared = share_with_host(storage);
  queue::synchronize();
  return shared;
}

c10::Storage storage_to_read(c10::Storage storage) {
  if (is_on_gpu(storage)) return eager_copy(storage, c10::kCPU);
  // It has no hook, since torch's writers ask for a pointer that they could write through.
  c10::Storage reader = alias_storage(storage, c10::kCPU, Tie::Reads);
  queue::synchronize();
  return reader;
}

}  // namespace unimem
