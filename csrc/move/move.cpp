// Note [Sharing lives in aten::to]
// `_to_copy` must return fresh values: copy=True reaches it too, and functionalization and Inductor
// reuse its result. The schema of `aten::to` already allows an alias, so we replace its composite
// kernels, and hand every call that is not a plain move of ours on to torch's.
#include "move/move.h"

#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/to_native.h>

#include "base/audit.h"
#include "base/flags.h"
#include "base/library.h"
#include "engines/queue.h"
#include "move/in_backward.h"
#include "move/retag.h"
#include "move/shared_writes.h"
#include "move/wrappers.h"
#include "pool/devices.h"
#include "storage/adopted.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
#include "storage/shared_memory.h"
#include "storage/visibility.h"
#include "tensor/alias.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using std::optional;

const char* const kNoBytes = "move inside a transform or of a wrapper tensor";
MappedFileHandler mapped_file_handler = nullptr;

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
  return self.has_storage() && !self.is_nested() && self.suggest_memory_format() == format &&
         self.is_contiguous(*format);
}

bool all_parts_can_be_cow(const at::Tensor& self) {
  if (is_jagged(self)) return true;  // Each part decides for itself.
  bool all = true;
  for_each_part(self, [&](const at::Tensor& part) { all &= can_be_cow(part.storage()); });
  return all;
}

std::string file_behind(const at::Tensor& self) {
  std::string file;
  if (!has_plain_bytes(self)) return file;
  for_each_part(self, [&](const at::Tensor& part) {
    if (part.has_storage() && !part.storage().resizable()) file = mapped_file_of(part.storage());
  });
  return file;
}

// To autograd a wrapper's move is a copy, so its parts share only where no gradient is at stake.
bool may_move_its_parts(const at::Tensor& self) {
  return self.key_set().has(c10::DispatchKey::Python) && !is_being_traced() &&
         !(self.requires_grad() && c10::GradMode::is_enabled());
}

// Why this move has to copy, or null if it need not.
const char* reason_to_copy(const at::Tensor& self, const Request& request, Transfer transfer) {
  if (!is_host_memory(self.device()) || !is_host_memory(request.device)) {
    return "move to or from another kind of device";
  }
  if (request.copy) return "copy=True";
  if (request.dtype && request.dtype != self.scalar_type()) return "change of dtype";
  if (request.layout && request.layout != self.layout()) return "change of layout";
  if (request.pin_memory) return "pin_memory=True";
  if (transfer == Transfer::Copy) return "transfer=\"copy\"";
  if (!can_retag(self)) return kNoBytes;
  if (!keeps_format(self, request.memory_format)) return "change of memory format";
  if (transfer == Transfer::Cow) {
    if (is_dense(self) && repeats_elements(self)) return "transfer=\"cow\" of repeated elements";
    return all_parts_can_be_cow(self) ? nullptr : "transfer=\"cow\" cannot see other writers";
  }
  return may_become_a_shared_gradient(self) ? "tensor with other owners in backward" : nullptr;
}

template <typename Stock>
at::Tensor move(const at::Tensor& self, Request request, const Stock& stock) {
  if (request.device.type() == kUnimem) {
    if (const auto gpu = RelabelledGpu::behind(request.device)) return self.to(*gpu);
    flags::note_use();
    request.device = resolve_device(request.device.index());
    if (self.device() == request.device) return stock();
  } else if (!self.is_privateuseone()) {
    return stock();
  } else if (request.device.is_cpu()) {
    request.device = c10::kCPU;  // "cpu:0" is the same place.
  }

  const audit::Span span("aten::to");
  const Transfer transfer = flags::transfer;
  if (on_unimem(self)) warn_of_host_write("aten::to", self);
  const std::string file = self.is_cpu() ? file_behind(self) : std::string();
  if (const char* reason = reason_to_copy(self, request, transfer)) {
    const audit::CopyReason why(reason);
    const InnerCopiesAreMoves parts(reason == kNoBytes && may_move_its_parts(self));
    return stock();
  }
  if (!file.empty()) mapped_file_handler(file);
  // Copy-on-write bytes are copied by the host, so they have to be final.
  if (transfer == Transfer::Cow && !self.is_cpu()) queue::fence();
  at::Tensor result = transfer == Transfer::Cow ? retag_as_cow(self, request.device)
                                                : retag(self, request.device, request.non_blocking);
  audit::note_retag([&] { return is_jagged(self) ? 0 : payload_bytes(self); });
  if (is_jagged(self)) return result;
  if (transfer == Transfer::Share) watch_move(self, result);
  if (!request.device.is_cpu()) {
    for_each_part(result, [&](const at::Tensor& part) { note_adopted(part.storage()); });
  }
  return result;
}

[[gnu::flatten]] at::Tensor to_options(const at::Tensor& self, optional<at::ScalarType> dtype,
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

void set_mapped_file_handler(MappedFileHandler handler) {
  mapped_file_handler = handler;
}

void register_moves() {
  const ReplacingKernels replacing;
  auto& composite = kernels_for("aten", c10::DispatchKey::CompositeImplicitAutograd);
  composite.impl("to.dtype_layout", TORCH_FN(to_options));
  composite.impl("to.device", TORCH_FN(to_device));
  composite.impl("to.other", TORCH_FN(to_other));
  composite.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

c10::Storage retag_storage(c10::Storage storage, c10::Device device) {
  if (!device.is_cpu()) return share_storage(storage, resolve_device(device.index()));
  queue::fence();
  return share_with_host(storage);
}

c10::Storage storage_to_read(c10::Storage storage) {
  queue::fence();
  const c10::Storage cow = another_cow_holder(storage, c10::kCPU);
  if (!cow) return share_storage(storage, c10::kCPU);
  // Not copy-on-write itself, since torch's writers ask for a pointer that they could write
  // through.
  const auto drop = [](void* holder) { delete static_cast<c10::Storage*>(holder); };
  return {c10::Storage::use_byte_size_t(), cow.nbytes(),
          c10::DataPtr(const_cast<void*>(cow.data()), new c10::Storage(cow), drop, c10::kCPU)};
}

void move_storage_to_shared_memory(c10::Storage storage, c10::Storage host) {
  queue::fence();
  move_to_shared_memory(storage, host);
}

}  // namespace unimem
