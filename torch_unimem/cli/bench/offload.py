"""The offload suite: generating and training where the GPU's memory is too small."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from torch_unimem._base.units import format_bytes, format_rate
from torch_unimem.cli.bench.contest import UNIMEM, agrees
from torch_unimem.cli.bench.processes import measuring_process, row
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Block, Table
from torch_unimem.device import get_device_name
from torch_unimem.engines import choice

FITTING = "stock, with no cap"
DEVICE_MAP = "accelerate's device map"
CAPPED = {"stock": "stock", DEVICE_MAP: "device map", UNIMEM: "unimem"}
TORCHAO = "torchao's offload"
CAPPED_TRAINING = {TORCHAO: "torchao", UNIMEM: "unimem"}
SHARE_THAT_FITS = 0.8
# Of the weights, their gradients and AdamW's state. torchao needs all the weights on the GPU.
SHARE_THAT_FITS_IN_TRAINING = 4 / 7


def _measure(result: dict[str, Any], label: str, call: str, path: str, *arguments: Any) -> Any:
    """Return what a new process finds, or None."""
    ours, gpu = path == UNIMEM, result["gpu"]
    with row(result, label, ours), measuring_process(ours, {"TORCH_UNIMEM_ENGINE": gpu}) as process:
        return process.ask("offload", call, path, gpu, *arguments)
    return None


def _generate(result: dict[str, Any], options: argparse.Namespace) -> None:
    paths = result["paths"]
    with progress_bar() as progress:
        for name, path in progress.track(
            ({FITTING: "stock"} | CAPPED).items(), description="offload"
        ):
            cap = None if name == FITTING else result["cap_bytes"]
            if found := _measure(result, name, "generate", path, options.model, options.quick, cap):
                paths[name] = found
            if not result["cap_bytes"] and FITTING in paths:
                result["cap_bytes"] = int(SHARE_THAT_FITS * paths[FITTING]["model_bytes"])
    reference = paths.get(FITTING, paths.get(DEVICE_MAP))
    if reference and UNIMEM in paths and paths[UNIMEM]["tokens"] != reference["tokens"]:
        result["ok"] = False
        result["notes"].append("unimem generated other tokens than the stock device.")


def _train(result: dict[str, Any], quick: bool) -> None:
    stock = _measure(result, f"training on {FITTING}", "train", "stock", quick, None)
    if not stock:
        return
    cap, paths = int(SHARE_THAT_FITS_IN_TRAINING * stock["state_bytes"]), {FITTING: stock}
    result["training"] = {"cap_bytes": cap, "paths": paths}
    with progress_bar() as progress:
        for name, path in progress.track(CAPPED_TRAINING.items(), description="offload: training"):
            if found := _measure(result, f"training on {name}", "train", path, quick, cap):
                paths[name] = found
    if UNIMEM in paths and not agrees(paths[UNIMEM]["losses"], stock["losses"], 1e-2):
        result["ok"] = False
        result["notes"].append("unimem's losses differ from the stock device's.")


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
    with row(result, "the pinned copy", ours=False), measuring_process(False) as process:
        result["pinned_bytes_per_second"] = process.ask("offload", "pinned_rate", gpu)
    _generate(result, options)
    _train(result, options.quick)
    result["notes"] = [note.partition(" GPU 0 has")[0] for note in result["notes"]]
    timed = {"a token": result["paths"], "a training step": result.get("training", {}).get("paths")}
    result["seconds"] = {
        work: {name: found["seconds"] for name, found in paths.items()}
        for work, paths in timed.items()
        if paths is not None
    }
    return result


_TRAFFIC = ("uploaded_bytes", "downloaded_bytes", "in_place_bytes")


def _row(name: str, found: dict[str, Any], rival: dict[str, Any] | None) -> Sequence[str]:
    seconds = found["seconds"]["median"]
    return (
        name,
        f"{1 / seconds:.1f}",
        f"{rival['seconds']['median'] / seconds:.2f}" if rival else "",
        format_bytes(found["peak_device_bytes"]),
        *(format_bytes(found[key]) if key in found else "" for key in _TRAFFIC),
    )


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    paths = result["paths"]
    cap = f"capped at {format_bytes(result['cap_bytes'])}" if result["cap_bytes"] else "whole"
    yield Table(
        f"Generating with {result['model']} on {result['name']}, {cap}",
        ("path", "tokens a second", "x device map", "GPU memory", "up", "down", "in place"),
        [_row(name, found, paths.get(DEVICE_MAP)) for name, found in paths.items()],
    )
    if (ours := paths.get(UNIMEM)) and (pinned := result.get("pinned_bytes_per_second")):
        rate = ours["uploaded_bytes"] / ours["seconds"]["median"]
        yield f"unimem uploads {format_rate(rate)}, which is {rate / pinned:.0%} of a pinned copy."
    if training := result.get("training"):
        paths = training["paths"]
        yield Table(
            f"Training with AdamW, {format_bytes(paths[FITTING]['state_bytes'])} of weights, "
            f"gradients and state, capped at {format_bytes(training['cap_bytes'])}",
            ("path", "steps a second", "x torchao", "GPU memory", "up", "down", "in place"),
            [_row(name, found, paths.get(TORCHAO)) for name, found in paths.items()],
        )
