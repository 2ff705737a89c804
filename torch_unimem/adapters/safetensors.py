"""safetensors has a fixed list of device names, but takes any accelerator's index."""

import functools
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.adapters import rebind
from torch_unimem.device.selection import resolve


def _open_on_unimem(module: Any) -> None:
    stock = module.safe_open

    @functools.wraps(stock, updated=())
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        named = isinstance(device, torch.device | str) and str(device).partition(":")[0]
        if named in ("unimem", "cuda", "mps", "xpu") and torch.device(device).type == "unimem":
            _C.note_use()
            device = resolve(device).index
        return stock(filename, framework, device, **options)

    rebind(stock, safe_open)


CHANGES = {"safetensors": _open_on_unimem}
