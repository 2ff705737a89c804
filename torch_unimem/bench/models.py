"""The models suite: inference, generation and a training step."""

import argparse
from collections.abc import Iterator
from typing import Any

from torch_unimem.bench import contest
from torch_unimem.bench.contest import TCMALLOC, UNIMEM, Path, Workload
from torch_unimem.tables import Block

WORK = {
    "ResNet-50 inference": ("image_model", False),
    "ResNet-50 training": ("image_model", True),
    "distilgpt2 generation": ("language_model", False),
    "distilgpt2 training": ("language_model", True),
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    prefix, rounds = ("tiny ", 3) if options.quick else ("", 7)
    workloads = {
        prefix + name: Workload(builder, {"training": training, "tiny": options.quick}, rounds)
        for name, (builder, training) in WORK.items()
    }
    paths = contest.with_tcmalloc() | {UNIMEM: Path("unimem", backend=True)}
    result = contest.run("models", paths, workloads, gpus=True)
    if TCMALLOC not in paths:
        result["notes"].append("Left out the CPU under tcmalloc, which is not installed.")
    return result


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Models", result)
    names = list(result["seconds"])
    for path in contest.paths_in(result):
        if path != UNIMEM and (speeds := list(contest.ratios(result, path, UNIMEM, names))):
            mean = contest.mean_ratio(result, path, UNIMEM, names)
            yield f"Speed over {path}: {mean:.2f}x (geometric mean), {min(speeds):.2f}x at worst."
