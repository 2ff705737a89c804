"""Native aliases for kernels that the user launches."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.engines import choice

RUN_TRITON = ("cuda", "xpu")
# In a lent graph's call, whether Inductor may use a CUDA graph. Elsewhere None.
may_use_cuda_graph: ContextVar[bool | None] = ContextVar("may_use_cuda_graph", default=None)


def runs_triton() -> bool:
    """Return whether Triton compiles for the active engine."""
    return choice.resolve() in RUN_TRITON


def made_current(engine: _C.Engine | None) -> contextlib.AbstractContextManager[object]:
    """Return a context in which kernels that name no GPU, such as Triton's, take the engine's."""
    if engine and engine.device.type == "cuda":
        return torch.cuda.device(engine.device)
    return contextlib.nullcontext()


def is_moved_cpu_tensor(value: object) -> bool:
    """Return whether it is a CPU tensor that may be one side of a move."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and _C.is_moved(value.untyped_storage())
    )


def prepare_cpu_writes(written: Iterable[Any]) -> None:
    """Make the copies that moves of the CPU tensors among these have put off.

    Call it before the loan opens, because a GPU's alias cannot follow a tensor to its copy.
    """
    for tensor in filter(is_moved_cpu_tensor, written):
        _C.Export(tensor.untyped_storage())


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
    loan = _C.Loan(opened, False)
    try:
        with made_current(opened):
            yield tuple(loan.lend(tensors, set(range(len(tensors))), set()))
    finally:
        loan.finish()
