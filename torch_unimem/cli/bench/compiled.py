"""The compile suite: models under torch.compile, on unimem and on the stock CPU."""

import argparse
from collections.abc import Iterator
from typing import Any

from torch_unimem.cli.bench import contest
from torch_unimem.cli.bench.contest import UNIMEM, Path, Workload
from torch_unimem.cli.tables import Block

WORK = {
    "ResNet-50 inference": {"language": False, "training": False},
    "distilgpt2 inference": {"language": True, "training": False},
    "distilgpt2 training": {"language": True, "training": True},
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite. Compiling takes minutes the first time."""
    prefix, rounds = ("tiny ", 3) if options.quick else ("", 7)
    workloads = {
        prefix + name: Workload("compiled_model", work | {"tiny": options.quick}, rounds)
        for name, work in WORK.items()
    }
    return contest.run("compile", {UNIMEM: Path("unimem", backend=True)}, workloads, gpus=False)


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Compiled models", result)
