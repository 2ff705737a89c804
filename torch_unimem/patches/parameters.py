"""A module that is moved keeps its sparse Parameters, and so their ties, as it does on CUDA."""

import functools
from typing import Any

import torch

from torch_unimem._base import torch_internals


def _keeping_sparse_ones(stock: Any) -> Any:
    """Torch cannot assign a sparse tensor's parts across our devices, so it makes a new one."""

    @functools.wraps(stock)
    def convert(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = torch_internals.own_parameters(module)
        sparse = {n: p for n, p in own.items() if p is not None and p.layout != torch.strided}
        result = stock(module, *args, **kwargs)
        for name, old in sparse.items():
            if (new := own[name]) is not old and "unimem" in (old.device.type, new.device.type):
                vars(new).update(vars(old))
                torch.utils.swap_tensors(old, new)
                own[name] = old
        return result

    return convert


def apply() -> None:
    """Apply these."""
    torch_internals.replace("convert_module", _keeping_sparse_ones)
