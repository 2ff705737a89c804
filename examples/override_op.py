"""Gives unimem a kernel of its own for one op, from Python. Check it against the CPU with:

PYTHONPATH=examples python -m torch_unimem conformance --import override_op -k ops/flip/forward
"""  # noqa: D415

import torch

import torch_unimem  # noqa: F401

library = torch.library.Library("aten", "IMPL")  # The kernel lasts as long as this object.


def flip(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    """Reverse `x` along `dims`, by indexing."""
    result = x
    for dim in dims if x.dim() else ():
        result = result.index_select(dim, torch.arange(x.size(dim) - 1, -1, -1, device=x.device))
    return torch.empty_like(x).copy_(result)  # The CPU's result has the strides of its input.


library.impl("flip", flip, "PrivateUse1")
