"""Describe and measure this machine, and print one Markdown report to post."""

import argparse
from collections.abc import Iterator
from typing import Any

from torch_unimem.cli.bench import command as bench
from torch_unimem.cli.info import command as info
from torch_unimem.cli.tables import Block
from torch_unimem.engines import choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--quick", action="store_true", help="use small sizes and few rounds")


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return a benchmark report, with that of `info` in it."""
    options.markdown = True
    machine = info.run(options)
    suites = ["transfer", "load", *["gpu"] * (choice.resolve() != "cpu")]
    bench.add_arguments(parser := argparse.ArgumentParser())
    return bench.run(parser.parse_args(suites + ["--quick"] * options.quick)) | {"info": machine}


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield from info.blocks(report["info"])
    yield from bench.blocks(report)
