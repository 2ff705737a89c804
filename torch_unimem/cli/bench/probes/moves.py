"""Measures moves, and copies between devices."""

import functools
import time
from typing import Any

import psutil
import torch

from .routes import Route, routes
from .timing import repeats_for, stock_gpus, summarize, time_round

MIB = 2**20
LARGEST_NEW_SOURCE = 4096  # Hundreds of larger ones would time the CPU's caches.
QUICK_MOVE_SECONDS = 2e-4  # A faster move is timed in a loop.


def _shot(route: Route, source: Any) -> tuple[float, float]:
    """Return the seconds of one move, and of that move with its first use."""
    move = route.mover(source)
    start = time.perf_counter()
    moved = move()
    arrived = time.perf_counter()
    route.use(moved)
    return arrived - start, time.perf_counter() - start


def _fresh_shot(route: Route, nbytes: int) -> float:
    """Return the seconds of a new source's move and first read, as of a batch or a weight.

    No driver has seen the source's pages, and whatever it has to do for them is in the time.
    """
    move = route.mover(route.source(nbytes // 4))
    start = time.perf_counter()
    route.read(move())
    return time.perf_counter() - start


def _first_move(route: Route, source: Any, nbytes: int) -> dict[str, Any]:
    """Move a new source for the first time, weigh the move, and check what arrives."""
    move, process = route.mover(source), psutil.Process()
    resident, on_device = process.memory_info().rss, route.device_bytes()
    start = time.perf_counter()
    moved = move()
    cold = time.perf_counter() - start
    # Small results are held many at a time, because memory is counted in pages.
    held = [moved, *(move() for _ in range(min(4096, 64 * MIB // nbytes) - 1))]
    added_resident = max(0, process.memory_info().rss - resident) // len(held)
    added_on_device = (route.device_bytes() - on_device) // len(held)
    del held
    same_pointer = route.same_pointer(source, moved)
    start = time.perf_counter()
    route.use(moved)
    cold_use = cold + time.perf_counter() - start
    if route.extremes(moved) != [1, 1]:
        raise RuntimeError(f"a move to {route.target} gave wrong values for {nbytes} bytes")
    host, other = (source, moved) if route.outward else (moved, source)
    host[-1] = 2.0
    shared = other[-1].item() == 2.0
    host[-1] = 1.0
    return {
        "cold_seconds": cold,
        "cold_with_use_seconds": cold_use,
        "added_resident_bytes": added_resident,
        "added_device_bytes": added_on_device,
        "shared": shared,
        "same_pointer": same_pointer,
    }


def _new_sources(route: Route, nbytes: int) -> dict[str, Any]:
    """Time a tensor's first move, in which its bytes get their second owner, beside detach()."""
    target, count = route.target, 256
    calls = {"first_seconds": lambda x: x.to(target), "first_detach_seconds": lambda x: x.detach()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for name in [*calls] * 15:
        call, sources = calls[name], [route.source(nbytes // 4) for _ in range(count)]
        start = time.perf_counter()
        for source in sources:
            call(source)
        seconds[name].append((time.perf_counter() - start) / count)
    return {name: summarize(times) for name, times in seconds.items()}


def _measure(route: Route, nbytes: int) -> dict[str, Any]:
    route.select()
    _shot(route, route.source(1))  # Start-up costs are no part of a move.
    count = max(1, min(15, 768 * MIB // nbytes))
    fresh = summarize([_fresh_shot(route, nbytes) for _ in range(max(count, 3))])
    if route.device == "unimem":
        torch.get_device_module("unimem").empty_cache()
    source = route.source(nbytes // 4)
    found = _first_move(route, source, nbytes)
    shots = [_shot(route, source) for _ in range(count)]
    seconds = [alone for alone, _ in shots]
    calls = [route.mover(source)]
    if max(seconds) < 10 * QUICK_MOVE_SECONDS and time_round(calls[0], 1) < QUICK_MOVE_SECONDS:
        calls += [lambda: source.detach()] if isinstance(source, torch.Tensor) else []
        repeats = repeats_for(calls[0]) // 4 + 1
        rounds = [[time_round(call, repeats) for call in calls] for _ in range(15)]
        seconds = [times[0] for times in rounds]
        if len(calls) > 1:
            found["detach_seconds"] = summarize([times[1] for times in rounds])
    if route.mode == "cow" and nbytes <= LARGEST_NEW_SOURCE:
        found |= _new_sources(route, nbytes)
    with_use = summarize([both for _, both in shots])
    times = {"seconds": summarize(seconds), "with_use_seconds": with_use}
    return found | times | {"fresh_with_read_seconds": fresh}


def route_names(unimem: bool, outward: bool) -> list[str]:
    """Return the paths that `measure_move` takes in this process."""
    return list(routes(unimem, outward))


def measure_move(unimem: bool, outward: bool, path: str, nbytes: int) -> dict[str, Any]:
    """Return the times and the memory of one path at one size, and whether it shares its bytes."""
    where = {"path": path, "direction": "to device" if outward else "to host", "bytes": nbytes}
    return where | _measure(routes(unimem, outward)[path], nbytes)


def measure_add(nbytes: int) -> dict[str, Any]:
    """Time `u + u`, which allocates its result, beside the CPU's add with and without `out=`."""
    x = torch.rand(nbytes // 4)
    u, out = x.to("unimem", copy=True), torch.empty_like(x)
    calls: dict[str, Any] = {
        "unimem": lambda: u + u,
        "cpu_out": functools.partial(torch.add, x, x, out=out),
        "cpu": lambda: x + x,
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    # The last one gives its pages back to the system each time, which slows whatever runs next.
    for turn in (("unimem", "cpu_out"), ("cpu",)):
        repeats = {name: repeats_for(calls[name]) for name in turn}
        for name in turn * 15:
            seconds[name].append(time_round(calls[name], repeats[name], "unimem"))
    if not torch.equal((u + u).to("cpu", copy=True), out):
        raise RuntimeError("u + u differs from the CPU's sum")
    return {"bytes": nbytes, "seconds": {name: summarize(s) for name, s in seconds.items()}}


def measure_matrix(unimem: bool, nbytes: int) -> list[dict[str, Any]]:
    """Time a real copy from every device to every device."""
    kinds = ["unimem"] if unimem else stock_gpus()
    devices = [f"{k}:{i}" for k in kinds for i in range(getattr(torch, k).device_count())]
    found = []
    for origin in ("cpu", *devices):
        source = torch.arange(nbytes // 4, dtype=torch.int32, device=origin)
        for device in devices if origin == "cpu" else ("cpu", *devices):
            target = torch.zeros_like(source, device=device)
            copy = functools.partial(target.copy_, source)
            repeats = repeats_for(copy)
            waits_on = origin if device == "cpu" else device
            seconds = [time_round(copy, repeats, waits_on) for _ in range(5)]
            if not torch.equal(target.cpu(), torch.arange(nbytes // 4, dtype=torch.int32)):
                raise RuntimeError(f"a copy from {origin} to {device} gave wrong values")
            found.append(
                {"from": origin, "to": device, "bytes": nbytes, "seconds": summarize(seconds)}
            )
    return found
