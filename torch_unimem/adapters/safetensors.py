"""safetensors has a fixed list of device names, but takes any accelerator's index."""

from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.adapters import rebind
from torch_unimem.device.selection import resolve
from torch_unimem.engines.gpus import GPUS


def _open_on_unimem(module: Any) -> None:
    stock = module.safe_open

    class Opener(type):
        """It stays a class, which cannot be derived from, for annotations and isinstance."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, stock)

        def __call__(
            cls, filename: Any, framework: str, device: Any = "cpu", **options: Any
        ) -> Any:
            named = isinstance(device, torch.device | str) and str(device).partition(":")[0]
            if named in ("unimem", *GPUS) and torch.device(device).type == "unimem":
                _C.note_use()
                device = resolve(device).index
            return stock(filename, framework, device, **options)

    rebind(stock, Opener("safe_open", (), {"__doc__": stock.__doc__, "__module__": "safetensors"}))


CHANGES = {"safetensors": _open_on_unimem}
