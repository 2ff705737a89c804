"""Questions and warnings about bytes that two tensors share."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.call_site import user_frame
from torch_unimem.torch_internals import is_traceable_wrapper


class SharedWriteWarning(UserWarning):
    """A write on one side of a move shows on the other, where a discrete device would hide it."""


_CURE = 'To keep them apart, move with copy=True or call torch.unimem.set_flags(transfer="cow").'
_MEANT = ' If the sharing is meant, name transfer="share".'
_MESSAGES = {
    "cpu_result": "{} writes a unimem tensor whose bytes an earlier .cpu() result still shares, so "
    'that result changes too. For a snapshot, use .to("cpu", copy=True) or '
    'torch.unimem.set_flags(transfer="cow").',
    "other_tensor": "{} writes a moved tensor whose bytes its source, or another move of that, "
    f"still shares, so that changes too. {_CURE}{_MEANT}",
    "itself": "{} writes a moved tensor in which several elements share their bytes, as after "
    f"expand(), so all of those change. {_CURE}{_MEANT}",
    "device_tensor": "{} reads a unimem tensor that changed when a CPU tensor over the same bytes "
    f"was written, since the move between the two. {_CURE}{_MEANT}",
}
_said: dict[tuple[str, int], str] = {}


def _on_shared_write(op: str, witness: _C.Witness) -> None:
    frame, level = user_frame(past_libraries=True)
    # Python shows a warning once for each line and text, and one line may call many ops.
    place = frame.f_code.co_filename, frame.f_lineno
    message = _MESSAGES[witness.name].format(op)
    if not _said.setdefault(place, message).endswith(_MESSAGES[witness.name][2:]):
        _said[place] = message
    warnings.warn(_said[place], SharedWriteWarning, stacklevel=level)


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


def _layouts(tensor: Any) -> list[_C.ByteLayout]:
    if is_traceable_wrapper(tensor):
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
