"""`torch.cuda`, `torch.mps` and `torch.xpu`, which show `torch.unimem` to all but torch itself."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_unimem import adapters, torch_internals
from torch_unimem import device as unimem
from torch_unimem.call_site import is_installed
from torch_unimem.device.properties import DeviceProperties
from torch_unimem.device.selection import DeviceLike, resolve
from torch_unimem.engines import choice
from torch_unimem.redirection.refusals import refusal

_TRUTHFUL = ("torch", "torch_unimem", "triton", "importlib", "inspect")


def _capability(device: DeviceLike = None) -> tuple[int, int]:
    """Scripts ask this to learn whether bfloat16 works, which from 8.0 it does."""
    resolve(device)
    engine = choice.open_engine(choice.resolve())
    on_cuda = engine and engine.device.type == "cuda"
    return torch.cuda.get_device_capability(engine.device) if engine and on_cuda else (8, 0)


def _properties(device: DeviceLike = None) -> SimpleNamespace:
    found: DeviceProperties = unimem.get_device_properties(device)
    major, minor = _capability(device)
    return SimpleNamespace(**dataclasses.asdict(found), major=major, minor=minor)


def _nothing(*_: Any) -> None:
    pass


def _as_class(name: str, make: Callable[..., Any]) -> type:
    """Annotations such as `torch.cuda.CUDAGraph | None` need one."""
    return type(name, (), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


def _typed(dtype: torch.dtype) -> Any:
    def make(*given: Any) -> torch.Tensor:
        if all(isinstance(size, int) for size in given) or isinstance(given[0], torch.Size):
            return torch.empty(*(given or (0,)), dtype=dtype, device="unimem")
        return torch.tensor(given[0], dtype=dtype, device="unimem")

    return _as_class("Tensor", make)


_TYPES = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16}
_TYPES |= {"Long": torch.int64, "Int": torch.int32, "Byte": torch.uint8, "Bool": torch.bool}
_DEVICE: dict[str, Any] = {name: getattr(unimem, name) for name in unimem.__all__}
_DEVICE |= {f"{name}Tensor": _typed(dtype) for name, dtype in _TYPES.items()}
_DEVICE |= {
    "current_allocated_memory": unimem.memory_allocated,
    "driver_allocated_memory": unimem.memory_reserved,
    "get_device_capability": _capability,
    "get_device_properties": _properties,
    "ipc_collect": _nothing,
    "memory": unimem.memory,
    "memory_cached": unimem.memory_reserved,
    "nvtx": SimpleNamespace(
        mark=_nothing,
        range=lambda *_: contextlib.nullcontext(),
        range_pop=_nothing,
        range_push=_nothing,
    ),
    "recommended_max_memory": lambda: unimem.mem_get_info()[1],
    "reset_max_memory_cached": unimem.reset_peak_memory_stats,
}
del _DEVICE["amp"]  # torch.cuda's own passes "cuda" on, and has more in it.
for _name in (
    "CUDAGraph",
    "graph",
    "make_graphed_callables",
    "cudart",
    torch_internals.CUDA_KERNEL_COMPILER,
):
    _DEVICE[_name] = _as_class(_name, refusal(f"torch.cuda.{_name}"))
_AVAILABLE = {"is_available": unimem.is_available, "is_built": unimem.is_available}
_ABSENT = {"is_available": lambda: False, "device_count": lambda: 0}


_QUERIES = ("is_", "get_device_", "device_count")


def _choose(name: str, caller: FrameType, ours: Any, stock: Any, to_libraries: bool) -> Any:
    """Libraries with an adapter find no GPU, and choose unimem. Others may find "cuda"."""
    module = caller.f_globals.get("__name__", "")
    if (
        module.startswith(torch_internals.COMPILER_EVALUATORS)
        and caller.f_code.co_name != "<module>"
    ):
        return ours if name.startswith(_QUERIES) else stock  # It evaluates the program's call.
    if (package := module.partition(".")[0]) in _TRUTHFUL:
        return stock
    guided = package in adapters.applied or (not to_libraries and is_installed(caller))
    return _ABSENT.get(name, ours) if guided else ours


def _function(name: str, ours: Any, stock: Any, to_libraries: bool) -> Any:
    """One object for every caller, since torch.compile checks that a function stays the same."""

    @functools.wraps(stock)
    def either(*args: Any, **kwargs: Any) -> Any:
        return _choose(name, sys._getframe(1), ours, stock, to_libraries)(*args, **kwargs)

    vars(either)[torch_internals.CONSTANT_TO_THE_COMPILER] = name.startswith(_QUERIES)
    return either


def _show(module: ModuleType, names: dict[str, Any], to_libraries: bool) -> None:
    stock = {name: vars(module)[name] for name in names if name in vars(module)}
    others = {name for name, value in stock.items() if not inspect.isroutine(value)}
    for name in stock.keys() - others:
        setattr(module, name, _function(name, names[name], stock[name], to_libraries))

    class Redirected(type(module)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in others:
                return _choose(name, sys._getframe(1), names[name], stock[name], to_libraries)
            return super().__getattribute__(name)

    if others:
        module.__class__ = Redirected


def apply() -> None:
    """Redirect the modules."""
    _show(torch.cuda, _DEVICE, to_libraries=True)
    for module in (torch.mps, torch.xpu):
        _show(module, _DEVICE, to_libraries=False)
    for module in (torch.backends.mps, torch.backends.cuda):
        _show(module, _AVAILABLE, to_libraries=False)
    if torch.distributed.is_available():
        _show(torch.distributed, {"is_nccl_available": unimem.is_available}, to_libraries=True)
