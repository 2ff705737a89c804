"""Features that a program turns on for its GPU by name, or with no name at all."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem._base import torch_internals
from torch_unimem.engines.gpus import GPUS
from torch_unimem.redirection.names import as_unimem


def _on_unimem_by_default(stock: Callable[..., Any], takes: int) -> Callable[..., Any]:
    """Given only its `takes` other arguments, `stock` would mean CUDA."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return stock(*(as_unimem("cuda"),) * (len(args) + len(kwargs) == takes), *args, **kwargs)

    vars(call)[torch_internals.CONSTANT_TO_THE_COMPILER] = takes == 0
    torch_internals.never_compile(call)
    return call


def _autocast_state() -> None:
    functions: Any = torch
    functions.is_autocast_enabled = _on_unimem_by_default(torch.is_autocast_enabled, 0)
    torch_internals.register_script_builtin(torch.is_autocast_enabled, "aten::is_autocast_enabled")
    functions.set_autocast_enabled = _on_unimem_by_default(torch.set_autocast_enabled, 1)
    functions.get_autocast_gpu_dtype = _on_unimem_by_default(torch.get_autocast_dtype, 0)
    functions.set_autocast_gpu_dtype = _on_unimem_by_default(torch.set_autocast_dtype, 1)


def _forked_random_state() -> None:
    stock = torch.random.fork_rng

    @functools.wraps(stock)
    def fork_rng(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.arguments["device_type"] = as_unimem(call.arguments.get("device_type") or "unimem")
        return stock(*call.args, **call.kwargs)

    torch.random.fork_rng = fork_rng


def _profiler() -> None:
    """Beside a real CUDA GPU, its own tracer has the better times."""
    profile: Any = torch.autograd.profiler.profile
    stock = profile.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        asked = "cuda" if kwargs.get("use_cuda") else kwargs.get("use_device")
        if asked in GPUS and not (asked == "cuda" and torch.cuda.is_available()):
            kwargs.pop("use_cuda", None)
            kwargs |= {"use_device": "unimem", "use_cpu": True}
        stock(self, *args, **kwargs)

    profile.__init__ = init


def apply() -> None:
    """Redirect these."""
    _autocast_state()
    _forked_random_state()
    _profiler()
