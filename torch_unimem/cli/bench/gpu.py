"""The gpu suite: steps of real models on a GPU engine, beside the same GPU's stock device."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch_unimem._base.units import format_bytes, format_seconds
from torch_unimem.cli.bench import no_copy
from torch_unimem.cli.bench.contest import UNIMEM, agrees
from torch_unimem.cli.bench.probes.steps import CUDA_STEPS, STEPS
from torch_unimem.cli.bench.probes.timing import summarize
from torch_unimem.cli.bench.processes import measuring_process, row
from torch_unimem.cli.bench.selection import check_names
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Block, Table
from torch_unimem.device import get_device_name
from torch_unimem.engines import choice
from torch_unimem.engines.native import why_not_native


def _compare(name: str, gpu: str, tiny: bool) -> dict[str, Any]:
    """Each step gets new processes, since a process has one peak of resident memory."""
    sides = {gpu: (False, {}), UNIMEM: (True, {"TORCH_UNIMEM_ENGINE": gpu})}
    if not tiny and not why_not_native(gpu):  # Tiny weights would all be copied.
        sides[gpu + no_copy.SUFFIX] = True, no_copy.ENVIRONMENT
    with contextlib.ExitStack() as running:
        processes = {p: running.enter_context(measuring_process(*how)) for p, how in sides.items()}
        stocks, *firsts = [
            process.ask("start_stepping", name, path.removesuffix(no_copy.SUFFIX), gpu, tiny)
            for path, process in processes.items()
        ]
        rounds = [
            [p.ask("time_step") for p in processes.values()] for _ in range(101 if tiny else 21)
        ]
        return {"same_values": all(agrees(first, stocks, 2e-2) for first in firsts)} | {
            path: process.ask("summarize_step")
            | {"host_seconds": summarize([times[side][0] for times in rounds])}
            | {"seconds": summarize([times[side][1] for times in rounds])}
            for side, (path, process) in enumerate(processes.items())
        }


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    if (gpu := choice.resolve()) == "cpu":
        raise CommandError(
            "the gpu suite needs a GPU engine. `torch-unimem info` says why none is used, and "
            "TORCH_UNIMEM_ENGINE names one."
        )
    known = [*STEPS, *(CUDA_STEPS if gpu == "cuda" else ())]
    check_names("step", options.steps, known)
    result: dict[str, Any] = {"gpu": gpu, "name": get_device_name(), "steps": {}, "notes": []}
    with progress_bar() as progress:
        for name in progress.track(options.steps or known, description="gpu"):
            with row(result, name, ours=True):
                result["steps"]["tiny " * options.quick + name] = _compare(name, gpu, options.quick)
    if not all(step["same_values"] for step in result["steps"].values()):
        result["ok"] = False
    result["seconds"] = {
        name: {path: step[path]["seconds"] for path in (gpu, UNIMEM)}
        for name, step in result["steps"].items()
    }
    return result


def _beside_stock(name: str, ours: dict[str, Any], stock: dict[str, Any]) -> list[str]:
    cells = [name.replace("_", " ")]
    for key in ("host_seconds", "seconds"):
        median = ours[key]["median"]
        cells += [format_seconds(median), f"{median / stock[key]['median']:.2f}"]
    peak, stocks = (side["peak_host_bytes"] + side["peak_device_bytes"] for side in (ours, stock))
    return [*cells, format_bytes(peak), f"{peak / stocks:.2f}"]


def _row(name: str, ours: dict[str, Any], stock: dict[str, Any]) -> Sequence[str]:
    counts = str(ours["waits"]), format_bytes(ours["copied_bytes"]), str(ours["ops_on_the_cpu"])
    return [*_beside_stock(name, ours, stock), *counts]


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    ratio, steps = "x stock", result["steps"]
    yield Table(
        f"One warm step on unimem, beside stock {result['gpu']}: {result['name']}",
        ("work", "host", ratio, "step", ratio, "peak", ratio, "waits", "copied", "on the CPU"),
        [_row(name, step[UNIMEM], step[result["gpu"]]) for name, step in steps.items()],
    )
    gpu, native = result["gpu"], result["gpu"] + no_copy.SUFFIX
    if rows := [_beside_stock(n, s[native], s[gpu]) for n, s in steps.items() if native in s]:
        columns = ("work", "host", ratio, "step", ratio, "peak", ratio)
        yield Table(f"One warm step on {gpu} with native moves", columns, rows)
    if differing := [name for name, step in steps.items() if not step["same_values"]]:
        yield f"These gave other values than the stock device: {', '.join(differing)}."
