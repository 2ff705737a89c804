"""The load suite: time and peak memory, from the start of a process to a model's first token."""

import argparse
import ctypes
import mmap
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_unimem._base.units import format_bytes, format_seconds, format_spread
from torch_unimem.cli.bench import no_copy
from torch_unimem.cli.bench.contest import STOCK, UNIMEM, Path
from torch_unimem.cli.bench.probes.loading import FORMATS, weight_files
from torch_unimem.cli.bench.probes.timing import summarize
from torch_unimem.cli.bench.processes import Process, RowFailed, interrupted, measuring_process, row
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Block, Table

_MS_INVALIDATE = 2
DIRECT = ", read straight to it"  # The best stock path, with `device_map` or its like.
SMALLEST_TELLING = 256 << 20  # A first op takes some tens of MiB, whatever the checkpoint.
MODES = {UNIMEM: "cow", "unimem share": "share", "unimem copy": "copy"}


def _invalidate(descriptor: int) -> None:
    """MacOS drops a file's cached pages when a mapping of them is invalidated."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapping:
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        if ctypes.CDLL(None).msync(address, ctypes.c_size_t(len(mapping)), _MS_INVALIDATE) != 0:
            raise RowFailed("the file cannot be dropped from the cache")


def _evict(checkpoint: str) -> None:
    for file in weight_files(checkpoint):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            if sys.platform == "linux":
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                _invalidate(opened.fileno())


def _once(checkpoint: str, name: str, path: Path, tiny: bool | None) -> dict[str, Any]:
    start = time.perf_counter()
    with measuring_process(path.backend, path.environment | {"USE_HUB_KERNELS": "0"}) as process:
        how = path.device, tiny, name.endswith(DIRECT)
        found: dict[str, Any] = process.ask("load", "first_token", checkpoint, *how)
        return found | {"seconds": time.perf_counter() - start}


def _locate(model: str, helper: Process) -> str:
    path = os.path.expanduser(model)
    if not os.path.exists(path):
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) or model.endswith(
            (".pt", ".safetensors")
        ):
            raise CommandError(f"there is no file or folder {model}")
        try:
            path = helper.ask("load", "download", model)
        except RowFailed as error:
            raise CommandError(f"{model} is no file, and cannot be downloaded: {error}") from None
    if not weight_files(path):
        raise CommandError(f"{model} has no weights that this suite can load")
    try:
        fault = helper.ask("load", "fault_of", path)
    except RowFailed as error:
        fault = str(error)
    if interrupted.is_set():
        raise KeyboardInterrupt
    if fault:
        raise CommandError(
            f"{model} is no checkpoint: {fault}. Name a .safetensors file, a state dict from "
            "torch.save, or the folder of a Hugging Face model."
        )
    return path


def _measure(
    result: dict[str, Any],
    work: str,
    checkpoint: str,
    paths: dict[str, Path],
    options: argparse.Namespace,
) -> None:
    tiny = None if options.model else options.quick
    size = sum(file.stat().st_size for file in weight_files(checkpoint))
    runs: dict[str, dict[str, list[dict[str, Any]]]] = {name: {} for name in paths}
    starts = ["cold"] + ["warm"] * (1 if options.quick else 3)
    with progress_bar() as progress:
        for start in progress.track(starts, description=f"load: {work}"):
            for name in list(runs):
                earlier = runs.pop(name)
                with row(result, f"{work} on {name}", paths[name].backend):
                    if start == "cold":
                        _evict(checkpoint)
                    earlier.setdefault(start, []).append(_once(checkpoint, name, paths[name], tiny))
                    runs[name] = earlier
    for name, found in runs.items():
        result["seconds"].setdefault(work, {})[name] = summarize(
            [r["seconds"] for r in found["warm"]]
        )
        largest = max(found["warm"], key=lambda r: r["peak_host_bytes"] + r["peak_device_bytes"])
        cold = found["cold"][0]["seconds"]
        head = {"work": work, "path": name, "checkpoint_bytes": size, "cold_seconds": cold}
        result["loads"].append(head | {key: largest[key] for key in largest if key != "seconds"})


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure the suite."""
    result: dict[str, Any] = {"loads": [], "seconds": {}, "notes": []}
    paths = {STOCK: Path("cpu")}
    paths |= {name: Path("unimem", True, {"TORCH_UNIMEM_TRANSFER": m}) for name, m in MODES.items()}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = {}
        with measuring_process(backend=False) as helper:
            with row(result, "the stock GPUs", ours=False):
                gpus = helper.ask("stock_gpus")
                paths |= {gpu + how: Path(gpu) for gpu in gpus for how in ("", DIRECT)}
            for gpu in no_copy.gpus(result):
                paths[gpu + no_copy.SUFFIX] = Path(gpu, True, no_copy.ENVIRONMENT)
            if options.model:
                checkpoints[options.model] = _locate(options.model, helper)
            for kind in () if options.model else FORMATS:
                with row(result, kind, ours=False):
                    checkpoints[kind] = helper.ask("load", "make", folder, kind, options.quick)
        for work, checkpoint in checkpoints.items():
            _measure(result, work, checkpoint, paths, options)
    return result


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    for work, times in result["seconds"].items():
        loads = [load for load in result["loads"] if load["work"] == work]
        size = loads[0]["checkpoint_bytes"]
        rows = [
            (
                "cpu, not moved" if load["path"] == STOCK else load["path"],
                format_bytes(peak := load["peak_host_bytes"] + load["peak_device_bytes"]),
                f"{peak / size:.2f}",
                format_seconds(times[load["path"]]["median"]),
                format_spread(times[load["path"]]),
                format_seconds(load["cold_seconds"]) if load["cold_seconds"] else "",
            )
            for load in loads
        ]
        title = f"From process start to first token: {work}, {format_bytes(size)}"
        yield Table(title, ("path", "peak memory", "x checkpoint", "warm", "spread", "cold"), rows)
        if size < SMALLEST_TELLING:
            yield (
                "This checkpoint is too small to show anything: most of each peak is torch's own. "
                f"Use one of at least {format_bytes(SMALLEST_TELLING)}, as runs without --quick do."
            )
        if len({load["token"] for load in loads}) > 1:
            yield "These paths did not all choose the same token."
