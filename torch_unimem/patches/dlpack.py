"""DLPack."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_unimem.moves.sharing import share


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

    It would hand out an alias for `copy=True`, and refuse `copy=False`.
    """
    stock = torch.Tensor.__dlpack__
    ours = {DLDeviceType.kDLCPU: "cpu", DLDeviceType.kDLExtDev: "unimem"}

    @functools.wraps(stock)
    def dlpack(self: torch.Tensor, **options: Any) -> Any:
        kind, index = options.get("dl_device") or (None, 0)
        if kind in ours and {ours[kind], self.device.type} == {"cpu", "unimem"}:
            device, copy = torch.device(ours[kind], index), options.get("copy")
            self = share(self, device) if copy is False else self.to(device, copy=bool(copy))
            options |= {"dl_device": None, "copy": None}
        return stock(self, **options)

    torch.Tensor.__dlpack__ = dlpack  # type: ignore[method-assign]


def apply() -> None:
    """Apply these."""
    _name_the_dlpack_device()
    _let_dlpack_say_whether_to_copy()
