"""What needs the real GPU, and so cannot be redirected."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_unimem._base import torch_internals
from torch_unimem.redirection.names import sees_the_machine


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


def _raw_stream(name: str) -> Any:
    """Libraries bind it at their import. torch asks for it to learn whether it has CUDA."""
    package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if name != torch_internals.RAW_STREAM_GETTER or sees_the_machine(package):
        raise AttributeError(
            f"module {torch_internals.extension.__name__!r} has no attribute {name!r}"
        )
    return refusal("A raw CUDA stream")


def apply() -> None:
    """Put the messages in place."""
    if not torch.backends.cuda.is_built():
        torch_internals.extension.__getattr__ = _raw_stream
    torch_internals.replace("build_extension", _extensions)
