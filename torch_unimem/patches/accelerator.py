"""`torch.accelerator` names unimem once the program has used it, and until then is as stock."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import never_compile, replace, replace_accelerator_questions


def _once_used(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def ask(*arguments: Any) -> Any:
        return _C.call_with_slot(_C.is_in_use(), stock, *arguments)

    never_compile(ask)
    return ask


def _naming_is_using(stock: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(stock)
    def index_of(device: Any, *args: Any, **kwargs: Any) -> int:
        if isinstance(device, torch.device | str) and torch.device(device).type == "unimem":
            _C.note_use()
        return stock(device, *args, **kwargs)

    never_compile(index_of)
    return index_of


def apply() -> None:
    """Apply these."""
    replace_accelerator_questions(_once_used)
    replace("accelerator_index", _naming_is_using)
    replace("accelerator_memory_index", _naming_is_using)
