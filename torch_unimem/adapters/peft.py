"""PEFT looks for a GPU before it asks `torch.accelerator`."""

import functools
from typing import Any

from torch_unimem.adapters import rebind, should_choose_unimem


def _choose(module: Any) -> None:
    stock = module.infer_device
    rebind(stock, functools.wraps(stock)(lambda: "unimem" if should_choose_unimem() else stock()))


CHANGES = {"peft.utils.other": _choose}
