"""Storages, which torch moves, saves and sends past the dispatcher."""

import functools
import sys
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import (
    SAVERS,
    STORAGE_LOADER,
    replace,
    storage_id,
    untyped_storage_of,
)
from torch_unimem.device.selection import resolve
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS
from torch_unimem.patches import shared_memory
from torch_unimem.patches.serialization import move_storage

_CPU = torch.device("cpu")
# Inside a saver, the moved storages that it has met. Another thread's write waits for the save.
_saving: ContextVar[dict[int, _C.Reading] | None] = ContextVar("saving", default=None)


def _readings_if_a_saver_calls() -> dict[int, _C.Reading] | None:
    """An object's own `__reduce__` runs during a save too, and is answered as at any other time."""
    readings = _saving.get()
    is_saver = readings is not None and sys._getframe(2).f_globals.get("__name__") in SAVERS
    return readings if is_saver else None


def _may_be_native(storage: torch.UntypedStorage, device: torch.device) -> bool:
    return choice.native_moves and storage.device.type == "cpu" and device.type in GPUS


def _move_natively(storage: torch.UntypedStorage, gpu: torch.device, non_blocking: bool) -> Any:
    torch.empty(0, device=gpu)  # Starts the GPU, or says that there is none.
    return _C.move_storage_to_stock_gpu(storage, gpu, non_blocking)


