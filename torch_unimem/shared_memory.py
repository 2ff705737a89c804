"""Unimem storages in shared memory, and how torch.multiprocessing sends them."""

from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.device.selection import device_count
from torch_unimem.locks import ProcessLock

_CPU = torch.device("cpu")
_lock = ProcessLock()  # A queue pickles on a thread of its own.


def share_memory_(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Move the bytes to shared memory, unless they are there. As on the CPU, that is one copy."""
    with _lock:
        if storage.nbytes() > 0 and not _C.in_shared_memory(storage):
            _C.move_to_shared_memory(storage, torch.UntypedStorage._new_shared(storage.nbytes()))
    return storage


def _rebuild(host: torch.UntypedStorage | None, device: torch.device) -> torch.UntypedStorage:
    if device.type == "unimem" and device.index >= device_count():
        device = torch.device("unimem", 0)
    if host is None:
        return torch.UntypedStorage(device=device)
    return host if device == _CPU else _C.share_storage(host, device)


def reduce(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Return what to pickle: a CPU storage over the same shared memory, which torch can send."""
    host = _C.share_storage(share_memory_(storage), _CPU) if storage.nbytes() > 0 else None
    return _rebuild, (host, storage.device)
