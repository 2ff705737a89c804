"""`torch.cuda`, `torch.mps` and `torch.xpu`, which show `torch.unimem` to all but torch itself."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import sys
import uuid
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from torch_unimem import _C, adapters
from torch_unimem import device as unimem
from torch_unimem._base import torch_internals
from torch_unimem._base.call_site import is_installed
from torch_unimem.device.properties import DeviceProperties
from torch_unimem.device.selection import DeviceLike, resolve
from torch_unimem.engines import choice
from torch_unimem.redirection.names import sees_the_machine
from torch_unimem.redirection.refusals import refusal
from torch_unimem.redirection.tensor_types import TYPES

# Without a CUDA GPU these describe nothing. They are an A100's, whose capability we give.
_OF_NO_GPU = {
    "L2_cache_size": 40 << 20,
    "gcnArchName": "unimem",
    "is_multi_gpu_board": False,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "pci_bus_id": 0,
    "pci_device_id": 0,
    "pci_domain_id": 0,
    "regs_per_multiprocessor": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_multiprocessor": 164 << 10,
    "warp_size": 32,
}


def _capability(device: DeviceLike = None) -> tuple[int, int]:
    """Scripts ask this to learn whether bfloat16 works, which from 8.0 it does."""
    resolve(device)
    engine = choice.open_engine(choice.resolve())
    on_cuda = engine and engine.device.type == "cuda"
    return torch.cuda.get_device_capability(engine.device) if engine and on_cuda else (8, 0)


def _properties(device: DeviceLike = None) -> SimpleNamespace:
    found: DeviceProperties = unimem.get_device_properties(device)
    engine = choice.open_engine(choice.resolve())
    if engine and engine.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(engine.device)
        fields = {name: getattr(gpu, name) for name in dir(gpu) if not name.startswith("_")}
        return SimpleNamespace(**fields | {"total_memory": found.total_memory})
    major, minor = _capability(device)
    number = uuid.uuid5(uuid.NAMESPACE_OID, found.name)
    return SimpleNamespace(
        **dataclasses.asdict(found), **_OF_NO_GPU, major=major, minor=minor, uuid=number
    )


def _nothing(*_: Any) -> None:
    pass


@contextlib.contextmanager
def _no_range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _left_to_the_gpu(name: str, stock: Any) -> Any:
    """Return what stands for a name that only a real GPU can answer, or None for torch's own."""
    is_a_class = isinstance(stock, type)
    home = getattr(stock, "__module__", "") or ""
    if not callable(stock) or not home.startswith("torch.cuda") or name in _NEED_NO_GPU:
        return None
    if is_a_class and issubclass(stock, Exception):
        return None
    refuse = refusal(f"torch.cuda.{name}")
    if not torch.cuda.is_available():
        return _as_class(name, refuse) if is_a_class else refuse
    takes_a_device = not is_a_class and "device" in inspect.signature(stock).parameters
    return _on_the_engines_gpu(stock) if takes_a_device else None


