"""One rank of the collectives suite."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from .timing import summarize, time_round


def all_reduce(store: str, rank: int, nbytes: int, rounds: int) -> dict[str, Any]:
    """Time the call on a CPU tensor and on a unimem one, in turns."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    # Small whole numbers, so that every sum is exact.
    pattern = torch.arange(nbytes // 4, dtype=torch.int32).remainder_(251).float()
    tensors = {device: pattern.to(device, copy=True).add_(rank) for device in ("cpu", "unimem")}
    seconds: dict[str, list[float]] = {device: [] for device in tensors}
    with torch.get_device_module("unimem").audit() as report:
        for _ in range(rounds + 1):
            for device, tensor in tensors.items():
                dist.barrier()
                seconds[device].append(time_round(functools.partial(dist.all_reduce, tensor), 1))
    dist.destroy_process_group()
    expected = pattern.mul_(2).add_(1).mul_(2**rounds)
    if not all(torch.equal(tensor.cpu(), expected) for tensor in tensors.values()):
        raise RuntimeError("all_reduce gave wrong sums")
    return {
        "seconds": {d: summarize(times[1:]) for d, times in seconds.items()},
        "copies": report.copies,
    }
