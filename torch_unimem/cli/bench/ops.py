"""The ops suite: the cost of a call, large kernels, and ways to arrange a product."""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

from torch_unimem._base.units import format_bytes, format_seconds
from torch_unimem.cli.bench import contest
from torch_unimem.cli.bench.contest import UNIMEM, Path, Workload
from torch_unimem.cli.bench.probes.small_ops import SAMPLE
from torch_unimem.cli.tables import Block, Table

SMALL_OPS = {f"{op}, 16 elements": op for op in SAMPLE}
# These have a row in the table, and are all that --quick takes.
SHOWN = ("add", "relu", "sum", "mm", "softmax", "cat", "flip", "batch_norm")
IMPORTED = "cpu, after the import"


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    nbytes, size, few, many = (2**22, 256, 3, 21) if options.quick else (2**28, 5000, 5, 41)
    taken = {name: op for name, op in SMALL_OPS.items() if op in SHOWN or not options.quick}
    workloads = {name: Workload("small_op", {"op": op}, many) for name, op in taken.items()}
    workloads |= {
        f"add, {format_bytes(nbytes)}": Workload("elementwise", {"nbytes": nbytes}, 2 * few + 1),
        f"matmul, {size}x{size}": Workload("matmul", {"size": size, "chunks": 1}, few),
        "the same in 10 chunks": Workload("matmul", {"size": size, "chunks": 10}, few),
        "1,000 16x16 matmuls": Workload("small_matmuls", {"count": 1000, "batched": False}, many),
        "the same as one bmm": Workload("small_matmuls", {"count": 1000, "batched": True}, many),
    }
    paths = {IMPORTED: Path("cpu", backend=True), UNIMEM: Path("unimem", backend=True)}
    return contest.run("ops", paths, workloads, gpus=True)


def _overall(title: str, result: dict[str, Any], path: str, names: list[str]) -> list[str]:
    times = result["seconds"]
    found = [(contest.over_stock(times[n], path), n) for n in names if path in times.get(n, {})]
    if not found:
        return []
    median, (worst, name) = statistics.median(ratio for ratio, _ in found), max(found)
    return [title, str(len(found)), f"{median:.2f}", f"{worst:.2f}", SMALL_OPS[name]]


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    rows = [
        _overall(UNIMEM, result, UNIMEM, list(SMALL_OPS)),
        _overall(IMPORTED, result, IMPORTED, list(SMALL_OPS)),
    ]
    title = "Ops on 16 elements, x the stock CPU's time"
    yield Table(title, ("path", "ops", "median", "worst", "worst op"), [*filter(None, rows)])
    times = result["seconds"].items()
    shown = {name: t for name, t in times if name not in SMALL_OPS or SMALL_OPS[name] in SHOWN}
    yield contest.table("Ops", {"seconds": shown})
    if seconds := result.get("import_seconds"):
        yield f"The import took {format_seconds(seconds['median'])} beyond torch's."
