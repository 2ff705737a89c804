"""sentence-transformers has a fixed list of devices."""

import functools
from typing import Any

from torch_unimem.adapters import rebind, should_choose_unimem


def _choose(module: Any) -> None:
    stock = module.get_device_name
    rebind(stock, functools.wraps(stock)(lambda: "unimem" if should_choose_unimem() else stock()))


CHANGES = {"sentence_transformers.util": _choose}
