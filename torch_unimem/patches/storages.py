"""Storages, which torch moves, saves and sends past the dispatcher."""

import functools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torch_unimem import _C, mapped_files, shared_memory
from torch_unimem.device.selection import resolve
from torch_unimem.serialization import move_storage
from torch_unimem.torch_internals import TYPED_STORAGE_ADDRESS, replace

_CPU = torch.device("cpu")
_SAVERS = ("torch.serialization", "torch.package.package_exporter")


def _is_being_saved() -> bool:
    caller = sys._getframe(2)
    if caller.f_code.co_name == TYPED_STORAGE_ADDRESS and caller.f_back:
        caller = caller.f_back
    return caller.f_globals.get("__name__") in _SAVERS


def _move_storages_as_tensors() -> None:
    """Torch allocates and copies."""
    storage: Any = torch.UntypedStorage
    stock_to, stock_cpu = storage.to, storage.cpu

    @functools.wraps(stock_to)
    def to(self: torch.UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
        types = {self.device.type, torch.device(device).type}
        if "unimem" in types and types <= {"cpu", "unimem"}:
            return move_storage(self, torch.device(device))
        return stock_to(self, device=device, non_blocking=non_blocking)

    @functools.wraps(stock_cpu)
    def cpu(self: torch.UntypedStorage) -> Any:
        if self.device.type != "unimem":
            return stock_cpu(self)
        return _C.storage_to_read(self) if _is_being_saved() else move_storage(self, _CPU)

    @functools.wraps(storage.unimem)
    def unimem(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return move_storage(self, resolve(device))

    storage.to, storage.cpu, storage.unimem = to, cpu, unimem


def _save_and_load_in_place() -> None:
    """Saving takes each storage's address as if to write it. The legacy format adds a buffer."""
    storage: Any = torch.UntypedStorage
    stock_address = storage.data_ptr

    @functools.wraps(stock_address)
    def data_ptr(self: torch.UntypedStorage) -> Any:
        return (_is_being_saved() and _C.cow_address(self)) or stock_address(self)

    storage.data_ptr = data_ptr
    replace("write_storage", _write_in_place)
    replace("read_storage", _read_in_place)


def _write_in_place(stock: Any) -> Any:
    @functools.wraps(stock)
    def write_file(self: torch.UntypedStorage, *args: Any) -> Any:
        ours = self.device.type == "unimem" or _C.cow_address(self)
        return stock(_C.storage_to_read(self) if ours else self, *args)

    return write_file


def _read_in_place(stock: Any) -> Any:
    @functools.wraps(stock)
    def set_from_file(self: torch.UntypedStorage, *args: Any) -> Any:
        stock(_C.share_storage(self, _CPU) if self.device.type == "unimem" else self, *args)
        return self

    return set_from_file


def _spare_mapped_checkpoints(stock: Any) -> Any:
    """torch.save opens its file from C++, where mapped_files.py does not hear of it."""

    @functools.wraps(stock)
    def init(self: Any, name: str) -> None:
        mapped_files.spare(name)
        stock(self, name)

    return init


def _wait_before_swapping_bytes() -> None:
    """`byteswap` writes a storage from the host, whichever device it is on."""
    stock = torch.UntypedStorage.byteswap

    @functools.wraps(stock)
    def byteswap(self: torch.UntypedStorage, dtype: torch.dtype) -> None:
        if self.device.type == "unimem":
            torch.accelerator.synchronize(self.device)
        stock(self, dtype)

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
    replace("open_zip_file", _spare_mapped_checkpoints)
    _wait_before_swapping_bytes()
    _share_storages_between_processes()