def _move_storages_as_tensors() -> None:
    """Torch allocates and copies."""
    storage: Any = torch.UntypedStorage
    stock_to, stock_cpu = storage.to, storage.cpu
    stock_cuda, stock_mps = storage.cuda, storage.mps

    @functools.wraps(stock_to)
    def to(self: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        types = {self.device.type, torch.device(device).type}
        if "unimem" in types and types <= {"cpu", "unimem"}:
            return move_storage(self, torch.device(device))
        if _may_be_native(self, torch.device(device)):
            return _move_natively(self, torch.device(device), non_blocking)
        return stock_to(self, device=device, non_blocking=non_blocking)

    @functools.wraps(stock_cpu)
    def cpu(self: torch.UntypedStorage) -> Any:
        if self.device.type != "unimem":
            return stock_cpu(self)
        is_saved = _readings_if_a_saver_calls() is not None
        return _C.storage_to_read(self) if is_saved else move_storage(self, _CPU)

    @functools.wraps(storage.unimem)
    def unimem(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return move_storage(self, resolve(device))

    @functools.wraps(stock_cuda)
    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        if not choice.native_moves:
            return stock_cuda(self, device, non_blocking)
        named = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return to(self, device=named, non_blocking=non_blocking)

    @functools.wraps(stock_mps)
    def mps(self: Any) -> Any:
        is_ours = choice.native_moves and self.device.type == "cpu"
        return to(self, device="mps") if is_ours else stock_mps(self)

    storage.to, storage.cpu, storage.unimem = to, cpu, unimem
    storage.cuda, storage.mps = cuda, mps


def _save_and_load_in_place() -> None:
    """Saving takes each storage's address as if to write it. The legacy format adds a buffer."""
    storage: Any = torch.UntypedStorage
    stock_address = storage.data_ptr

    @functools.wraps(stock_address)
    def data_ptr(self: torch.UntypedStorage) -> Any:
        if (address := _C.gpus_address_if_wanted(self)) is not None:
            return address
        if not _C.is_moved(self):
            is_native = _saving.get() is not None and _C.is_on_hosts_bytes(self)
            is_saved = is_native and _readings_if_a_saver_calls() is not None
            return storage_id(self) if is_saved else stock_address(self)
        if (reading := _readings_if_a_saver_calls()) is None:
            return _C.distinct_address(self)
        if storage_id(self) not in reading:
            reading[storage_id(self)] = _C.Reading(self)
        return storage_id(self)  # The savers only tell storages apart by it.

    storage.data_ptr = data_ptr
    for saver in ("save_zip", "save_legacy", "save_package"):
        replace(saver, _as_saving)
    replace("write_storage", _write_in_place)
    replace("read_storage", _read_in_place)
    replace("typed_storage_address", _unless_the_loader_asks)


def _unless_the_loader_asks(stock: Any) -> Any:
    """torch.load only asks whether the address is null, which must not count as taking it."""

    @functools.wraps(stock)
    def data_ptr(self: Any) -> Any:
        untyped = untyped_storage_of(self)
        has_bytes = choice.native_moves and untyped.device.type != "meta" and untyped.nbytes() > 0
        if has_bytes and sys._getframe(1).f_code.co_name == STORAGE_LOADER:
            return storage_id(untyped)
        return stock(self)

    return data_ptr


def _as_saving(stock: Any) -> Any:
    @functools.wraps(stock)
    def save(*args: Any, **kwargs: Any) -> Any:
        token = _saving.set({})
        try:
            return stock(*args, **kwargs)
        finally:
            _saving.reset(token)

    return save


def _write_in_place(stock: Any) -> Any:
    @functools.wraps(stock)
    def write_file(self: torch.UntypedStorage, *args: Any) -> Any:
        ours = self.device.type == "unimem" or _C.is_moved(self)
        return stock(_C.storage_to_read(self) if ours else self, *args)

    return write_file


def _read_in_place(stock: Any) -> Any:
    @functools.wraps(stock)
    def set_from_file(self: torch.UntypedStorage, *args: Any) -> Any:
        stock(_C.share_storage(self, _CPU) if self.device.type == "unimem" else self, *args)
        return self

    return set_from_file


def _count_slices_as_exports() -> None:
    """A slice is another storage over the same bytes, through which they can be written unseen."""
    storage: Any = torch.UntypedStorage
    stock = storage.__getitem__

    @functools.wraps(stock)
    def getitem(self: torch.UntypedStorage, index: Any) -> Any:
        if not isinstance(index, slice) or self.device.type not in ("cpu", "unimem"):
            return stock(self, index)
        whole = _C.Export(self)
        part = stock(self, index)
        _C.export_slice(part, whole)
        return part

    storage.__getitem__ = getitem


def _swap_bytes_on_the_host() -> None:
    """`byteswap` writes a storage from the host, whichever device it is on."""
    stock = torch.UntypedStorage.byteswap

    @functools.wraps(stock)
    def byteswap(self: torch.UntypedStorage, dtype: torch.dtype) -> None:
        stock(_C.share_storage(self, _CPU) if self.device.type == "unimem" else self, dtype)

    torch.UntypedStorage.byteswap = byteswap  # type: ignore[assignment]


def _share_storages_between_processes() -> None:
    """For any device but the CPU, share_memory_() does nothing, and sending a tensor fails."""
    storage: Any = torch.UntypedStorage

    def for_ours(stock: Any, ours: Any) -> Any:
        @functools.wraps(stock)
        def either(self: torch.UntypedStorage) -> Any:
            moved = self.device.type == "unimem" or _C.in_shared_memory(self)
            return (ours if moved else stock)(self)

        return either

    storage.share_memory_ = for_ours(storage.share_memory_, shared_memory.share_memory_)
    storage.is_shared = for_ours(storage.is_shared, _C.in_shared_memory)
    reduce = torch.multiprocessing.reductions.reduce_storage
    ForkingPickler.register(storage, for_ours(reduce, shared_memory.reduce))
    replace("new_shared_storage", _allocate_shared_memory)


def _allocate_shared_memory(stock: Any) -> Any:
    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == "unimem":
            return _C.share_storage(stock.__func__(cls, size), torch.device(device))
        return stock.__func__(cls, size, device=device)

    return classmethod(new_shared)


def apply() -> None:
    """Apply these."""
    _move_storages_as_tensors()
    _save_and_load_in_place()
    _count_slices_as_exports()
    _swap_bytes_on_the_host()
    _share_storages_between_processes()
