"""Measure unimem beside the stock paths, or show or compare saved reports."""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_unimem._base.units import parse_bytes
from torch_unimem.cli.bench import (
    collectives,
    compare,
    compiled,
    gpu,
    load,
    memory,
    models,
    offload,
    ops,
    plot,
    processes,
    saved,
    transfer,
)
from torch_unimem.cli.errors import CommandError, check_writable
from torch_unimem.cli.reports import describe_machine, new_report
from torch_unimem.cli.tables import Block, as_markdown

SUITES: dict[str, Any] = {
    "transfer": transfer,
    "ops": ops,
    "memory": memory,
    "models": models,
    "load": load,
    "gpu": gpu,
    "offload": offload,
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


def _size(text: str) -> int:
    size, *others = _sizes(text)
    if others:
        raise argparse.ArgumentTypeError(f"{text!r} is more than one size")
    return size


def _trials(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)} (default: transfer); or: load MODEL, offload MODEL, "
        "show A.json, compare A.json B.json",
    )
    add("--detail", action="store_true", help="show every row of the transfer suite")
    add("--quick", action="store_true", help="use small sizes and few rounds")
    add("--sizes", "--size", type=_sizes, help='for transfer, such as "64k,512mb,4 GiB"')
    add("--paths", type=_names, help='for transfer: only these moves, such as "unimem,cuda"')
    add("--steps", type=_names, help='for gpu: only these, such as "decode,resnet_training"')
    add("--trials", type=_trials, metavar="N", help="for models: repeat in new processes")
    add("--gpu-memory", type=_size, metavar="SIZE", help="for offload: the cap on GPU memory")
    add("--plot", type=Path, metavar="FILE", help="draw the results; needs matplotlib")


def _reopen(options: argparse.Namespace) -> dict[str, Any]:
    if len(options.suites) != 2 or options.sizes or options.quick:
        raise CommandError("show takes one file, and no --sizes or --quick: bench show A.json")
    report = saved.load(path := options.suites[1])
    with saved.reading(path):
        as_markdown(blocks(report, options.detail))  # Nothing is printed of a damaged one.
    if options.plot:
        plot.check_possible(options.plot)
        check_writable(options.plot)
        plot.draw(report, options.plot)
    return report


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Run the suites and return the report."""
    names = list(dict.fromkeys(options.suites)) or ["transfer"]
    for option, suite in {"trials": "models", "paths": "transfer", "steps": "gpu"}.items():
        if getattr(options, option) and suite not in names:
            raise CommandError(f"--{option} is for the {suite} suite")
    if names[0] == "compare":
        if options.plot or options.sizes or options.quick:
            raise CommandError("compare takes no --plot, --sizes or --quick")
        return compare.run(options.suites[1:])
    if names[0] == "show":
        return _reopen(options)
    if options.gpu_memory and "offload" not in names:
        raise CommandError("--gpu-memory is for the offload suite")
    takes_a_model = names[-2:-1] in (["load"], ["offload"])
    options.model = names.pop() if takes_a_model and names[-1] not in SUITES else None
    for name in names:
        if name not in SUITES:
            raise CommandError(f"there is no suite {name!r}. The suites are: {', '.join(SUITES)}.")
    if options.sizes and "transfer" not in names:
        raise CommandError("--sizes is for the transfer suite")
    if options.plot:
        plot.check_possible(options.plot)
        check_writable(options.plot)
    report = new_report("bench")
    with processes.ending_at_ctrl_c():
        stopped = processes.interrupted.is_set
        report["suites"] = {name: SUITES[name].run(options) for name in names if not stopped()}
    report["interrupted"] = stopped()
    report["ok"] = all(result.get("ok", True) for result in report["suites"].values())
    if options.plot and not stopped():
        plot.draw(report, options.plot)
    return report


def blocks(report: dict[str, Any], detail: bool = False) -> Iterator[Block]:
    """Yield what to show of a report, with the verdict first."""
    if report["kind"] == "comparison":
        yield from compare.blocks(report)
        return
    for name, result in report["suites"].items():
        yield from transfer.summary(result) if name == "transfer" else SUITES[name].blocks(result)
        if name == "transfer":
            yield from transfer.blocks(result) if detail else ["--detail shows every row."]
        yield from result["notes"]
    if report.get("interrupted"):
        yield "Interrupted: these are the rows that had finished."
    yield textwrap.fill(describe_machine(report), 80)
