"""Tensors on two devices over the same bytes."""

from types import SimpleNamespace
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import is_traceable_wrapper


def share(tensor: torch.Tensor, device: torch.device | str = "unimem") -> torch.Tensor:
    """Return `tensor` on `device`, over the same bytes: a write to either shows in both.

    It is `detach()` across devices, in either direction and whatever the flag `transfer` says. A
    move that autograd records gives a copy's values instead, so detach a tensor that needs a
    gradient first.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"share() takes a tensor, not {type(tensor).__name__}. Wrap a NumPy array with "
            "torch.from_numpy."
        )
    device = torch.device(device)
    for place in (tensor.device, device):
        if place.type not in ("cpu", "unimem"):
            raise ValueError(
                f'Only "cpu" and "unimem" tensors can share bytes, and this names {place}. Copy '
                "with .to() instead."
            )
    shared: torch.Tensor = _C.call_sharing(tensor.to, device)
    return shared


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


def _layouts(tensor: Any) -> list[_C.ByteLayout]:
    if is_traceable_wrapper(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [found for t in inner if isinstance(t, torch.Tensor) for found in _layouts(t)]
    return _C.byte_layouts(tensor)


def _is_on_the_host(tensor: torch.Tensor) -> bool:
    if tensor.device.type in ("cpu", "unimem"):
        return True
    return tensor.layout == torch.strided and _C.is_on_hosts_bytes(tensor.untyped_storage())


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether any byte belongs to an element of both tensors. Never causes a copy."""
    import numpy as np

    for tensor in (a, b):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"shares_memory takes two tensors, not {type(tensor).__name__}. "
                "Wrap a NumPy array with torch.from_numpy."
            )
    if a.device != b.device and not (_is_on_the_host(a) and _is_on_the_host(b)):
        return False
    return any(
        np.shares_memory(_as_array(first), _as_array(second))
        for first in _layouts(a)
        for second in _layouts(b)
    )
