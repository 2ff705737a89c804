"""Small changes to other libraries, one file each, made when that library is imported.

With its adapter, a library chooses unimem where a GPU engine is active. Otherwise, and beside
native moves, it makes the choice that it makes without the import.
"""

import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem.device.settings import BOOLEANS
from torch_unimem.engines import choice
from torch_unimem.engines.native import moves_are_native

LIBRARIES = (
    "accelerate",
    "diffusers",
    "lightning",
    "peft",
    "safetensors",
    "sentence_transformers",
    "torchvision",
    "transformers",
)
_OTHER_NAMES = {"lightning_fabric": "lightning", "pytorch_lightning": "lightning"}
VARIABLE = "TORCH_UNIMEM_ADAPTERS"
applied: set[str] = set()
always = False  # Set by redirect().


def is_guided(package: str) -> bool:
    """Return whether a top-level package has its adapter, and is to be shown no GPU."""
    return _OTHER_NAMES.get(package, package) in applied and not choice.is_meant()


def should_choose_unimem() -> bool:
    """Return whether a library that is not told which device to use should take unimem."""
    if choice.is_meant():
        return False  # It finds "cuda" by itself, with all of its fast paths.
    asked = os.environ.get("ACCELERATE_TORCH_DEVICE", "").startswith("unimem")
    if chosen := always or asked or (not choice.native_moves and choice.resolve() != "cpu"):
        _C.note_use()  # Libraries name a device by its index alone.
    return chosen


def choosing_first(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that asks `torch.accelerator`, so that it hears of unimem if it should."""

    @functools.wraps(stock)
    def ask(*args: Any, **kwargs: Any) -> Any:
        should_choose_unimem()
        return stock(*args, **kwargs)

    return ask


def unless_moves_are_native(warm_up: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function that reserves a model's size on its devices, which native moves never use."""

    @functools.wraps(warm_up)
    def call(model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        native = set(filter(moves_are_native, set(device_map.values())))
        rest = {name: device for name, device in device_map.items() if device not in native}
        if rest or not native:
            warm_up(model, rest, *args, **kwargs)

    return call


def rebind(stock: Any, replacement: Any) -> None:
    """Replace a function or a class in every module of these libraries that has imported it."""
    attribute = stock.__name__
    for name, module in list(sys.modules.items()):
        found = vars(module) if name.partition(".")[0] in LIBRARIES and module else {}
        if found.get(attribute) is stock:
            found[attribute] = replacement


def _adapt(change: Callable[[Any], None], module: ModuleType) -> None:
    try:
        change(module)
    except (AttributeError, ImportError) as error:
        warnings.warn(
            f"unimem's adapter does not fit this version of {module.__name__} ({error}). Pass "
            f'device="unimem" yourself, and leave the library out of {VARIABLE}.',
            stacklevel=1,
        )


def _wanted() -> set[str]:
    text = os.environ.get(VARIABLE, "").strip().lower().replace("-", "_") or "1"
    if text in BOOLEANS:
        return set(LIBRARIES) if BOOLEANS[text] else set()
    names = set(re.findall(r"[^,\s]+", text))
    if unknown := sorted(names - set(LIBRARIES)):
        raise ValueError(
            f"Invalid value {unknown[0]!r} in {VARIABLE}. It takes 0, 1, or a list of: "
            f"{', '.join(LIBRARIES)}."
        )
    return names


def load_environment() -> None:
    """Read which adapters are wanted."""
    applied.update(_wanted())


def apply() -> None:
    """Have each wanted adapter wait for its library."""
    for library in sorted(applied):
        for module, change in importlib.import_module(f"{__name__}.{library}").CHANGES.items():
            register_post_import_hook(functools.partial(_adapt, change), module)
