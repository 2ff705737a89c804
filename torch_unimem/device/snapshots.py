"""Segments, blocks and their history, in the format that torch's memory viewer opens."""

import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.device.selection import DeviceLike, device_count, resolve

Frames = list[dict[str, Any]]
_CHOICES = {
    "enabled": (None, "state", "all"),
    "context": (None, "state", "alloc", "all"),  # Each gives more events a stack.
    "stacks": ("python", "all"),
}
# A block is free as soon as that is asked for, but the viewer wants both steps.
_ACTIONS = {"free": ("free_requested", "free_completed")}
# It stands innermost in the stack of moved bytes, so that the viewer names them.
_MOVED = {"filename": "moved in with no copy", "line": 0, "name": "adopted"}


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: DeviceLike = None,
    clear_history: bool = False,
) -> None:
    """Record the stacks of allocations and moves, on every device, as `torch.cuda.memory` does.

    `enabled` is "all" for every event, "state" for the live blocks alone, and None to stop.
    Only the latest `max_entries` events are kept.
    """
    enabled = {True: "all", False: None}.get(enabled, enabled)  # type: ignore[arg-type]
    for name, value in (("enabled", enabled), ("context", context), ("stacks", stacks)):
        if value not in _CHOICES[name]:
            choices = ", ".join(map(repr, _CHOICES[name]))
            raise ValueError(f"Invalid {name} {value!r}. The choices are: {choices}.")
    if not isinstance(max_entries, int) or not 0 < max_entries <= sys.maxsize:
        raise ValueError(f"max_entries must be a whole number above 0, not {max_entries!r}.")
    resolve(device)
    if enabled is None:
        return _C.stop_history(clear_history)
    level = _CHOICES["context"].index(context)
    _C.start_history(enabled == "all", level, stacks == "all", max_entries, clear_history)


def _segment(
    device: int,
    start: int,
    small: bool,
    sizes: Iterable[tuple[int, int]],
    frames: dict[Any, Frames],
) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    address = start
    for size, requested in sizes:
        blocks.append(
            {
                "address": address,
                "size": size,
                "requested_size": requested,
                "state": "active_allocated" if requested else "inactive",
                "frames": frames.get((device, address), []) if requested else [],
            }
        )
        address += size
    allocated = sum(block["size"] for block in blocks if block["requested_size"])
    return {
        "device": device,
        "address": start,
        "total_size": address - start,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block["requested_size"] for block in blocks),
        "stream": 0,
        "segment_type": "small" if small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": blocks,
    }


def _live_frames(live: list[_C.MemoryEvent]) -> dict[Any, Frames]:
    return dict(zip(((e.device, e.address) for e in live), _C.frames_of(live), strict=True))


def _pool_segments(frames: dict[Any, Frames]) -> list[dict[str, Any]]:
    return [_segment(s.device, s.address, s.small, s.blocks, frames) for s in _C.snapshot()]


def memory_snapshot() -> list[dict[str, Any]]:
    """Return the segments of every device's pool, each with its blocks."""
    return _pool_segments(_live_frames(_C.history()[1]))


def _snapshot(device: DeviceLike = None) -> dict[str, Any]:
    """Return every device's state and history. Moved bytes are segments marked `is_adopted`."""
    resolve(device)
    events, live = _C.history()
    frames = _live_frames(live)
    segments = _pool_segments(frames)
    for index in range(device_count()):
        for address, size in _C.adopted_ranges(torch.device("unimem", index)):
            named = {(index, address): [_MOVED, *frames.get((index, address), [])]}
            segments.append(_segment(index, address, False, [(size, size)], named))
            segments[-1]["is_adopted"] = True
    traces: list[list[dict[str, Any]]] = [[] for _ in range(device_count())]
    for event, stack in zip(events, _C.frames_of(events), strict=True):
        entry = {"addr": event.address, "size": event.size, "stream": 0, "frames": stack}
        entry["time_us"] = event.microseconds
        if event.action.name == "oom":
            entry["device_free"] = event.available
        actions = _ACTIONS.get(event.action.name, (event.action.name,))
        traces[event.device] += [{"action": action} | entry for action in actions]
    return {"segments": segments, "device_traces": traces}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    """Write a snapshot for pytorch.org/memory_viz, or for `python -m torch.cuda._memory_viz`."""
    snapshot = _snapshot()
    with open(filename, "wb") as file:
        pickle.dump(snapshot, file)
