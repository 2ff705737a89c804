"""The memory suite: the page policies beside stock torch and tcmalloc."""

import argparse
from collections.abc import Iterator
from pathlib import Path as FilePath
from typing import Any

import psutil

from torch_unimem._base.units import format_bytes
from torch_unimem.cli.bench import contest
from torch_unimem.cli.bench.contest import Path, Workload
from torch_unimem.cli.info.host import pages
from torch_unimem.cli.tables import Block

HUGETLB_POLICIES = {"huge_only": 2**21, "huge1g_only": 2**30}


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    nbytes, live, rounds = (2**23, 100, 3) if options.quick else (2**29, 10_000, 9)
    while nbytes * 12 > psutil.virtual_memory().available:  # Every path holds its own at once.
        nbytes //= 2
    size = format_bytes(nbytes)
    workloads = {
        f"allocate {live:,} x 4 KiB": Workload("allocate", {"nbytes": 4096, "live": live}, rounds),
        f"allocate {10 * live:,} x 4 KiB": Workload(
            "allocate", {"nbytes": 4096, "live": 10 * live}, rounds
        ),
        f"allocate {size}": Workload("allocate", {"nbytes": nbytes, "live": 1}, rounds),
        f"first touch, {size}": Workload("touch", {"nbytes": nbytes, "fresh": True}, rounds),
        f"allocate again and fill, {size}": Workload(
            "touch", {"nbytes": nbytes, "fresh": False}, rounds
        ),
        f"streaming, {size}": Workload("stream", {"nbytes": nbytes}, rounds),
        f"random gather, {size}": Workload("gather", {"nbytes": nbytes}, rounds),
    }
    free = {pool["bytes"]: pool["free"] for pool in pages(FilePath("/"))["hugetlb"]}
    absent = [policy for policy, page in HUGETLB_POLICIES.items() if not free.get(page)]
    paths = contest.with_tcmalloc() | {
        f"unimem, {policy}": Path("unimem", True, {"TORCH_UNIMEM_PAGES": policy})
        for policy in ("huge_first", "normal_only", *HUGETLB_POLICIES)
        if policy not in absent
    }
    result = contest.run("memory", paths, workloads, gpus=False)
    result["notes"] += [
        f"Left out {policy}: the system has no such hugetlb page free." for policy in absent
    ]
    return result


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Memory", result)
