// The loan for any work: a compiled graph, a collective, or the user's own kernels. Its aliases own
// their bytes, and cannot grow on a GPU.
#pragma once

#include <unordered_set>

#include "tensor/loan.h"

namespace unimem {

// It keeps the operands alive. take_back() may come before finish().
class OpenLoan final : public Loan {
 public:
  enum class Work {
    Queued,  // It is launched on the engine's stream, by this thread.
    Block,   // It runs on any stream. The loan starts and ends with a wait, on any thread.
  };

  OpenLoan(Engine* engine, Work work);

  void declare(const at::Tensor& owner, Role role);
  // Passes the door. See Note [Two doors].
  void open();

  // Declares and opens, and returns the aliases. `written` has the positions of the tensors that
  // may be written, and `returned` of those that a result may view. The loan need not keep the
  // others alive.
  std::vector<at::Tensor> lend(const std::vector<at::Tensor>& tensors,
                               const std::unordered_set<size_t>& written,
                               const std::unordered_set<size_t>& returned);

  // Says that Inductor is to replay the work as a CUDA graph, whose results stay its own. False if
  // it must not, since an operand would have another address at the next call.
  bool try_graphing() { return is_graphed_ = may_be_graphed_; }
  bool is_graphed() const { return is_graphed_; }

  // Native results as tensors on `device`. Those that are, or view, each other or an operand still
  // do afterwards. See Note [A retag looks unshared].
  std::vector<at::Tensor> take_back_all(const std::vector<at::Tensor>& results, c10::Device device);

  // For work that outlasts the call, and at whose end finish() is called. False if that has to be
  // as soon as possible, because the host could see the bytes.
  bool hand_to(Collective& work);

  void finish();

 private:
  void make_aliases_holders();
  bool may_forget(size_t position);
  void keep_only(const std::vector<at::Tensor>& owners);

  const Work work_;
  bool may_be_graphed_ = false;
  std::vector<at::Tensor> owners_;
};

}  // namespace unimem
