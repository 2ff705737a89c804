"""What a stock GPU's tensors meet past the dispatcher. A process's first native move applies it."""

import functools
import sys
import threading
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.engines import native


def _freeing_afterwards(stock: Any) -> Any:
    """The bytes that waited for their streams are no cache that the GPU's allocator could use."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        _C.free_native_bytes()
        return result

    torch_internals.never_compile(call)
    return call


def _sending_stock_memory(stock: Any) -> Any:
    @functools.wraps(stock)
    def share(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        _C.prepare_native_sending(self)
        return stock(self, *args, **kwargs)

    return share


def _unmapping_first(stock: Any) -> Any:
    """A driver refuses bytes that we have registered, and a program pins those that it refills."""

    def register(address: int, nbytes: int, flags: int) -> Any:
        _C.end_native_mappings(address, nbytes)
        return stock(address, nbytes, flags)

    return register


def _preparing_writes(stock: Any) -> Any:
    """A Metal kernel, as Inductor's are, binds its tensors' buffers and says nothing of writes."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        for argument in args:
            if isinstance(argument, torch.Tensor):
                _C.prepare_native_write(argument)
        return stock(self, *args, **kwargs)

    return call


def _hear_of_threads() -> None:
    """See Note [Two lazy CPU tensors are observed] in csrc/storage/host_reads.h."""
    stock = threading.Thread.start

    @functools.wraps(stock)
    def start(self: threading.Thread) -> None:
        _C.note_other_threads()
        stock(self)

    threading.Thread.start = start  # type: ignore[method-assign]
    if len(sys._current_frames()) > 1:
        _C.note_other_threads()


def _prepare(kind: str) -> None:
    _hear_of_threads()
    torch_internals.replace_cache_calls(kind, _freeing_afterwards)
    if kind == "cuda":
        torch_internals.replace("send_cuda_storage", _sending_stock_memory)
        runtime: Any = torch.cuda.cudart()
        runtime.cudaHostRegister = _unmapping_first(runtime.cudaHostRegister)
    if kind == "mps":
        torch_internals.replace_metal_launch(_preparing_writes)


def apply() -> None:
    """Have them wait for that move."""
    native.preparations.append(_prepare)
