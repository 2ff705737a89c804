"""The stand-ins, by the name of their op. They run on any device, and need only torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STAND_INS: dict[str, Callable[..., Any]] = {}


def _for(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: STAND_INS.setdefault(name, function)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _into_out(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def with_out(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs)
        _require(out.dtype == result.dtype, f"out must be {result.dtype}, but is {out.dtype}.")
        return out.resize_(result.shape).copy_(result)

    return with_out


# The steps of SyncBatchNorm.


def _across_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _for_each_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


@_for("batch_norm_stats")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _across_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_for("batch_norm_gather_stats_with_counts")
def _gather_with_counts(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = _wide(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    spreads = scales.pow(-2) - eps + (means - mean).square()
    squares = torch.where(counts > 0, spreads * counts, 0).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:  # The schema has no write, so the version stays.
            running.data.copy_(running.to(latest.dtype).lerp(latest, momentum))
    return mean, (squares / total + eps).rsqrt()


@_for("batch_norm_gather_stats")
def _gather(x: Tensor, means: Tensor, *rest: Any) -> Any:
    return _gather_with_counts(x, means, *rest[:-1], means.new_full(means.shape[:1], rest[-1]))


@_for("batch_norm_elemt")
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    scale = scale if weight is None else scale * weight
    result = (_wide(x) - _for_each_channel(mean, x)) * _for_each_channel(scale, x)
    return (result if bias is None else result + _for_each_channel(bias, x)).to(x.dtype)


@_for("batch_norm_backward_reduce")
def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    plain = _wide(grad).sum(_across_channels(x))
    centred = (grad * (_wide(x) - _for_each_channel(mean, x))).sum(_across_channels(x))
    dtype = mean.dtype if weight is None else weight.dtype
    sums = plain, centred, (centred * scale).to(dtype), plain.to(dtype, copy=True)
    return tuple(s if keep else None for s, keep in zip(sums, (wanted[0], *wanted), strict=True))


@_for("batch_norm_backward_elemt")
def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total, each = counts.sum(), functools.partial(_for_each_channel, x=x)
    along = (_wide(x) - each(mean)) * each(centred * scale.square() / total)
    factor = scale if weight is None else scale * weight
    return ((_wide(grad) - each(plain / total) - along) * each(factor)).to(x.dtype)


STAND_INS["batch_norm_elemt.out"] = _into_out(_normalize)


# Products with `out_dtype`.


def _with_out_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def multiply(*arguments: Any, **factors: Any) -> Tensor:
        *operands, dtype = arguments
        left, right = (operand.dtype for operand in operands[-2:])
        _require(left == right, f"The matrices must have one dtype, but are {left} and {right}.")
        _require(
            dtype == left or (dtype == torch.float32 and left in (torch.half, torch.bfloat16)),
            f"out_dtype must be that of the inputs, {left}, or float32 for inputs of 16 bits.",
        )
        return product(*(operand.to(dtype) for operand in operands), **factors)

    return multiply


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    STAND_INS[f"{_name}.dtype"] = _with_out_dtype(getattr(torch, _name))
    STAND_INS[f"{_name}.dtype_out"] = _into_out(STAND_INS[f"{_name}.dtype"])


# int4 weights, in NVIDIA's layout, so that a checkpoint serves here and on its GPUs.
#
# A column's number splits into (outer, word, half, eight, pair, odd), and a row's into (tile, row).
# The packed tensor is [tile][outer][row, pair][word], and each int32 holds [odd][half][eight].


def _shifts(device: torch.device) -> Tensor:
    """Return the place of a value in its int32, by [half][eight][odd]."""
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device).view(2, 2, 2).permute(1, 2, 0)


@_for("_convert_weight_to_int4pack")
def _pack(pairs: Tensor, inner_tiles: int) -> Tensor:
    _require(
        pairs.dim() == 2 and pairs.dtype == torch.uint8,
        "int4 weights must be a uint8 matrix, with two values in each byte.",
    )
    _require(
        inner_tiles in (2, 4, 8) and pairs.size(1) % (8 * inner_tiles) == 0,
        f"innerKTiles must be 2, 4 or 8, and 16 times that must divide {2 * pairs.size(1)}, the "
        "number of columns. Pad the weights.",
    )
    pairs = torch.nn.functional.pad(pairs, (0, 0, 0, -pairs.size(0) % 8))
    tiles, words = pairs.size(0) // 8, inner_tiles // 2
    values = torch.stack((pairs >> 4, pairs & 15), -1).view(tiles, 8, -1, words, 2, 2, 4, 2)
    placed = values.permute(0, 2, 1, 6, 3, 4, 5, 7).int() << _shifts(pairs.device)
    return placed.sum((5, 6, 7), dtype=torch.int32).flatten(2, 3).contiguous()


@_for("_weight_int4pack_mm")
def _multiply_by_packed(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    _require(
        packed.dim() == 4 and packed.size(2) == 32 and packed.dtype == torch.int32,
        "The weights must come from _convert_weight_to_int4pack.",
    )
    rows, columns = 8 * packed.size(0), 32 * packed.size(1) * packed.size(3)
    _require(
        x.dim() == 2 and x.size(1) == columns and x.is_floating_point(),
        f"The input must be a floating-point matrix with {columns} columns, as the weights have.",
    )
    _require(
        group > 0 and scales_and_zeros.shape == (columns / group, rows, 2),
        f"The scales and zeros must have the shape [{columns} / qGroupSize, {rows}, 2].",
    )
    words = packed.unflatten(2, (8, 4))[..., None, None, None]
    values = (words >> _shifts(x.device) & 15).permute(0, 2, 1, 4, 5, 6, 3, 7)
    scales, zeros = scales_and_zeros.float().transpose(0, 1).split(1, 2)
    weights = torch.addcmul(zeros, values.reshape(rows, -1, group) - 8, scales)
    return x @ weights.reshape(rows, columns).to(x.dtype).T
