"""The transfer suite, which answers: is the move a copy?"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from torch_unimem.bench import probe
from torch_unimem.errors import CommandError
from torch_unimem.reports import progress_bar
from torch_unimem.units import format_bytes, format_seconds

SIZES = [2**power for power in (12, 16, 20, 24, 28, 30, 32)]
QUICK_SIZES = SIZES[:4]
ADD_BYTES = 2**28
# A source and its copy are alive at once; the third share is left to the rest of the machine.
SHARES_OF_MEMORY = 3


def _probe(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    command = [sys.executable, probe.__file__, json.dumps(job)]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as child,
    ):
        yield from (json.loads(line) for line in child.stdout or () if line.startswith("{"))
        if status := child.wait():
            errors.seek(0)
            cause = errors.read().strip().rpartition("\n")[2] or "it may have run out of memory"
            raise CommandError(f"a measuring process ended with status {status}: {cause}")


def sizes_that_fit(wanted: list[int], available: int) -> tuple[list[int], list[str]]:
    """Return the sizes that `available` bytes have room for, and a note on any others."""
    sizes = [size for size in wanted if size * SHARES_OF_MEMORY <= available]
    if not sizes:
        raise CommandError(f"only {format_bytes(available)} of RAM is available. Free some.")
    if sizes == wanted:
        return sizes, []
    left_out = ", ".join(map(format_bytes, wanted[len(sizes) :]))
    return sizes, [f"Left out {left_out}: only {format_bytes(available)} of RAM is available."]


def run(quick: bool) -> dict[str, Any]:
    """Measure unimem in one process and the stock paths in another."""
    available = psutil.virtual_memory().available
    sizes, notes = sizes_that_fit(QUICK_SIZES if quick else SIZES, available)
    add_bytes = min(ADD_BYTES, sizes[-1], available // 32 * 4)
    result: dict[str, Any] = {"moves": [], "notes": notes}
    with progress_bar() as progress:
        paths = 2 + len(probe.stock_devices())
        task = progress.add_task("transfer", total=paths * len(sizes) + 1)
        for unimem in (True, False):
            for line in _probe({"unimem": unimem, "sizes": sizes, "add_bytes": add_bytes}):
                if "move" in line:
                    result["moves"].append(line["move"])
                elif "add" in line:
                    result["add"] = line["add"]
                else:
                    path, size = line["out_of_memory"]["path"], line["out_of_memory"]["bytes"]
                    notes.append(f"Left out {format_bytes(size)} on {path}: out of memory.")
                progress.advance(task)
    return result


def _added_memory(move: dict[str, Any]) -> str:
    text = format_bytes(move["added_resident_bytes"])
    on_device = move["added_device_bytes"]
    return f"{text} + {format_bytes(on_device)} on the GPU" if on_device else text


def show(result: dict[str, Any], console: Console) -> None:
    """Print the table, the large add and a verdict for each path."""
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("size", "path", "time", "x detach()", "added resident memory", "bytes shared"):
        table.add_column(title, justify="left" if title == "path" else "right")
    for move in sorted(result["moves"], key=lambda move: move["bytes"]):
        seconds = move["seconds"]["median"]
        table.add_row(
            format_bytes(move["bytes"]),
            move["path"],
            format_seconds(seconds),
            f"{seconds / move['detach_seconds']['median']:,.2f}",
            _added_memory(move),
            ("yes, same pointer" if move["same_pointer"] else "yes") if move["shared"] else "no",
        )
    console.print(table)

    add = {name: seconds["median"] for name, seconds in result["add"]["seconds"].items()}
    console.print(
        f"u + u on {format_bytes(result['add']['bytes'])}: {format_seconds(add['unimem'])}, which "
        f"is {add['unimem'] / add['cpu_out']:.2f}x the CPU's torch.add(x, x, out=o) and "
        f"{add['unimem'] / add['cpu']:.2f}x the CPU's x + x.\n"
    )
    for note in result["notes"]:
        console.print(note)
    console.print("Is the move a copy?")
    for path in dict.fromkeys(move["path"] for move in result["moves"]):
        shared = all(move["shared"] for move in result["moves"] if move["path"] == path)
        console.print(f"  {path}: {'no, it shares the bytes' if shared else 'yes, it copies'}")
