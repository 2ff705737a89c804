"""Describe and measure this machine, and print one Markdown report to post."""

import argparse
from collections.abc import Iterator
from typing import Any

from torch_unimem._base.units import format_bytes, format_seconds, format_spread
from torch_unimem.cli.bench import command as bench
from torch_unimem.cli.bench import load, no_copy, transfer
from torch_unimem.cli.info import command as info
from torch_unimem.cli.tables import Block
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--quick", action="store_true", help="use small sizes and few rounds")


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return a benchmark report, with that of `info` in it."""
    options.markdown = True
    machine = info.run(options)
    suites = ["transfer", "load", *["gpu"] * (choice.resolve() != "cpu")]
    bench.add_arguments(parser := argparse.ArgumentParser())
    quick = ["--quick"] * options.quick
    engine = ["--engine", options.engine] if options.engine else []
    made = {"info": machine, "command": " ".join(["torch-unimem report", *quick, *engine])}
    return bench.run(parser.parse_args(suites + quick)) | made | {"quick": options.quick}


def _ours(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Native moves where the machine has them, and otherwise the unimem device."""
    native = [row for row in rows if row["path"].endswith(no_copy.SUFFIX)]
    return native or [row for row in rows if row["path"] == "unimem"]


def _time(seconds: dict[str, float]) -> str:
    spread = f"spread {format_spread(seconds)} in {seconds['rounds']} rounds"
    return f"{format_seconds(seconds['median'])} ({spread})"


def _result_of_moves(moves: list[dict[str, Any]]) -> Iterator[str]:
    outward = [m for m in _ours(moves) if m["direction"] == "to device"]
    ours = max(outward, key=lambda move: move["bytes"], default=None)
    if not ours or not (stock := transfer.stock_beside(ours, moves)):
        return
    times = [move["fresh_with_read_seconds"] for move in (ours, stock)]
    yield (
        f"Moving {format_bytes(ours['bytes'])} and reading it once takes "
        f'{times[0]["median"] / times[1]["median"]:.2f}x as long on "{ours["path"]}" as '
        f'on "{stock["path"]}": {_time(times[0])} against {_time(times[1])}.'
    )
    if any(map(transfer.is_noisy, times)):
        yield "The machine was too noisy for that ratio. Run again when it is idle."


def _result_of_loads(loads: list[dict[str, Any]]) -> Iterator[str]:
    def peak(row: dict[str, Any]) -> float:
        return float((row["peak_host_bytes"] + row["peak_device_bytes"]) / row["checkpoint_bytes"])

    rows = [row for row in loads if row["work"] == loads[0]["work"]]
    stocks = [row for row in rows if row["path"].removesuffix(load.DIRECT) in GPUS]
    stocks = stocks or [row for row in rows if row["path"] == "unimem copy"]
    if not stocks or not (ours := _ours(rows)):
        return
    size = format_bytes(rows[0]["checkpoint_bytes"])
    if rows[0]["checkpoint_bytes"] < load.SMALLEST_TELLING:
        yield f"The checkpoint of {size} is too small to show anything about memory."
        return
    peaks = ", ".join(f'{peak(row):.2f}x on "{row["path"]}"' for row in (ours[0], *stocks))
    yield f"Up to its first token, a checkpoint of {size} peaks at {peaks}."


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show, the result first."""
    suites = report["suites"]
    yield from _result_of_moves(suites.get("transfer", {}).get("moves", []))
    yield from _result_of_loads(suites.get("load", {}).get("loads", []))
    if not report["ok"]:
        yield "A row failed or gave wrong values. The notes below say which."
    made = f'From "{report["command"]}", with torch_unimem {report["machine"]["torch_unimem"]}.'
    yield made + " --quick uses small sizes and few rounds." * report["quick"]
    yield from bench.blocks(report)
    yield from list(info.blocks(report["info"]))[1:]  # Its first line has just been shown.
