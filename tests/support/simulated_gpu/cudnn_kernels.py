"""cuDNN's attention and batch norm, built from ordinary ops. kernels.cpp has its convolutions."""

import torch

from simulated_gpu import kernel
from simulated_gpu.attention import Attention, next_seed


@kernel("_scaled_dot_product_cudnn_attention")
def attention(
    query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, _=False, *, scale=None
):
    seed = next_seed(dropout)
    mixed, sums = Attention(query, key, value, bias, dropout, causal, scale, seed).forward(
        query.dtype
    )
    lengths = query.size(2), key.size(2)
    seed = query.new_full((), seed.item(), dtype=torch.int64)  # cuDNN's is on the GPU.
    return mixed, sums.unsqueeze(-1), None, None, *lengths, seed, seed.clone(), query.new_empty(0)


@kernel("_scaled_dot_product_cudnn_attention_backward")
def attention_backward(grad, query, key, value, out, sums, seed, offset, bias, *rest, scale=None):
    dropout, causal = rest[-2:]
    return tuple(
        Attention(query, key, value, bias, dropout, causal, scale, seed).backward(grad)[:3]
    )


@kernel("cudnn_batch_norm")
def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, x.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def batch_norm_backward(x, grad, weight, mean, variance, batch_mean, batch_scale, eps, reserve):
    saved = mean, variance, batch_mean, batch_scale
    return torch.ops.aten.native_batch_norm_backward(grad, x, weight, *saved, True, eps, [True] * 3)
