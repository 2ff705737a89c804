// The loan for any work: a compiled graph, a collective, or the user's own kernels. Its aliases own
// their bytes, and cannot grow on a GPU.
#pragma once

#include <unordered_set>

#include "tensor/loan.h"

namespace unimem {

// It keeps the operands alive. take_back() may come before finish().
class OpenLoan : public Loan {
 public:
  enum class Work {
    Queued,  // It is launched on the engine's stream, by this thread.
    Block,   // It runs on any stream. The loan starts and ends with a wait, on any thread.
  };

  OpenLoan(Engine* engine, Work work);

  void declare(const at::Tensor& owner, Role role);
  // Passes the door. See Note [Two doors].
  void open();

  // Declares them as written, opens, and returns their aliases.
  std::vector<at::Tensor> lend(const std::vector<at::Tensor>& tensors);

  // Whether Inductor is to replay the work as a CUDA graph, whose results stay its own. It must not
  // if an operand would have another address at the next call.
  bool is_graphed() const { return is_graphed_; }

  // Native results as tensors on `device`. Those that are, or view, each other or an operand still
  // do afterwards. See Note [A retag looks unshared].
  std::vector<at::Tensor> take_back_all(const std::vector<at::Tensor>& results, c10::Device device);

  // For work that outlasts the call, and at whose end finish() is called. False if that has to be
  // as soon as possible, because the host could see the bytes.
  bool hand_to(Collective& work);

  void finish();

 protected:
  void check_lendable(const at::Tensor& tensor) const;
  void make_aliases_holders(size_t first, size_t last);
  void keep_only(const std::vector<at::Tensor>& owners);

  std::vector<at::Tensor> owners_;
  bool wants_a_graph_ = false;
  size_t borrowed_tensors_ = 0, borrowed_storages_ = 0;  // The first aliases own no bytes.

 private:
  bool may_forget(size_t position);

  const Work work_;
};

}  // namespace unimem
