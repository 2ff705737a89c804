"""What a redirected program saves names the GPU that it meant, so plain torch opens it."""

import copyreg
from typing import Any

import torch

_BEFORE_TORCHS_OWN = 18


def apply(kind: str) -> None:
    """Have devices and storages saved under the name `kind`."""

    def reduce_device(device: torch.device) -> tuple[Any, ...]:
        name = kind if device.type == "unimem" else device.type
        return torch.device, (name,) if device.index is None else (name, device.index)

    def tag(storage: Any) -> str | None:
        device = storage.device
        if device.type != "unimem":
            return None
        return kind if kind == "mps" else f"{kind}:{device.index}"

    copyreg.pickle(torch.device, reduce_device)
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, tag, lambda *_: None)
