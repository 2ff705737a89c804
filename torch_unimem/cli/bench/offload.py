"""The offload suite: a language model that does not fit in the GPU's memory."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from torch_unimem._base.units import format_bytes, format_rate
from torch_unimem.cli.bench.contest import UNIMEM
from torch_unimem.cli.bench.processes import measuring_process, row
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Block, Table
from torch_unimem.device import get_device_name
from torch_unimem.engines import choice

FITTING = "stock, with no cap"
DEVICE_MAP = "accelerate's device map"
CAPPED = {"stock": "stock", DEVICE_MAP: "device map", UNIMEM: "unimem"}
SHARE_THAT_FITS = 0.8


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite, with a new process for each path."""
    engine = choice.open_engine(gpu := choice.resolve())
    if not engine or not engine.holds_results:
        raise CommandError(
            'the offload suite needs a GPU with memory of its own, and placement="auto". '
            "`torch-unimem info` says which engine this machine has."
        )
    result: dict[str, Any] = {"gpu": gpu, "name": get_device_name(), "paths": {}, "notes": []}
    result |= {"model": options.model or "a generated Llama", "cap_bytes": options.gpu_memory}

    def measure(name: str, path: str, cap: int | None) -> None:
        ours = path == UNIMEM
        with (
            row(result, name, ours),
            measuring_process(ours, {"TORCH_UNIMEM_ENGINE": gpu}) as process,
        ):
            arguments = path, gpu, options.model, options.quick, cap
            result["paths"][name] = process.ask("offload", "generate", *arguments)

    with row(result, "the pinned copy", ours=False), measuring_process(False) as process:
        result["pinned_bytes_per_second"] = process.ask("offload", "pinned_rate", gpu)
    with progress_bar() as progress:
        measure(FITTING, "stock", None)
        if not result["cap_bytes"] and FITTING in result["paths"]:
            result["cap_bytes"] = int(SHARE_THAT_FITS * result["paths"][FITTING]["model_bytes"])
        for name in progress.track(CAPPED, description="offload"):
            measure(name, CAPPED[name], result["cap_bytes"])
    result["notes"] = [note.partition(" GPU 0 has")[0] for note in result["notes"]]
    paths = result["paths"]
    reference = paths.get(FITTING, paths.get(DEVICE_MAP))
    if reference and UNIMEM in paths and paths[UNIMEM]["tokens"] != reference["tokens"]:
        result["ok"] = False
        result["notes"].append("unimem generated other tokens than the stock device.")
    result["seconds"] = {"a token": {name: found["seconds"] for name, found in paths.items()}}
    return result


def _row(name: str, found: dict[str, Any], rival: dict[str, Any] | None) -> Sequence[str]:
    seconds = found["seconds"]["median"]
    return (
        name,
        f"{1 / seconds:.1f}",
        f"{rival['seconds']['median'] / seconds:.2f}" if rival else "",
        format_bytes(found["peak_device_bytes"]),
        format_bytes(found["uploaded_bytes"]) if "uploaded_bytes" in found else "",
    )


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    paths = result["paths"]
    cap = f"capped at {format_bytes(result['cap_bytes'])}" if result["cap_bytes"] else "whole"
    yield Table(
        f"Generating with {result['model']} on {result['name']}, {cap}",
        ("path", "tokens a second", "x device map", "GPU memory", "up for a token"),
        [_row(name, found, paths.get(DEVICE_MAP)) for name, found in paths.items()],
    )
    if (ours := paths.get(UNIMEM)) and (pinned := result.get("pinned_bytes_per_second")):
        rate = ours["uploaded_bytes"] / ours["seconds"]["median"]
        yield f"unimem uploads {format_rate(rate)}, which is {rate / pinned:.0%} of a pinned copy."
