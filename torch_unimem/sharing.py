"""Questions and warnings about bytes that two tensors share."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_unimem import _C
from torch_unimem.call_site import user_frame


class SharedWriteWarning(UserWarning):
    """A device op wrote bytes that a live `.cpu()` result shows, so that result changed too."""


def _on_shared_write(op: str) -> None:
    _, level = user_frame()
    warnings.warn(
        f"{op} writes a unimem tensor whose bytes an earlier .cpu() result still shares, so that "
        'result changes too. For a snapshot, use .to("cpu", copy=True) or '
        'torch.unimem.set_flags(transfer="cow").',
        SharedWriteWarning,
        stacklevel=level,
    )


_C.set_shared_write_listener(_on_shared_write)


def _as_array(layout: _C.ByteLayout) -> Any:
    """Describe the bytes to NumPy, which only ever looks at their addresses."""
    import numpy as np

    interface = {
        "version": 3,
        "data": (layout.address, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": tuple(layout.sizes),
        "strides": tuple(layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _layouts(tensor: torch.Tensor) -> list[_C.ByteLayout]:
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [found for t in inner if isinstance(t, torch.Tensor) for found in _layouts(t)]
    return _C.byte_layouts(tensor)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether any byte belongs to an element of both tensors. Never causes a copy."""
    import numpy as np

    for tensor in (a, b):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"shares_memory takes two tensors, not {type(tensor).__name__}. "
                "Wrap a NumPy array with torch.from_numpy."
            )
    if a.device != b.device and not {a.device.type, b.device.type} <= {"cpu", "unimem"}:
        return False
    return any(
        np.shares_memory(_as_array(first), _as_array(second))
        for first in _layouts(a)
        for second in _layouts(b)
    )
