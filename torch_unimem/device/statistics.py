"""The pool's statistics, under `torch.cuda`'s names and keys."""

from typing import Any

from torch_unimem import _C
from torch_unimem._base.units import format_bytes
from torch_unimem.device.selection import DeviceLike, accelerator, resolve

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "Reserved memory",
    "inactive_split_bytes": "Free in split segments",
    "allocation": "Allocations",
    "segment": "Segments",
}


def _pool_stats(device: DeviceLike) -> dict[str, Any]:
    return dict(accelerator().memory_stats(resolve(device)))


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    """Return the keys of `torch.cuda.memory_stats`, and those for moved bytes and for a GPU's own.

    The latter are for the process, whichever device is named.
    """
    on_gpu, peak, replicas = _C.gpu_bytes()
    return _pool_stats(device) | {
        "adopted_bytes.all.current": memory_adopted(device),
        "gpu_bytes.all.current": on_gpu,
        "gpu_bytes.all.peak": peak,
        "replica_bytes.all.current": replicas,
    }


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    """Return `memory_stats`, with a level for each dot in its keys."""
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, leaf = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[leaf] = value
    return nested


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """Return the statistics as a table. `abbreviated` leaves out the large and small pools."""
    stats, columns = memory_stats(device), ("current", "peak", "allocated", "freed")
    lines = [f"Memory of {resolve(device)}", " " * 24 + "".join(f"{c:>12}" for c in columns)]
    for key, title in _SUMMARY_ROWS.items():
        show = format_bytes if key.endswith("bytes") else str
        pools = {"large_pool": "  above 1 MiB", "small_pool": "  up to 1 MiB"}
        for pool, label in ({"all": title} | ({} if abbreviated else pools)).items():
            lines.append(
                f"{label:<24}" + "".join(f"{show(stats[f'{key}.{pool}.{c}']):>12}" for c in columns)
            )
    moved = format_bytes(stats["adopted_bytes.all.current"])
    lines.append(f"{'Adopted memory (moved)':<24}{moved:>12}")
    if peak := stats["gpu_bytes.all.peak"]:
        now, replicas = (stats[f"{kind}_bytes.all.current"] for kind in ("gpu", "replica"))
        lines.append(f"{'On the GPU':<24}{format_bytes(now):>12}{format_bytes(peak):>12}")
        lines.append(f"{'  also on the host':<24}{format_bytes(replicas):>12}")
    lines.append(f"Out of memory: {stats['num_ooms']}; retries: {stats['num_alloc_retries']}")
    return "\n".join(lines) + "\n"


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the free and the total bytes that the process may use, and its GPU should."""
    _C.active_engine()  # Makes the choice that "auto" puts off.
    free, total = accelerator().get_memory_info(resolve(device))
    return free, total


def memory_adopted(device: DeviceLike = None) -> int:
    """Return the part of `memory_allocated` that moves brought, and the pool does not own."""
    return sum(size for _, size in _C.adopted_ranges(resolve(device)))


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes that the device's tensors hold, moved ones included."""
    return int(_pool_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: DeviceLike = None) -> int:
    """Return the peak of `memory_allocated`."""
    return int(_pool_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: DeviceLike = None) -> int:
    """Return the bytes that the pool has mapped. Pages that were never touched are not resident."""
    return int(_pool_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: DeviceLike = None) -> int:
    """Return the peak of `memory_reserved`."""
    return int(_pool_stats(device)["reserved_bytes.all.peak"])


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Start every peak again from its current value."""
    accelerator().reset_peak_memory_stats(resolve(device))
    _C.reset_gpu_peak()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Set the running totals, such as `allocation.all.freed`, to zero."""
    accelerator().reset_accumulated_memory_stats(resolve(device))
