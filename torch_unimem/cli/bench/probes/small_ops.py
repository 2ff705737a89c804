"""A broad sample of ops on 16 elements, where the cost of a call shows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

# `a` and `b` are 4 x 4, `v` has 4 elements, `i` has 4 indices, `m` is a mask, `o` may be written,
# `p` is a 1 x 1 x 4 x 4 picture, and `s` is a 0-dim tensor on the CPU.
SAMPLE = {
    "add": "a + b",
    "relu": "a.relu()",
    "sum": "a.sum()",
    "mm": "a.mm(b)",
    "softmax": "a.softmax(1)",
    "cat": "torch.cat((a, b))",
    "abs": "a.abs()",
    "masked_fill": "a.masked_fill(m, 2)",
    "mv": "a.mv(v)",
    "cos": "a.cos()",
    "log1p": "a.log1p()",
    "floor": "a.floor()",
    "erf": "a.erf()",
    "leaky_relu": "F.leaky_relu(a)",
    "softplus": "F.softplus(a)",
    "clamp": "a.clamp(0.2, 0.8)",
    "maximum": "torch.maximum(a, b)",
    "remainder": "a % b",
    "lerp": "a.lerp(b, 0.5)",
    "addcmul": "a.addcmul(a, b)",
    "less": "a < b",
    "bitwise_and": "m & m",
    "where": "torch.where(m, a, b)",
    "half": "a.half()",
    "clone": "a.clone()",
    "zeros_like": "torch.zeros_like(a)",
    "fill_": "o.fill_(1)",
    "copy_": "o.copy_(a)",
    "amax": "a.amax(1)",
    "max along a dim": "a.max(1)[0]",
    "norm": "torch.linalg.vector_norm(a)",
    "any": "m.any()",
    "cumsum": "a.cumsum(1)",
    "sort": "a.sort()[0]",
    "topk": "a.topk(2)[0]",
    "gather": "v.gather(0, i)",
    "scatter": "v.scatter(0, i, v)",
    "tril": "a.tril()",
    "pad": "F.pad(a, (1, 1))",
    "layer_norm": "F.layer_norm(a, (4,), v, v)",
    "max_pool2d": "F.max_pool2d(p, 2)",
    "mse_loss": "F.mse_loss(a, b)",
    "nll_loss": "F.nll_loss(a, i)",
    "add_": "o.add_(a)",
    "mul_": "o.mul_(o)",
    "add with out": "torch.add(a, b, out=o)",
    "index_put_": "o.index_put_((i,), b)",
    "index": "a[i]",
    "dot": "v.dot(v)",
    "trace": "a.trace()",
    "cumsum with out": "torch.cumsum(a, 0, out=o)",
    "avg_pool2d": "F.avg_pool2d(p, 2)",
    "equal": "torch.equal(a, b) or a",
    "arange": "torch.arange(16, device=device)",
    "var": "a.var(1)",
    "nonzero": "m.nonzero()",
    "flip": "a.flip(0)",
    "masked_select": "a.masked_select(m)",
    "index_fill_": "o.index_fill_(0, i, 1)",
    "roll": "a.roll(1, 0)",
    "cat with out": "torch.cat((a[:2], b[:2]), out=o)",
    "take": "a.take(i)",
    "aminmax": "a.aminmax()[0]",
    "nan_to_num": "a.nan_to_num()",
    "reflection pad": "F.pad(p, (1, 1, 1, 1), 'reflect')",
    "add_ between views": "o[0].add_(o[1])",
    "mul by a CPU scalar": "a * s",
    "batch_norm": "F.batch_norm(a, v, v)",
    "conv2d": "F.conv2d(p, p)",
    "tril_indices": "torch.tril_indices(4, 4, device=device)",
    "embedding_bag": "F.embedding_bag(i[None], a)",
    "cummax": "a.cummax(0)[0]",
    "slogdet": "torch.linalg.slogdet(a)[1]",
}


def small_op(device: str, op: str) -> Callable[[], torch.Tensor]:
    """Return a call of one op of the sample."""
    a, b = torch.rand(2, 4, 4) + 0.1
    values = {"a": a, "b": b, "v": a[0], "i": torch.randperm(4), "m": a > b, "o": torch.ones(4, 4)}
    names: dict[str, Any] = {name: value.to(device, copy=True) for name, value in values.items()}
    names |= {"p": names["a"][None, None], "torch": torch, "F": F, "device": torch.device(device)}
    names["s"] = torch.tensor(2.0)
    call: Callable[[], torch.Tensor] = eval(f"lambda: {SAMPLE[op]}", names)
    return call
