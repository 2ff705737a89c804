"""Knows a loader's batches, in shared memory that no other process still holds.

A worker tags a storage that it put into shared memory and sends for the first time. When the
worker's own storage dies, it makes the memory's file executable, which the receiver can see through
its descriptor. Under the file_system strategy, the file counts the processes that have it open.
"""

import os
import shutil
import stat
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy
from torch.utils.data import get_worker_info

from torch_unimem import _C
from torch_unimem._base.torch_internals import shared_descriptor

# A storage's attributes. Each holds the `_era` in which it was set.
_MADE_HERE, _ARRIVED = "_unimem_made_here", "_unimem_arrived"
_ON_DEATH = "_unimem_on_death"
_era = 0  # A fork ends it, since both processes then have the memory.


def _after_fork() -> None:
    global _era
    _era += 1


os.register_at_fork(after_in_parent=_after_fork, after_in_child=_after_fork)


def note_new(storage: torch.UntypedStorage) -> None:
    """Note shared memory that this process has just made."""
    if get_worker_info() is not None:
        vars(storage)[_MADE_HERE] = _era


def _let_go(descriptor: int, era: int) -> None:
    if era == _era:
        os.fchmod(descriptor, stat.S_IRWXU)
    os.close(descriptor)


def _arrive(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    storage = rebuild(*arguments)
    vars(storage)[_ARRIVED] = _era
    return storage


class _Descriptor:
    """A worker's own descriptor of a batch, which says so when the batch dies."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        number = os.dup(shared_descriptor(storage))
        self._signal = weakref.finalize(self, _let_go, number, _era)
        self._signal.atexit = False
        self._number = number

    def stay_silent(self) -> None:
        self._signal.detach()
        os.close(self._number)


def reduce(stock: Callable[[Any], Any], storage: torch.UntypedStorage) -> Any:
    """Return what to pickle for a CPU storage, given torch's own function for that."""
    tags = vars(storage)
    is_new = not storage.is_shared() or tags.pop(_MADE_HERE, None) == _era
    tags.pop(_ARRIVED, None)
    if earlier := tags.pop(_ON_DEATH, None):
        earlier.stay_silent()
    if not is_new:
        _C.note_other_process(storage)
    reduced = stock(storage)
    if not is_new or storage.nbytes() == 0 or get_worker_info() is None:
        return reduced
    if get_sharing_strategy() == "file_descriptor":
        tags[_ON_DEATH] = _Descriptor(storage)
    return _arrive, reduced


def share(stock: Callable[[Any], Any], storage: torch.UntypedStorage) -> Any:
    """Call torch's `share_memory_`, after which a batch is meant for other processes too."""
    if vars(storage).pop(_ARRIVED, None) is not None:
        _C.note_other_process(storage)
    return stock(storage)


def _has_room() -> bool:
    """Batches that are kept on the device must not use up the workers' shared memory."""
    if sys.platform != "linux":
        return True
    usage = shutil.disk_usage("/dev/shm")
    return usage.free > usage.used


def is_unheld(storage: torch.UntypedStorage) -> bool:
    """Return whether a storage is a batch that a move may take over."""
    return vars(storage).get(_ARRIVED) == _era and _C.is_last_process_with(storage) and _has_room()
