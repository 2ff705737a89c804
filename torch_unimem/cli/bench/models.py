"""The models suite: inference, generation and a training step."""

import argparse
import math
import statistics
from collections.abc import Iterator
from typing import Any

from torch_unimem.cli.bench import contest
from torch_unimem.cli.bench.contest import TCMALLOC, UNIMEM, Path, Workload
from torch_unimem.cli.tables import Block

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
    result = contest.run("models", paths, workloads, gpus=True, trials=options.trials or 1)
    if TCMALLOC not in paths:
        result["notes"].append("Left out the CPU under tcmalloc, which is not installed.")
    return result


def _speed_over(path: str, result: dict[str, Any]) -> Iterator[str]:
    """Times are compared only within a trial, since a machine's speed drifts."""
    names, trials = list(result["seconds"]), result.get("trials", [result])
    by_work = {
        name: statistics.geometric_mean(speeds)
        for name in names
        if (speeds := [r for trial in trials for r in contest.ratios(trial, path, UNIMEM, [name])])
    }
    if not by_work:
        return
    mean, worst = statistics.geometric_mean(by_work.values()), min(by_work.values())
    yield f"Speed over {path}: {mean:.2f}x (geometric mean), {worst:.2f}x at worst."
    means = [
        contest.mean_ratio(trial, path, UNIMEM, names)
        for trial in trials
        if len(list(contest.ratios(trial, path, UNIMEM, names))) == len(by_work)
    ]
    if len(means) > 1:
        error = statistics.stdev(means) / math.sqrt(len(means))
        yield f"Its standard error is {error:.3f}, from {len(means)} trials."


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Models", result)
    for path in contest.paths_in(result):
        if path != UNIMEM:
            yield from _speed_over(path, result)
