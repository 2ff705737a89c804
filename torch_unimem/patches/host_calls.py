"""Calls that torch allows only on the CPU, though a unimem tensor's bytes are the host's too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.engines.lending import lend
from torch_unimem.settings import get_flags
from torch_unimem.torch_internals import no_torch_function


def _is_welcome(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    with no_torch_function():
        return value.is_unimem and not get_flags()["strict_devices"]  # type: ignore[attr-defined]


def _install(name: str, method: Any) -> None:
    method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"  # Where pickle looks.
    setattr(torch.Tensor, name, method)


def _give_numpy_the_bytes() -> None:
    """`u.numpy()` is `u.cpu().numpy()`."""
    stock = torch.Tensor.numpy

    @functools.wraps(stock)
    def numpy(self: torch.Tensor, *, force: bool = False) -> Any:
        host = self.cpu() if _is_welcome(self) else self
        array = stock(host, force=force) if force else stock(host)
        _C.note_array(host)
        return array

    _install("numpy", numpy)


def _on_host_aliases(stock: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For the methods that call a Python function on each element, and write `self`."""

    @functools.wraps(stock)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        given = (self, *args, *kwargs.values())
        if not any(map(_is_welcome, given)) or any(getattr(v, "requires_grad", 0) for v in given):
            return stock(self, *args, **kwargs)
        args = tuple(value.cpu() if _is_welcome(value) else value for value in args)
        kwargs = {name: v.cpu() if _is_welcome(v) else v for name, v in kwargs.items()}
        if self.is_cpu:
            return stock(self, *args, **kwargs)
        with lend(self, engine="cpu") as (host,):
            stock(host, *args, **kwargs)
        return self

    return method


def apply() -> None:
    """Apply these."""
    _give_numpy_the_bytes()
    for name in ("apply_", "map_", "map2_"):
        _install(name, _on_host_aliases(getattr(torch.Tensor, name)))
