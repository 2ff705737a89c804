"""The collectives suite: gloo's all_reduce between two processes on this machine."""

import argparse
import tempfile
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from torch_unimem._base.units import format_bytes
from torch_unimem.cli.bench import contest
from torch_unimem.cli.bench.processes import measuring_process, row
from torch_unimem.cli.tables import Block


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite. Both devices use one group, so both run with the backend imported."""
    nbytes, rounds = (2**22, 3) if options.quick else (2**28, 21)
    result: dict[str, Any] = {"seconds": {}, "notes": []}
    with (
        row(result, "all_reduce", ours=True),
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor() as threads,
        measuring_process(backend=True) as first,
        measuring_process(backend=True) as second,
    ):
        ranks = [
            threads.submit(process.ask, "all_reduce", f"{folder}/store", rank, nbytes, rounds)
            for rank, process in enumerate((first, second))
        ]
        for rank in wait(ranks, return_when=FIRST_EXCEPTION).done:
            rank.result()
        found = ranks[0].result()
        result["seconds"][f"all_reduce, {format_bytes(nbytes)}"] = found["seconds"]
        result["copies"] = found["copies"]
    return result


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    yield contest.table("Collectives, two ranks on loopback", result)
    if "copies" in result:
        yield f"The audit counted {result['copies']} copies."
