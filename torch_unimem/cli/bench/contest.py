"""Times the same workloads along several paths, which take turns, each in its own process."""

import contextlib
import ctypes.util
import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_unimem._base.units import format_seconds, format_spread
from torch_unimem.cli.bench.probes.timing import summarize
from torch_unimem.cli.bench.processes import Process, RowFailed, interrupted, measuring_process, row
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Table

STOCK, TCMALLOC, UNIMEM = "cpu", "cpu, tcmalloc", "unimem"
SETTLE_SECONDS = 0.015  # OpenMP's threads spin for a while after their work.

Rounds = dict[str, dict[str, list[float]]]  # The seconds of each round, by workload and by path.


@dataclass(frozen=True)
class Path:
    """A device, in a process with or without the backend."""

    device: str
    backend: bool = False
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    """A builder in probes/workloads.py, with its arguments."""

    builder: str
    arguments: dict[str, Any]
    rounds: int


def with_tcmalloc() -> dict[str, Path]:
    """Return the CPU under tcmalloc, if that is installed."""
    found = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    variable = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
    return {TCMALLOC: Path("cpu", environment={variable: found})} if found else {}


def agrees(digest: list[float], reference: list[float], tolerance: float) -> bool:
    """Return whether two results are alike, by a tolerance relative to the largest value."""
    scale = tolerance * max(map(abs, reference))
    return all(abs(a - b) <= scale for a, b in zip(digest, reference, strict=True))


def _check(device: str, digest: list[float], reference: list[float]) -> None:
    # A GPU, also under unimem, may use TF32.
    if not agrees(digest, reference, 1e-4 if device == "cpu" else 2e-2):
        raise RowFailed("it gave other values than the stock CPU")


def _race(
    name: str, work: Workload, runners: dict[str, tuple[Path, Process]], result: dict[str, Any]
) -> dict[str, list[float]]:
    digests: dict[str, list[float]] = {}
    seconds: dict[str, list[float]] = {}
    for path, (where, process) in runners.items():
        with row(result, f"{name} on {path}", where.backend):
            digests[path] = process.ask("prepare", work.builder, where.device, work.arguments)
            _check(where.device, digests[path], digests[STOCK])
            seconds[path] = []
        if STOCK not in seconds:
            return {}
    for _ in range(work.rounds):
        for path in list(seconds):
            times = seconds.pop(path)
            time.sleep(SETTLE_SECONDS)
            with row(result, f"{name} on {path}", runners[path][0].backend):
                seconds[path] = [*times, runners[path][1].ask("round")]
    for path, (where, process) in runners.items():
        with row(result, f"the end of {name} on {path}", where.backend):
            process.ask("drop")
    return seconds if STOCK in seconds else {}


def _trial(
    title: str,
    paths: dict[str, Path],
    workloads: dict[str, Workload],
    gpus: bool,
    result: dict[str, Any],
) -> Rounds:
    rounds: Rounds = {}
    with contextlib.ExitStack() as stack, progress_bar() as progress:
        task = progress.add_task(title, total=len(workloads))

        def start(path: Path) -> tuple[Path, Process]:
            return path, stack.enter_context(measuring_process(path.backend, path.environment))

        runners = {name: start(path) for name, path in ({STOCK: Path("cpu")} | paths).items()}
        with row(result, "the stock GPUs", ours=False):
            runners |= {
                gpu: start(Path(gpu)) for gpu in runners[STOCK][1].ask("stock_gpus") if gpus
            }
        for name, work in workloads.items():
            progress.update(task, description=f"{title}: {name}")
            if times := _race(name, work, runners, result):
                rounds[name] = times
            progress.advance(task)
        if imports := [p.import_seconds for _, p in runners.values() if p.import_seconds]:
            result["import_seconds"] = summarize(imports)
    return rounds


def _pooled(trials: list[Rounds]) -> dict[str, Any]:
    pooled: Rounds = {}
    paired: dict[tuple[str, str], list[float]] = {}
    for trial in trials:
        for name, by_path in trial.items():
            for path, times in by_path.items():
                pooled.setdefault(name, {}).setdefault(path, []).extend(times)
                pairs = zip(times, by_path[STOCK], strict=True)
                paired.setdefault((name, path), []).extend(ours / stock for ours, stock in pairs)
    return {
        name: {
            path: summarize(times) | {"over_stock": statistics.median(paired[name, path])}
            for path, times in by_path.items()
        }
        for name, by_path in pooled.items()
    }


def run(
    title: str, paths: dict[str, Path], workloads: dict[str, Workload], gpus: bool, trials: int = 1
) -> dict[str, Any]:
    """Return each workload's times by path. The stock CPU comes first, and is the reference.

    Where a process's pages happen to lie changes its speed by more than further rounds average
    out. So each trial has new processes, and another of `paths` leads.
    """
    result: dict[str, Any] = {"notes": []}
    finished: list[Rounds] = []
    order = list(paths.items())
    while len(finished) < trials and not interrupted.is_set():
        label = f"{title} {len(finished) + 1}/{trials}" if trials > 1 else title
        finished.append(_trial(label, dict(order), workloads, gpus, result))
        order = order[1:] + order[:1]
    result["notes"] = list(dict.fromkeys(result["notes"]))
    if trials > 1:
        result["trials"] = [{"seconds": _pooled([trial])} for trial in finished if trial]
    return {"seconds": _pooled(finished)} | result


def paths_in(result: dict[str, Any]) -> list[str]:
    """Return every path that has a time."""
    return list(dict.fromkeys(path for times in result["seconds"].values() for path in times))


def over_stock(times: dict[str, Any], path: str) -> float:
    """Return a path's time over the stock CPU's, paired by round if the report has that.

    A machine that changes between two speeds can put each path's median at another of them.
    """
    return float(times[path].get("over_stock", times[path]["median"] / times[STOCK]["median"]))


def ratios(result: dict[str, Any], path: str, other: str, names: Sequence[str]) -> Iterator[float]:
    """Yield the time of `path` over that of `other`, for each workload that both ran."""
    for times in (result["seconds"].get(name, {}) for name in names):
        if path in times and other in times:
            yield times[path]["median"] / times[other]["median"]


def mean_ratio(result: dict[str, Any], path: str, other: str, names: Sequence[str]) -> float:
    """Return the geometric mean of `ratios`."""
    return statistics.geometric_mean(list(ratios(result, path, other, names)) or [math.nan])


def table(title: str, result: dict[str, Any]) -> Table:
    """Return a row for each workload and path."""
    columns = ("work", "path", "median", "spread", "x stock CPU's time")
    rows: list[Sequence[str]] = [
        (
            name if path == STOCK else "",
            path,
            format_seconds(seconds["median"]),
            format_spread(seconds),
            f"{over_stock(times, path):.2f}",
        )
        for name, times in result["seconds"].items()
        for path, seconds in times.items()
    ]
    return Table(title, columns, rows, labels=2)
