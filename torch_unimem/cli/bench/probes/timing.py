"""Clocks and statistics."""

import statistics
import time
import timeit
from collections.abc import Callable

import torch

ROUND_SECONDS = 0.01


def stock_gpus() -> list[str]:
    """Return the GPUs that this torch can use."""
    return [name for name in ("mps", "cuda", "xpu") if getattr(torch, name).is_available()]


def synchronize(device: str) -> None:
    """Wait for a device's work."""
    getattr(torch, device.partition(":")[0]).synchronize()


def repeats_for(call: Callable[[], object]) -> int:
    """Warm a call up, and return how many of it fill a round."""
    count = 1
    while (seconds := timeit.timeit(call, number=count)) < ROUND_SECONDS / 2 and count < 10**6:
        count *= 4
    return max(1, int(count * ROUND_SECONDS / seconds))


def time_round(call: Callable[[], object], repeats: int, device: str = "cpu") -> float:
    """Return the seconds for one call, with the device's work done at both ends of the round."""
    timer = timeit.Timer(call)
    synchronize(device)
    seconds = timer.timeit(repeats)
    if device != "cpu":
        start = time.perf_counter()
        synchronize(device)
        seconds += time.perf_counter() - start
    return seconds / repeats


def digest(result: torch.Tensor) -> list[float]:
    """Return a result's mean and 64 of its values, by which two paths are compared."""
    values = result.cpu().flatten()
    mean = values.sum(dtype=torch.float64).item() / len(values)
    return [mean, *values[:: len(values) // 64 + 1].tolist()]


def summarize(seconds: list[float]) -> dict[str, float]:
    """Return the median and the quartiles."""
    padded = seconds * 2 if len(seconds) == 1 else seconds
    low, median, high = statistics.quantiles(padded, n=4, method="inclusive")
    return {"median": median, "q1": low, "q3": high, "rounds": len(seconds)}
