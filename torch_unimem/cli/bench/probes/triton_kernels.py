"""A user's Triton kernel, for the gpu suite."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _add(x: tl.tensor, total: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < count
    tl.store(
        total + offsets, tl.load(total + offsets, inside) + tl.load(x + offsets, inside), inside
    )


def add(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Add `x` to `total`, and return that."""
    _add[(triton.cdiv(x.numel(), BLOCK),)](x, total, x.numel(), BLOCK)
    return total
