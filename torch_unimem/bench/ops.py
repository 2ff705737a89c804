"""The ops suite: the cost of a call, large kernels, and ways to arrange a product."""

import argparse
from collections.abc import Iterator
from typing import Any

from torch_unimem.bench import contest
from torch_unimem.bench.contest import STOCK, UNIMEM, Path, Workload
from torch_unimem.tables import Block
from torch_unimem.units import format_bytes, format_seconds

SMALL_OPS = {f"{op}, 16 elements": op for op in ("add", "relu", "sum", "mm", "softmax", "cat")}
IMPORTED = "cpu, after the import"


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    nbytes, size, few, many = (2**22, 256, 3, 21) if options.quick else (2**28, 5000, 5, 41)
    workloads = {name: Workload("small_op", {"op": op}, many) for name, op in SMALL_OPS.items()}
    workloads |= {
        f"add, {format_bytes(nbytes)}": Workload("elementwise", {"nbytes": nbytes}, 2 * few + 1),
        f"matmul, {size}x{size}": Workload("matmul", {"size": size, "chunks": 1}, few),
        "the same in 10 chunks": Workload("matmul", {"size": size, "chunks": 10}, few),
        "1,000 16x16 matmuls": Workload("small_matmuls", {"count": 1000, "batched": False}, many),
        "the same as one bmm": Workload("small_matmuls", {"count": 1000, "batched": True}, many),
    }
    paths = {IMPORTED: Path("cpu", backend=True), UNIMEM: Path("unimem", backend=True)}
    return contest.run("ops", paths, workloads, gpus=True)


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Ops", result)
    for path in (UNIMEM, IMPORTED):
        ratio = contest.mean_ratio(result, path, STOCK, list(SMALL_OPS))
        yield f"Ops on 16 elements, {path}: {ratio:.2f}x the stock CPU's time (geometric mean)."
    if seconds := result.get("import_seconds"):
        yield f"The import took {format_seconds(seconds['median'])} beyond torch's."