def _on_the_engines_gpu(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given, engine = inspect.signature(stock).bind(*args, **kwargs), _C.active_engine()
        given.arguments["device"] = engine.device if engine else None
        return stock(*given.args, **given.kwargs)

    return call


def _as_class(name: str, make: Callable[..., Any]) -> type:
    """Annotations such as `torch.cuda.CUDAGraph | None` need one."""
    return type(name, (), {"__new__": lambda _, *args, **kwargs: make(*args, **kwargs)})


_DEVICE: dict[str, Any] = {name: getattr(unimem, name) for name in unimem.__all__}
_DEVICE |= TYPES
_DEVICE |= {
    "current_allocated_memory": unimem.memory_allocated,
    "driver_allocated_memory": unimem.memory_reserved,
    "device_memory_used": lambda device=None: operator.sub(*unimem.mem_get_info(device)[::-1]),
    "get_allocator_backend": lambda: "native",
    "get_arch_list": lambda: torch.cuda.get_arch_list() or ["sm_80"],
    "get_device_capability": _capability,
    "get_device_properties": _properties,
    "ipc_collect": _nothing,
    "is_tf32_supported": lambda: _capability() >= (8, 0),
    "max_memory_cached": unimem.max_memory_reserved,
    "memory": unimem.memory,
    "memory_cached": unimem.memory_reserved,
    "recommended_max_memory": lambda: unimem.mem_get_info()[1],
    "reset_max_memory_cached": unimem.reset_peak_memory_stats,
}
del _DEVICE["amp"]  # torch.cuda's own passes "cuda" on, and has more in it.
_NEED_NO_GPU = ("cudaStatus", "get_gencode_flags")
_NVTX: dict[str, Any] = dict.fromkeys(("mark", "range_push", "range_pop", "range_end"), _nothing)
_NVTX |= {"range": _no_range, "range_start": lambda _: 0}
_AVAILABLE = {"is_available": unimem.is_available, "is_built": unimem.is_available}
_ABSENT = {"is_available": lambda: False, "device_count": lambda: 0, "cuda": None}
# All that is redirected of another kind of GPU. Libraries take an answer to mean that it is there.
_ANSWER_NOTHING = {"Event", "Stream", "device", "empty_cache", "manual_seed", "manual_seed_all"}
_ANSWER_NOTHING |= {"seed", "seed_all", "set_device", "set_stream", "stream", "synchronize", *TYPES}
_CUDA_VERSION = "12.8"  # A program that has found CUDA may parse torch.version.cuda.


_QUERIES = ("is_", "get_device_", "device_count")


def _choose(name: str, caller: FrameType, ours: Any, stock: Any, to_libraries: bool) -> Any:
    """Libraries that their adapters guide find no GPU, and choose unimem. Others find "cuda"."""
    module = caller.f_globals.get("__name__", "")
    if (
        module.startswith(torch_internals.COMPILER_EVALUATORS)
        and caller.f_code.co_name != "<module>"
    ):
        return ours if name.startswith(_QUERIES) else stock  # It evaluates the program's call.
    if sees_the_machine(package := module.partition(".")[0]) or _C.is_in_lent_call():
        return stock
    guided = adapters.is_guided(package) or (not to_libraries and is_installed(caller))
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
            own = super().__getattribute__(name)  # torch sets some when it starts the GPU.
            if name in others:
                return _choose(name, sys._getframe(1), names[name], own, to_libraries)
            return own

    if others:
        module.__class__ = Redirected


def _names_for(gpu: str, kind: str) -> dict[str, Any]:
    return {n: value for n, value in _DEVICE.items() if gpu == kind or n in _ANSWER_NOTHING}


def apply(kind: str) -> None:
    """Redirect the modules. Only `kind`, and any GPU that the machine has, is available."""
    others = {*torch.cuda.__all__, torch_internals.CUDA_KERNEL_COMPILER} - _DEVICE.keys()
    left = {name: _left_to_the_gpu(name, getattr(torch.cuda, name, None)) for name in others}
    for gpu in ("cuda", "mps", "xpu"):
        names = _names_for(gpu, kind)
        names |= {name: value for name, value in left.items() if value and gpu == kind == "cuda"}
        _show(getattr(torch, gpu), names, to_libraries=gpu == kind)
    if kind == "cuda" and not torch.backends.cuda.is_built():
        _show(torch.version, {"cuda": _CUDA_VERSION}, to_libraries=True)
    if kind != "xpu":
        _show(getattr(torch.backends, kind), _AVAILABLE, to_libraries=kind == "mps")
    for module in (torch.cuda.random, torch.cuda.memory, torch.cuda.streams, torch.cuda.graphs):
        _show(module, _names_for("cuda", kind), to_libraries=True)
    if not torch.cuda.is_available():
        _show(torch.cuda.nvtx, _NVTX, to_libraries=True)
    if torch.distributed.is_available():
        _show(torch.distributed, {"is_nccl_available": unimem.is_available}, to_libraries=True)
