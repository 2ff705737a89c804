"""Before torch 2.13, a library's writes are seen only once its imports have been rebound."""

import functools
import importlib.machinery
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals


def _rebinding_after(stock: Any) -> Any:
    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        _C.rebind_write_hook()
        return loaded

    return load


def apply() -> None:
    """Apply these."""
    if not torch_internals.has_write_hook():
        loaders = (
            (importlib.machinery.ExtensionFileLoader, "create_module"),
            (type(torch.ops), "load_library"),
        )
        for owner, name in loaders:
            setattr(owner, name, _rebinding_after(getattr(owner, name)))
