"""Which devices there are, and which is current."""

from typing import Any

import torch

from torch_unimem import _C

DeviceLike = torch.device | str | int | None


def resolve(device: DeviceLike) -> torch.device:
    """Return the unimem device that `device` names; None and "unimem" name the current one."""
    if isinstance(device, _Selection):
        device = device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device) and device == getattr(_C.chosen_engine(), "device", None):
        device = None  # A kernel that has been lent a tensor asks about that.
    if isinstance(device, torch.device):
        if device.type != "unimem":
            raise ValueError(f'Expected a unimem device, such as "unimem:0", but got {device}.')
        device = device.index
    if device is not None and not isinstance(device, int):
        raise TypeError(f"Expected a torch.device, a string or an index, but got {device!r}.")
    return torch.device("unimem", _C.resolve_index(-1 if device is None else device))


def accelerator() -> Any:
    """Return `torch.accelerator`, which from here on means unimem."""
    _C.note_use()
    return torch.accelerator


def is_available() -> bool:
    """Return True: the device needs only host memory."""
    return True


def is_initialized() -> bool:
    """Return True: the import initialises the device."""
    return True


def init() -> None:
    """Make unimem the device that `torch.accelerator` means, as its first use would."""
    _C.note_use()


def device_count() -> int:
    """Return the number of unimem devices."""
    return _C.device_count()


def current_device() -> int:
    """Return the index of the calling thread's current device."""
    return _C.resolve_index(-1)


def set_device(device: DeviceLike) -> None:
    """Make `device` current for the calling thread."""
    accelerator().set_device_index(resolve(device).index)


class device:
    """Context manager that makes a device current. None or a negative index changes nothing."""

    def __init__(self, device: DeviceLike) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if unchanged else resolve(device).index
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """Context manager that makes a tensor's or a storage's device current, if it is ours."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "unimem" else None)


_Selection = device  # As in torch.cuda, one names its device too.
