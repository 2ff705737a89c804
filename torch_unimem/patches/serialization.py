"""Lets torch.load put storages on the device without a copy."""

from typing import Any

import torch

from torch_unimem._base.torch_internals import change_typed_storage
from torch_unimem.device.selection import resolve
from torch_unimem.engines.gpus import GPUS

_BEFORE_TORCHS_OWN = 19  # Its loader for this device, at 23, allocates and copies.


def move_storage(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    """Move a storage as a tensor of its bytes would be moved."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device).untyped_storage()


def _restore(storage: Any, location: str) -> Any:
    # After redirect(), the other names are unimem's too.
    named = location.partition(":")[0] in ("unimem", *GPUS)
    if not named or torch.device(location).type != "unimem":
        return None
    if isinstance(storage, torch.TypedStorage):
        return change_typed_storage(storage, lambda untyped: _restore(untyped, location))
    return move_storage(storage, resolve(location))


def register() -> None:
    """Add the loader. Saving needs nothing: torch tags the storage and writes its bytes."""
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, _restore)
