"""Attention and its gradients from ordinary ops, to stand in for the fused kernels."""

import torch


class Attention:
    def __init__(self, query, key, value, bias, dropout, causal, scale, seed):
        for tensor in (query, key, value):
            assert tensor.untyped_storage().data_ptr() % 16 == 0, "CUDA error: misaligned address"
        self.repeats = query.size(1) // key.size(1)
        self.query = query.float()
        self.key, self.value = (t.float().repeat_interleave(self.repeats, 1) for t in (key, value))
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        self.weights, self.kept = torch._safe_softmax(scores, -1), 1
        if dropout:
            generator = torch.Generator("cuda").manual_seed(seed.item())
            self.kept = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator)
            self.kept /= 1 - dropout

    def forward(self, dtype):
        mixed = ((self.weights * self.kept) @ self.value).to(dtype)
        return mixed, self.weights.new_empty(mixed.shape[:-1])  # The backward needs no logsumexp.

    def backward(self, grad):
        of_weights = grad.float() @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        shared = (
            of_scores.mT @ self.query * self.scale,
            (self.weights * self.kept).mT @ grad.float(),
        )
        shared = [t.unflatten(1, (-1, self.repeats)).sum(2) for t in shared]
        return [t.to(grad.dtype) for t in (of_scores @ self.key * self.scale, *shared, of_scores)]


def next_seed(dropout):
    if not dropout:  # A capture forbids asking the generator.
        return torch.tensor(0)
    generator = torch.cuda.default_generators[0]
    generator.set_offset(generator.get_offset() + 4 * bool(dropout))
    return torch.tensor(hash((generator.initial_seed(), generator.get_offset())), device="cpu")
