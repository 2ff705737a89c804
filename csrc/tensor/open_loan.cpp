#include "tensor/open_loan.h"

#include "engines/engine.h"
#include "storage/deferred_copy.h"

namespace unimem {

std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& returned) {
  const Engine* engine = loan.engine();
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine || engine->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    // The kernel takes a raw pointer, and a write through it must not reach a copy-on-write twin.
    materialize(tensor.storage());
  }
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& tensor : tensors) {
    const bool tracked = engine || returned.contains(aliases.size());
    aliases.push_back(tracked ? loan.lend(tensor, /*written=*/true)
                              : shared_alias(tensor, c10::kCPU));
  }
  return aliases;
}

std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device) {
  std::vector<at::Tensor> taken;
  ska::flat_hash_map<const void*, at::Tensor> seen;
  for (const at::Tensor& result : results) {
    at::Tensor& ours = seen[result.unsafeGetTensorImpl()];
    if (!ours.defined()) ours = loan.take_back(result, device);
    taken.push_back(ours);
  }
  return taken;
}

}  // namespace unimem
