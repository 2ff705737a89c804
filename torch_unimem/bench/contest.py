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

from torch_unimem.bench.probes.timing import summarize
from torch_unimem.bench.processes import OutOfMemory, Process, measuring_process
from torch_unimem.errors import CommandError
from torch_unimem.reports import progress_bar
from torch_unimem.tables import Table
from torch_unimem.units import format_seconds, format_spread

STOCK, TCMALLOC, UNIMEM = "cpu", "cpu, tcmalloc", "unimem"
SETTLE_SECONDS = 0.015  # OpenMP's threads spin for a while after their work.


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


def _check(name: str, path: str, device: str, digest: list[float], reference: list[float]) -> None:
    # A GPU, also under unimem, may use TF32.
    if not agrees(digest, reference, 1e-4 if device == "cpu" else 2e-2):
        raise CommandError(f"{name} on {path} gave other values than on the stock CPU")


def _race(
    name: str, work: Workload, runners: dict[str, tuple[Path, Process]], notes: list[str]
) -> dict[str, Any]:
    digests = {}
    for path, (where, process) in runners.items():
        try:
            digests[path] = process.ask("prepare", work.builder, where.device, work.arguments)
        except OutOfMemory as error:
            if path == STOCK:
                raise CommandError(f"there is too little memory for {name}. Try --quick.") from None
            notes.append(f"Left out {path} for {name}. {error}")
            continue
        _check(name, path, where.device, digests[path], digests[STOCK])
    seconds: dict[str, list[float]] = {path: [] for path in digests}
    for _ in range(work.rounds):
        for path, times in seconds.items():
            time.sleep(SETTLE_SECONDS)
            times.append(runners[path][1].ask("round"))
    for _, process in runners.values():
        process.ask("drop")
    return {path: summarize(times) for path, times in seconds.items()}


def run(
    title: str, paths: dict[str, Path], workloads: dict[str, Workload], gpus: bool
) -> dict[str, Any]:
    """Return each workload's times by path. The stock CPU comes first, and is the reference."""
    result: dict[str, Any] = {"seconds": {}, "notes": []}
    with contextlib.ExitStack() as stack, progress_bar() as progress:
        task = progress.add_task(title, total=len(workloads))

        def start(path: Path) -> tuple[Path, Process]:
            return path, stack.enter_context(measuring_process(path.backend, path.environment))

        runners = {name: start(path) for name, path in ({STOCK: Path("cpu")} | paths).items()}
        runners |= {gpu: start(Path(gpu)) for gpu in runners[STOCK][1].ask("stock_gpus") if gpus}
        if imports := [p.import_seconds for _, p in runners.values() if p.import_seconds]:
            result["import_seconds"] = summarize(imports)
        for name, work in workloads.items():
            progress.update(task, description=f"{title}: {name}")
            result["seconds"][name] = _race(name, work, runners, result["notes"])
            progress.advance(task)
    return result


def paths_in(result: dict[str, Any]) -> list[str]:
    """Return every path that has a time."""
    return list(dict.fromkeys(path for times in result["seconds"].values() for path in times))


def ratios(result: dict[str, Any], path: str, other: str, names: Sequence[str]) -> Iterator[float]:
    """Yield the time of `path` over that of `other`, for each workload that both ran."""
    for times in (result["seconds"][name] for name in names):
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
            f"{seconds['median'] / times[STOCK]['median']:.2f}",
        )
        for name, times in result["seconds"].items()
        for path, seconds in times.items()
    ]
    return Table(title, columns, rows, labels=2)
