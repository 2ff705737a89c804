"""The pool's statistics and controls, under `torch.cuda`'s names and keys."""

from typing import Any

import torch

from torch_unimem.device.selection import DeviceLike, resolve


def empty_cache() -> None:
    """Give every unused page of the pool back to the system."""
    torch.accelerator.empty_cache()


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    """Return the pool's statistics, with the keys of `torch.cuda.memory_stats`."""
    return torch.accelerator.memory_stats(resolve(device))


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes of the pool that tensors hold."""
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: DeviceLike = None) -> int:
    """Return the peak of `memory_allocated`."""
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: DeviceLike = None) -> int:
    """Return the bytes that the pool has mapped. Pages that were never touched are not resident."""
    return int(memory_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: DeviceLike = None) -> int:
    """Return the peak of `memory_reserved`."""
    return int(memory_stats(device)["reserved_bytes.all.peak"])


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Start every peak again from its current value."""
    torch.accelerator.reset_peak_memory_stats(resolve(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Set the running totals, such as `allocation.all.freed`, to zero."""
    torch.accelerator.reset_accumulated_memory_stats(resolve(device))
