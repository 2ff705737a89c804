"""safetensors has a fixed list of device names, but takes any accelerator's index.

For a stock GPU it reads each tensor into memory of its own, so a native move has to start from the
CPU's mapped tensor.
"""

from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.adapters import rebind
from torch_unimem.device.selection import resolve
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.native import moves_are_native

_TORCH = ("pt", "torch", "pytorch")


class _Moving:
    """An open file or a slice of safetensors', whose tensors move to `device` as they are taken."""

    def __init__(self, on_the_cpu: Any, device: Any) -> None:
        self._on_the_cpu, self._device = on_the_cpu, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_the_cpu, name)

    def __enter__(self) -> "_Moving":
        return self

    def __exit__(self, *error: object) -> None:
        self._on_the_cpu.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._on_the_cpu[index].to(self._device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._on_the_cpu.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._on_the_cpu.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._on_the_cpu.offset_keys()}


def _open_on_unimem(module: Any) -> None:
    stock = module.safe_open

    class Opener(type):
        """It stays a class, which cannot be derived from, for annotations and isinstance."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, stock | _Moving)

        def __call__(
            cls, filename: Any, framework: str, device: Any = "cpu", **options: Any
        ) -> Any:
            named = isinstance(device, torch.device | str) and str(device).partition(":")[0]
            if named in ("unimem", *GPUS) and torch.device(device).type == "unimem":
                _C.note_use()
                device = resolve(device).index
            elif (
                framework in _TORCH
                and (named in GPUS or isinstance(device, int))
                and moves_are_native(device)
            ):
                asked = torch.device(device)
                gpu = torch.device(asked.type, asked.index or 0)  # It ignores the current device.
                options.pop("backend", None)
                return _Moving(stock(filename, framework, "cpu", **options), gpu)
            return stock(filename, framework, device, **options)

    rebind(stock, Opener("safe_open", (), {"__doc__": stock.__doc__, "__module__": "safetensors"}))


CHANGES = {"safetensors": _open_on_unimem}
