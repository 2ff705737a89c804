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
    tensors = {device: torch.ones(nbytes // 4, device=device) for device in ("cpu", "unimem")}
    seconds: dict[str, list[float]] = {device: [] for device in tensors}
    with torch.get_device_module("unimem").audit() as report:
        for _ in range(rounds + 1):
            for device, tensor in tensors.items():
                dist.barrier()
                seconds[device].append(time_round(functools.partial(dist.all_reduce, tensor), 1))
    dist.destroy_process_group()
    if any(list(tensor.aminmax()) != [2 ** (rounds + 1)] * 2 for tensor in tensors.values()):
        raise RuntimeError("all_reduce gave wrong sums")
    return {
        "seconds": {d: summarize(times[1:]) for d, times in seconds.items()},
        "copies": report.copies,
    }
