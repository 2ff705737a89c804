"""Lets torch.load put storages on the device without a copy."""

import torch

from torch_unimem.device.selection import resolve

_BEFORE_TORCHS_OWN = 19  # Its loader for this device, at 23, allocates and copies.


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if location.partition(":")[0] != "unimem":
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(resolve(location)).untyped_storage()


def register() -> None:
    """Add the loader. Saving needs nothing: torch tags the storage and writes its bytes."""
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, _restore)  # type: ignore[arg-type]
