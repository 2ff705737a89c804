"""The pool's segments and blocks, in the format that `torch.cuda._memory_viz` draws."""

import os
import pickle
from typing import Any

from torch_unimem import _C
from torch_unimem.device.selection import DeviceLike, device_count, resolve


def _describe(segment: _C.SegmentSnapshot) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    address = segment.address
    for size, requested in segment.blocks:
        state = "active_allocated" if requested else "inactive"
        blocks.append(
            {
                "address": address,
                "size": size,
                "requested_size": requested,
                "state": state,
                "frames": [],
            }
        )
        address += size
    allocated = sum(block["size"] for block in blocks if block["requested_size"])
    return {
        "device": segment.device,
        "address": segment.address,
        "total_size": address - segment.address,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(block["requested_size"] for block in blocks),
        "stream": 0,
        "segment_type": "small" if segment.small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": blocks,
    }


def memory_snapshot() -> list[dict[str, Any]]:
    """Return every device's segments, each with its blocks."""
    return [_describe(segment) for segment in _C.snapshot()]


def _snapshot(device: DeviceLike = None) -> dict[str, Any]:
    """Return every device's state, as `torch.cuda.memory._snapshot` does, without history."""
    resolve(device)
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(device_count())]}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    """Write a snapshot for `python -m torch.cuda._memory_viz`."""
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)
