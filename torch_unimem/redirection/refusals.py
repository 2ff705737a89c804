"""What needs the real GPU, and so cannot be redirected."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_unimem import torch_internals
from torch_unimem.after_import import after_import


def refusal(what: str) -> Callable[..., NoReturn]:
    """Return a function that raises, and says why."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f'{what} needs the real GPU, and here "cuda" means unimem. Use torch\'s own ops in its '
            "place, give a raw kernel its tensors with torch.unimem.lend(), or run the script with "
            "plain python."
        )

    return refuse


def _extensions(stock: Any) -> Any:
    """Beside a real GPU they build, and work through the dispatcher or on lent tensors."""

    @functools.wraps(stock)
    def compile_and_load(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(torch_internals.is_cuda_source, sources)) and not torch.cuda.is_available():
            refusal(f"The CUDA extension {name!r}")()
        return stock(name, sources, *args, **kwargs)

    return compile_and_load


def _triton(module: Any) -> None:
    stock = module.JITFunction.run

    @functools.wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        if any(tensor.device.type == "unimem" for tensor in given):
            refusal(f"The Triton kernel {self.__name__!r}")()
        return stock(self, *args, **kwargs)

    module.JITFunction.run = run


def apply() -> None:
    """Put the messages in place."""
    torch_internals.replace("build_extension", _extensions)
    after_import("triton.runtime.jit", _triton)
