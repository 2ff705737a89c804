"""Computing mode's kernels that only CUDA has, built from those that the CPU has too."""

import torch

from simulated_gpu import from_the_package, kernel
from simulated_gpu.attention import Attention, next_seed

for _name, _function in from_the_package("stand_ins/kernels.py")["STAND_INS"].items():
    kernel(_name)(_function)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    wide, dims = _wide(x), list(range(-len(shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    unit, inner = _wide(x) * scale, _wide(grad) * (1 if weight is None else weight)
    along = (inner * unit).mean(list(range(-len(shape), 0)), keepdim=True)
    of_weight = (grad * unit).sum_to_size(shape).to(x.dtype) if wanted[1] else None
    return ((inner - unit * along) * scale).to(x.dtype), of_weight


def attention_kernel(name):
    """Its results get the layouts of the real kernel's, on which compiled code relies."""

    def register(function):
        def laid_out(*args, **options):
            models = getattr(torch.ops.aten, name)(*map(without_bytes, args), **options)
            return tuple(map(in_layout_of, models, function(*args, **options)))

        return kernel(name)(laid_out)

    return register


def without_bytes(x):
    is_tensor = torch.is_tensor(x)
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if is_tensor else x
    )


def in_layout_of(model, result):
    if not torch.is_tensor(result) or result.dim() < 3:
        return result
    made = result.new_empty_strided(model.shape, model.stride())
    return made.copy_(result) if result.dim() == 4 else made


@attention_kernel("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, *, scale=None):
    seed = next_seed(dropout)
    attention = Attention(query, key, value, bias, dropout, causal, scale, seed)
    return *attention.forward(query.dtype), seed, seed.clone()


@attention_kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad,
    query,
    key,
    value,
    bias,
    out,
    lse,
    seed,
    offset,
    dropout,
    wanted,
    causal=False,
    *,
    scale=None,
):
    *grads, of_bias = Attention(query, key, value, bias, dropout, causal, scale, seed).backward(
        grad
    )
    return *grads, of_bias if wanted[3] else None


@attention_kernel("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, causal=False, with_mask=False, *, scale=None):
    seed = next_seed(dropout)
    results = Attention(query, key, value, None, dropout, causal, scale, seed).forward(query.dtype)
    return *results, None, None, query.size(2), key.size(2), seed, seed.clone(), query.new_empty(0)


@attention_kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, *rest, scale=None):
    dropout, causal, seed, _ = rest[-4:]
    return tuple(
        Attention(query, key, value, None, dropout, causal, scale, seed).backward(grad)[:3]
    )


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@kernel("_thnn_fused_lstm_cell")
def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, keep, new, leave = (
        _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    ).chunk(4, 1)
    gates = enter, keep, new, leave = enter.sigmoid(), keep.sigmoid(), new.tanh(), leave.sigmoid()
    cell = keep * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat(gates, 1)


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(of_hidden, of_cell, before, after, gates, has_bias):
    enter, keep, new, leave = gates.chunk(4, 1)
    of_hidden, of_cell = (0 if grad is None else grad for grad in (of_hidden, of_cell))
    of_cell = of_cell + of_hidden * leave * (1 - after.tanh() ** 2)
    slopes = enter * (1 - enter), keep * (1 - keep), 1 - new**2, leave * (1 - leave)
    outer = of_cell * new, of_cell * before, of_cell * enter, of_hidden * after.tanh()
    of_gates = torch.cat(outer, 1) * torch.cat(slopes, 1)
    return of_gates, of_cell * keep, of_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (hidden - new), torch.cat((reset, keep, new, hidden, h[2]), 1)


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad, saved, has_bias):
    reset, keep, new, hidden, from_hidden = saved.chunk(5, 1)
    of_new = grad * (1 - keep) * (1 - new**2)
    both = of_new * from_hidden * reset * (1 - reset), grad * (hidden - new) * keep * (1 - keep)
    of_gates = torch.cat((*both, of_new), 1), torch.cat((*both, of_new * reset), 1)
    return *of_gates, grad * keep, *(gates.sum(0) if has_bias else None for gates in of_gates)
