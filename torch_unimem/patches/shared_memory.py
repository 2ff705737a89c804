"""Unimem storages in shared memory, and how torch.multiprocessing sends them."""

from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.locks import ProcessLock
from torch_unimem.device.selection import device_count

_CPU = torch.device("cpu")
# A storage keeps its CPU twin under this name. torch maps a file only once for as long as that
# lives, and otherwise anew for each tensor that arrives.
_HOST = "_unimem_host"
_lock = ProcessLock()  # A queue pickles on a thread of its own.


def _move(storage: torch.UntypedStorage) -> None:
    _C.move_to_shared_memory(storage, torch_internals.new_shared_storage(storage.nbytes()))


def share_memory_(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Move the bytes to shared memory, unless they are there. As on the CPU, that is one copy.

    As on CUDA, it does nothing to a storage whose address on the GPU the program has.
    """
    with _lock:
        stays = _C.in_shared_memory(storage) or _C.has_given_address(storage)
        if storage.nbytes() > 0 and not stays:
            _move(storage)
    return storage


def _rebuild(host: torch.UntypedStorage | None, device: torch.device) -> torch.UntypedStorage:
    if device.type == "unimem" and device.index >= device_count():
        device = torch.device("unimem", 0)
    if host is None:
        return torch.UntypedStorage(device=device)
    if device == _CPU:
        return host
    storage = _C.share_storage(host, device)
    vars(storage)[_HOST] = host
    return storage


def _host_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    host: torch.UntypedStorage | None = vars(storage).get(_HOST)
    if host is None or host.data_ptr() != storage.data_ptr():
        host = vars(storage)[_HOST] = _C.share_storage(storage, _CPU)
    return host


def reduce(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Return what to pickle: a CPU storage over the same shared memory, which torch can send."""
    if storage.nbytes() == 0:
        return _rebuild, (None, storage.device)
    if _C.has_given_address(storage) and not _C.in_shared_memory(storage):
        raise RuntimeError(
            "This tensor cannot be sent to another process: its data_ptr() has been taken, and it "
            "would have to leave that address for shared memory. Send its clone()."
        )
    with _lock:
        # Otherwise torch would move the twin alone, and the receiver would get a copy.
        if not _C.can_be_sent(storage, get_sharing_strategy() == "file_system"):
            _move(storage)
        return _rebuild, (_host_of(storage), storage.device)
