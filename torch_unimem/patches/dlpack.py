"""DLPack."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_unimem import _C
from torch_unimem.settings import get_flags
from torch_unimem.torch_internals import dispatch_keys
from torch_unimem.torch_internals import to_dlpack as stock_to_dlpack


def _name_the_dlpack_device() -> None:
    """`Tensor.__dlpack_device__` knows out-of-tree devices only by a name that none of them has."""
    stock = torch.Tensor.__dlpack_device__

    @functools.wraps(stock)
    def dlpack_device(self: torch.Tensor) -> Any:
        if self.device.type == "unimem" and not torch.overrides.has_torch_function_unary(self):
            return DLDeviceType.kDLExtDev, self.device.index
        return stock(self)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]


def _let_dlpack_say_whether_to_copy() -> None:
    """`Tensor.__dlpack__` takes any change of device for a copy.

    It would hand out an alias for `copy=True`, and refuse `copy=False`. Neither it nor `to_dlpack`
    leaves a mark on the storage, which copy-on-write and a GPU engine have to know as exported.
    """
    stock = torch.Tensor.__dlpack__
    ours = {DLDeviceType.kDLCPU: "cpu", DLDeviceType.kDLExtDev: "unimem"}

    def note_export(tensor: torch.Tensor, options: dict[str, Any]) -> None:
        plain = not dispatch_keys(tensor).has(torch.DispatchKey.Python)
        if plain and tensor.device.type in ours.values() and not options.get("copy"):
            _C.note_export(tensor.untyped_storage())

    @functools.wraps(stock)
    def dlpack(self: torch.Tensor, **options: Any) -> Any:
        kind, index = options.get("dl_device") or (None, 0)
        if kind in ours and {ours[kind], self.device.type} == {"cpu", "unimem"}:
            if options.get("copy") is False and get_flags()["transfer"] != "share":
                raise BufferError('copy=False needs a move that shares. Set transfer="share".')
            self = self.to(torch.device(ours[kind], index), copy=bool(options.get("copy")))
            options |= {"dl_device": None, "copy": None}
        capsule = stock(self, **options)
        note_export(self, options)
        return capsule

    @functools.wraps(torch.to_dlpack)
    def to_dlpack(data: torch.Tensor, **options: Any) -> Any:
        capsule = stock_to_dlpack(data, **options)
        note_export(data, options)
        return capsule

    torch.Tensor.__dlpack__ = dlpack  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = to_dlpack  # type: ignore[assignment]


def apply() -> None:
    """Apply these."""
    _name_the_dlpack_device()
    _let_dlpack_say_whether_to_copy()
