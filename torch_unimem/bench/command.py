"""Measure unimem beside the stock paths, or compare two saved reports."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_unimem.bench import (
    collectives,
    compare,
    compiled,
    gpu,
    memory,
    models,
    ops,
    plot,
    transfer,
)
from torch_unimem.errors import CommandError
from torch_unimem.reports import check_writable, describe_machine, new_report
from torch_unimem.tables import Block
from torch_unimem.units import parse_bytes

SUITES: dict[str, Any] = {
    "transfer": transfer,
    "ops": ops,
    "memory": memory,
    "models": models,
    "gpu": gpu,
    "compile": compiled,
    "collectives": collectives,
}


def _sizes(text: str) -> list[int]:
    try:
        sizes = sorted({parse_bytes(part) // 4 * 4 for part in text.split(",")})
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    if sizes[0] == 0:
        raise argparse.ArgumentTypeError("a size must be at least 4 bytes")
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)} (default: transfer); or: compare A.json B.json",
    )
    add("--quick", action="store_true", help="use small sizes and few rounds")
    add("--sizes", "--size", type=_sizes, help='for transfer, such as "64k,512mb,4 GiB"')
    add("--plot", type=Path, metavar="FILE", help="draw the results; needs matplotlib")


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Run the suites and return the report."""
    names = list(dict.fromkeys(options.suites)) or ["transfer"]
    if names[0] == "compare":
        if options.plot or options.sizes or options.quick:
            raise CommandError("compare takes no --plot, --sizes or --quick")
        return compare.run(options.suites[1:])
    for name in names:
        if name not in SUITES:
            raise CommandError(f"there is no suite {name!r}. The suites are: {', '.join(SUITES)}.")
    if options.sizes and "transfer" not in names:
        raise CommandError("--sizes is for the transfer suite")
    if options.plot:
        plot.check_possible(options.plot)
        check_writable(options.plot)
    report = new_report("bench")
    report["suites"] = {name: SUITES[name].run(options) for name in names}
    report["ok"] = all(result.get("ok", True) for result in report["suites"].values())
    if options.plot:
        plot.draw(report, options.plot)
    return report


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show of a report."""
    if report["kind"] == "comparison":
        yield from compare.blocks(report)
        return
    yield describe_machine(report)
    for name, result in report["suites"].items():
        yield from result["notes"]
        yield from SUITES[name].blocks(result)
