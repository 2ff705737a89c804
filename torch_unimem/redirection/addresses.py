"""On the `cuda` engine, a tensor's address is the GPU's, and other GPU libraries take the tensor.

See Note [A given address lasts] in csrc/tensor/given_addresses.h. Giving one can take an upload,
which code that only looks for tied weights is spared.
"""

import ctypes
import functools
import sys
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_unimem import _C, adapters
from torch_unimem._base import torch_internals
from torch_unimem._base.result_uses import is_only_a_key
from torch_unimem.engines import choice
from torch_unimem.engines.lending import engines_device

# These hand an address to no kernel, but for the modules of the second list.
_COMPARERS = tuple(
    f"{package}." for package in ("torch", "torch_unimem", "huggingface_hub", *adapters.LIBRARIES)
)
_LAUNCHERS = (
    *torch_internals.KERNEL_LAUNCHERS,
    "transformers.integrations.",
    "transformers.kernels.",
)


def _only_tells_apart() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in torch_internals.ADDRESS_FORWARDERS:
        if frame.f_code.co_name.endswith("data_ptr") and not _name_of(frame).startswith("torch"):
            break  # A wrapper of somebody else's returns it to a caller that we cannot judge.
        frame = frame.f_back
    if (module := _name_of(frame)).startswith(_COMPARERS) and not module.startswith(_LAUNCHERS):
        return True
    return is_only_a_key(frame)


def _name_of(frame: Any) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _export_as_the_gpus() -> None:
    tensor: Any = torch.Tensor
    stock_dlpack, stock_device = tensor.__dlpack__, tensor.__dlpack_device__
    stock_interface = tensor.__cuda_array_interface__

    def as_the_gpus(self: torch.Tensor) -> torch.Tensor:
        """A subclass's override calls the method again."""
        return self if torch.overrides.has_torch_function_unary(self) else _C.as_the_gpus(self)

    @functools.wraps(stock_dlpack)
    def dlpack(self: torch.Tensor, **options: Any) -> Any:
        to_the_host = (options.get("dl_device") or (None,))[0] == DLDeviceType.kDLCPU
        return stock_dlpack(self if to_the_host else as_the_gpus(self), **options)

    @functools.wraps(stock_device)
    def dlpack_device(self: torch.Tensor) -> Any:
        engine = _C.active_engine() if self.is_unimem else None  # type: ignore[attr-defined]
        return stock_device(_C.shape_on(engine, self) if engine and choice.is_meant() else self)

    tensor.__dlpack__, tensor.__dlpack_device__ = dlpack, dlpack_device
    tensor.__cuda_array_interface__ = property(
        lambda self: stock_interface.__get__(as_the_gpus(self))
    )


def _naming_the_engines_gpu(stock: Any) -> Any:
    """Torch's own code asks `torch.cuda` about the device of a tensor that says `is_cuda`."""

    @functools.wraps(stock)
    def index_of(device: Any, *args: Any, **kwargs: Any) -> Any:
        named = torch.device(device) if isinstance(device, str) else device
        is_ours = isinstance(named, torch.device) and named.type == "unimem" and choice.is_meant()
        return stock(engines_device() if is_ours else device, *args, **kwargs)

    torch_internals.never_compile(index_of)
    return index_of


def apply() -> None:
    """Apply these."""
    torch_internals.never_compile(_only_tells_apart)
    _C.give_gpu_addresses(_only_tells_apart)
    _export_as_the_gpus()
    torch_internals.replace("cuda_index", _naming_the_engines_gpu)
    _C.set_type_attribute(torch.Event, "cuda_event", property(_C.handle_of_event))
    for_ctypes = property(lambda event: ctypes.c_void_p(event.cuda_event))
    _C.set_type_attribute(torch.Event, "_as_parameter_", for_ctypes)
