"""Measures one way of moving tensors, in a process of its own.

This file runs as a script and imports nothing of the package, so that a stock path is measured in
a process that the backend has never touched. It prints one JSON object to a line.
"""

import functools
import importlib
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

MIB = 2**20
ROUND_SECONDS = 0.01


def time_interleaved(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Return each call's seconds in every round. The calls take turns, so drift hits all alike."""
    repeats = {}
    for name, call in calls.items():
        call()
        start = time.perf_counter()
        call()
        repeats[name] = max(1, int(ROUND_SECONDS / (time.perf_counter() - start)))
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            seconds[name].append(timeit.timeit(call, number=repeats[name]) / repeats[name])
    return seconds


def summarize(seconds: list[float]) -> dict[str, float]:
    """Return the median and the quartiles."""
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return {"median": median, "q1": low, "q3": high}


def stock_devices() -> list[str]:
    """Return the GPUs that this torch can use."""
    return [name for name in ("mps", "cuda", "xpu") if getattr(torch, name).is_available()]


def mover(path: str, source: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a call that moves `source` along `path` and is finished when it returns."""
    if path == "host copy":
        return lambda: source.clone()
    if path == "unimem":
        return lambda: source.to("unimem")
    synchronize = getattr(torch, path).synchronize

    def move() -> torch.Tensor:
        moved = source.to(path)
        synchronize()
        return moved

    return move


def device_bytes(path: str) -> int:
    """Return what a GPU's allocator holds, which the process's resident memory leaves out."""
    if path == "mps":
        return torch.mps.current_allocated_memory()
    return int(getattr(torch, path).memory_allocated()) if path in ("cuda", "xpu") else 0


def measure_move(path: str, nbytes: int) -> dict[str, Any]:
    """Return the time and the memory that one move takes, and whether it shares its bytes."""
    source = torch.full((nbytes // 4,), 1.0)
    move = mover(path, source)
    process = psutil.Process()

    # Small results are held many at a time, because memory is counted in pages.
    count = max(1, min(4096, 64 * MIB // nbytes))
    resident, on_device = process.memory_info().rss, device_bytes(path)
    held = [move() for _ in range(count)]
    added_resident = max(0, process.memory_info().rss - resident) // count
    added_on_device = (device_bytes(path) - on_device) // count

    moved = held.pop()
    if moved.min().item() != 1.0 or moved.max().item() != 1.0:
        raise RuntimeError(f"{path} gave wrong values for {nbytes} bytes")
    source[-1] = 2.0
    shared = moved[-1].item() == 2.0
    same_pointer = moved.data_ptr() == source.data_ptr()
    del held, moved

    rounds = 3 if nbytes >= 1024 * MIB and not shared else 15
    seconds = time_interleaved({"move": move, "detach": lambda: source.detach()}, rounds)
    return {
        "path": path,
        "bytes": nbytes,
        "seconds": summarize(seconds["move"]),
        "detach_seconds": summarize(seconds["detach"]),
        "added_resident_bytes": added_resident,
        "added_device_bytes": added_on_device,
        "shared": shared,
        "same_pointer": same_pointer,
    }


def measure_add(nbytes: int) -> dict[str, Any]:
    """Time `u + u`, which allocates its result, beside the CPU's add with and without `out=`."""
    x = torch.rand(nbytes // 4)
    u, out = x.clone().to("unimem"), torch.empty_like(x)
    calls: dict[str, Callable[[], object]] = {
        "unimem": lambda: u + u,
        "cpu_out": functools.partial(torch.add, x, x, out=out),
        "cpu": lambda: x + x,
    }
    seconds = time_interleaved(calls, rounds=15)
    if not torch.equal((u + u).cpu(), out):
        raise RuntimeError("u + u differs from the CPU's sum")
    return {"bytes": nbytes, "seconds": {name: summarize(s) for name, s in seconds.items()}}


def measurements(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield what `job` asks for: the unimem path, or else every stock path."""
    if job["unimem"]:
        importlib.import_module("torch_unimem")
    for path in ["unimem"] if job["unimem"] else ["host copy", *stock_devices()]:
        mover(path, torch.ones(1))()  # Start-up costs are no part of a move.
        for nbytes in job["sizes"]:
            try:
                yield {"move": measure_move(path, nbytes)}
            except torch.OutOfMemoryError:
                yield {"out_of_memory": {"path": path, "bytes": nbytes}}
    if job["unimem"]:
        yield {"add": measure_add(job["add_bytes"])}
    elif "torch_unimem" in sys.modules:
        raise RuntimeError("the stock paths ran with the backend imported")


if __name__ == "__main__":
    for measurement in measurements(json.loads(sys.argv[1])):
        print(json.dumps(measurement), flush=True)
