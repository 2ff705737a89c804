"""Ops that programs call and torch has only GPU kernels for, built from ops that every engine has.

Each is registered as `unimem::NAME`. The bridge calls it for `aten::NAME` where the engine has no
kernel, so a CPU tensor is refused as it is without the import.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_unimem._base import torch_internals
from torch_unimem.stand_ins.kernels import STAND_INS

_library = torch.library.Library("unimem", "FRAGMENT")


def overload_of(namespace: Any, name: str) -> Any:
    """Return the op that a key of `STAND_INS` names."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def _as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.no_autocast():
            return function(*args, **kwargs)

    return kernel


def register() -> None:
    """Define the ops."""
    for name, function in STAND_INS.items():
        schema = torch_internals.schema_of(overload_of(torch.ops.aten, name))
        _library.define(str(schema).removeprefix("aten::"))
        _library.impl(name, _as_kernel(function), "CompositeExplicitAutograd")
