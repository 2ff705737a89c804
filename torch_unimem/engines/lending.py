"""Native aliases for kernels that the user launches."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from torch_unimem import _C
from torch_unimem.engines import choice

RUN_TRITON = ("cuda", "xpu")
# While it is set, a fake tensor that is made for unimem is on this device instead.
tracing_for: ContextVar[torch.device | None] = ContextVar("tracing_for", default=None)


def runs_triton() -> bool:
    """Return whether Triton compiles for the active engine."""
    return choice.resolve() in RUN_TRITON


def made_current(engine: _C.Engine | None) -> contextlib.AbstractContextManager[object]:
    """Return a context in which kernels that name no GPU, such as Triton's, take the engine's."""
    if engine and engine.device.type == "cuda":
        return torch.cuda.device(engine.device)
    return contextlib.nullcontext()


def engines_device() -> torch.device:
    """Return the device of the active engine's own tensors."""
    return engine.device if (engine := _C.active_engine()) else torch.device("cpu")


@contextlib.contextmanager
def lend(*tensors: torch.Tensor, engine: str | None = None) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield a tensor on the engine's own device over each unimem tensor's bytes.

    The device's work is done when the block starts, and the engine's when it ends. Autograd does
    not see the aliases. `engine` defaults to the active one.
    """
    if engine is not None and engine not in choice.NAMES:
        choices = ", ".join(map(repr, choice.NAMES))
        raise ValueError(f"Invalid engine {engine!r}. The choices are: {choices}.")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"lend() takes tensors, not {type(tensor).__name__}: lend(a, b).")
    opened = choice.open_engine(choice.resolve(engine))
    loan = _C.Loan(opened)
    try:
        with made_current(opened):
            yield tuple(loan.lend(tensors))
    finally:
        loan.finish()
