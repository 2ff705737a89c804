"""Calls that torch allows only on the CPU, though a unimem tensor's bytes are the host's too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem._base.torch_internals import no_torch_function
from torch_unimem.device.settings import get_flags
from torch_unimem.engines.lending import lend
from torch_unimem.moves.sharing import share


def _is_welcome(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    with no_torch_function():
        return value.is_unimem and not get_flags()["strict_devices"]  # type: ignore[attr-defined]


def _install(name: str, method: Any) -> None:
    method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"  # Where pickle looks.
    setattr(torch.Tensor, name, method)


def _give_numpy_the_bytes() -> None:
    """`u.numpy()` shows `u`'s own bytes. With `force=True` it is a move, as on other devices."""
    stock = torch.Tensor.numpy

    @functools.wraps(stock)
    def numpy(self: torch.Tensor, *, force: bool = False) -> Any:
        if force:
            return stock(self, force=True)
        return stock(share(self, "cpu") if _is_welcome(self) else self)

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
