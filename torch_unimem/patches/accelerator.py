"""Who is told that unimem is the accelerator.

The program is, unless the machine has a GPU and the program has yet to use unimem; see
Note [The slot is taken at first use]. torch's own modules are once it has. A library with an
adapter is if it should choose the device. Any other answer is the one without the import.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torch_unimem import _C, adapters
from torch_unimem.engines.gpus import may_find_a_gpu
from torch_unimem.torch_internals import replace_accelerator_calls

# FSDP is what first moves a model, to the accelerator unless it is given a mesh.
_LIKE_THE_PROGRAM = ("torch.distributed.fsdp.", "torch.testing.")


def _sees_unimem(frame: FrameType) -> bool:
    while (module := frame.f_globals.get("__name__", "")).startswith("torch.accelerator") or (
        module == "torch"
    ):
        named = frame.f_locals.get("device", frame.f_locals.get("device_index"))
        if isinstance(named, torch.device | str):
            return torch.device(named).type == "unimem" or not may_find_a_gpu()
        if frame.f_back is None:
            break
        frame = frame.f_back
    package = module.partition(".")[0]
    if package == "torch_unimem":
        return True
    if package in adapters.applied:
        return adapters.should_choose_unimem()
    # A loader is often made before anything is moved, and may pin even so. But not on a thread of
    # its own, which would change the number of threads that the CPU's kernels use.
    loader = module == "torch.utils.data.dataloader" and frame.f_locals.get("loader")
    pins_inline = getattr(loader, "num_workers", None) == 0
    is_torch = package == "torch" and not (pins_inline or module.startswith(_LIKE_THE_PROGRAM))
    return _C.is_in_use() or not (is_torch or may_find_a_gpu())


def _by_caller(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*arguments: Any) -> Any:
        return _C.call_with_slot(_sees_unimem(sys._getframe(1)), stock, *arguments)

    return call


def apply() -> None:
    """Wrap what `torch.accelerator` calls. Without a GPU, the rest has only unimem to act on."""
    replace_accelerator_calls(_by_caller, only_questions=not may_find_a_gpu())
