"""Measure a move to unimem beside the stock paths."""

import argparse
from typing import Any

from rich.console import Console

from torch_unimem.bench import transfer
from torch_unimem.reports import describe_machine, new_report

SUITES: dict[str, Any] = {"transfer": transfer}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("suite", nargs="?", default="transfer", choices=SUITES)
    parser.add_argument("--quick", action="store_true", help="measure small sizes only")


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Run the suite and return its report."""
    suites = {options.suite: SUITES[options.suite].run(options.quick)}
    return new_report("bench") | {"ok": True, "suites": suites}


def show(report: dict[str, Any], console: Console) -> None:
    """Print a report."""
    console.print(describe_machine(report))
    for name, result in report["suites"].items():
        SUITES[name].show(result, console)
