"""Controls of the pool, and the names that `torch.cuda.memory` has."""

from torch_unimem import _C
from torch_unimem._base.units import parse_bytes
from torch_unimem.device.selection import DeviceLike, accelerator, resolve
from torch_unimem.device.snapshots import (
    _dump_snapshot,
    _record_memory_history,
    _snapshot,
    memory_snapshot,
)
from torch_unimem.device.statistics import (
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_adopted,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS

__all__ = [
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "empty_cache",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_adopted",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reserve",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]

reset_max_memory_allocated = reset_peak_memory_stats
_fractions: dict[int, float] = {}


def empty_cache() -> None:
    """Give every unused page of the pool and of the GPU's cache back, reserved ones too."""
    accelerator().empty_cache()


def reserve(size: int | str, device: DeviceLike = None, *, small: int | str | None = None) -> None:
    """Make memory resident now, so that later tensors need no system call and no page fault.

    `size`, in bytes or like "2 GiB", is for tensors above 1 MiB. `small` is for the others, and
    defaults to as much again, up to 64 MiB. Both follow the current `pages` flag, add to earlier
    reservations, and last until `empty_cache()` or until memory runs out.
    """
    large = parse_bytes(size)
    _C.reserve(
        resolve(device).index, large, min(large, 2**26) if small is None else parse_bytes(small)
    )


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limit the pool of a device to a share of its total memory. Adopted bytes do not count.

    On a GPU with memory of its own it limits what is kept there, and the rest stays on the host.
    """
    if isinstance(fraction, bool) or not isinstance(fraction, int | float):
        raise TypeError(f"The memory fraction must be a number from 0 to 1, not {fraction!r}.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid memory fraction {fraction}. It must be from 0 to 1.")
    index = resolve(device).index
    # At 1, the check against the system's memory is the better one.
    limit = int(fraction * mem_get_info(index)[1]) if fraction < 1 else 2**63
    on_gpu = (engine := _C.chosen_engine()) and engine.holds_results
    _C.set_gpu_cap(limit if on_gpu else 2**63)
    _C.set_limit(index, 2**63 if on_gpu else limit)
    if _C.active_engine():
        GPUS[choice.resolve()].limit_results(float(fraction))
    _fractions[index] = float(fraction)


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    """Return the share that `set_per_process_memory_fraction` last set."""
    return _fractions.get(resolve(device).index, 1.0)
