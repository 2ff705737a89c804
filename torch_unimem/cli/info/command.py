"""Say what this machine is, and which engine it uses and why."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_unimem import _C
from torch_unimem._base.units import format_bytes, format_rate
from torch_unimem.cli.info import engines as engine_report
from torch_unimem.cli.info import host, links
from torch_unimem.cli.reports import describe_machine, new_report
from torch_unimem.cli.tables import Block, Table
from torch_unimem.device import device_count, settings

# How to have a library use the device on the cpu engine. On a GPU engine it does so unasked.
SWITCHES = {
    "transformers": 'pass device="unimem" or device_map="unimem"',
    "Trainer": "set ACCELERATE_TORCH_DEVICE=unimem",
    "Accelerate": "set ACCELERATE_TORCH_DEVICE=unimem",
    "safetensors": 'pass device="unimem"',
    "Lightning": 'pass accelerator="unimem"',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options: it has none of its own."""


def describe_hardware(root: Path, engines: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return what sysfs under `root`, NVML and the engines' drivers say."""
    gpus = links.gpu_links(root)
    integrated = any(e["self_check"] and e["self_check"]["integrated"] for e in engines.values())
    return {
        "physically_unified": integrated or any(gpu.link == links.ON_DIE for gpu in gpus),
        "pages": host.pages(root),
        "numa_nodes": host.numa_nodes(root),
        "gpus": [dataclasses.asdict(gpu) for gpu in gpus],
        "gpu_to_gpu": [
            {
                "between": [a.address, b.address],
                "link": "NVLink" if b.address in a.nvlink_peers else "PCIe",
            }
            for a, b in itertools.combinations(gpus, 2)
        ],
    }


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return the report."""
    engines = engine_report.describe()
    found = {"devices": device_count(), "engines": engines, "switches": SWITCHES}
    found |= {"ok": not settings.refused, "refused_setting": settings.refused}
    found |= {"calls_rebound": _C.is_slot_rebound(), "files_in_place": _C.tells_written_pages()}
    return new_report("info") | found | describe_hardware(Path("/"), engines)


def _unified(report: dict[str, Any]) -> str:
    if report["physically_unified"]:
        return "yes, the CPU and a GPU use the same DRAM"
    if any(gpu["link"] == links.C2C for gpu in report["gpus"]):
        return "no, but a coherent link lets the GPU read the host's memory"
    return "no, each GPU has its own" if report["gpus"] else "no GPU was found to share it with"


def _pages(pages: dict[str, Any]) -> str:
    kinds = [f"{format_bytes(pages['base_bytes'])} base"]
    if huge := pages["transparent"]:
        kinds.append(f"{format_bytes(huge['bytes'])} transparent ({huge['mode']})")
    kinds += [
        f"{format_bytes(p['bytes'])} hugetlb ({p['free']} of {p['total']} free)"
        for p in pages["hugetlb"]
    ]
    return ", ".join(kinds) if len(kinds) > 1 else f"{kinds[0]}; only base pages exist here"


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show of a report."""
    yield describe_machine(report)
    if refused := report["refused_setting"]:
        yield f"The import fails with this environment's flags, so they are ignored here: {refused}"
    if not report["calls_rebound"]:
        yield (
            "This build of torch makes calls to libc10 that cannot be rebound. So unimem holds the "
            "accelerator slot from the import on, and `run` is refused. PyPI's builds work."
        )
    yield f"Physically unified memory: {_unified(report)}"
    yield f"Pages: {_pages(report['pages'])}"
    copied = "copied at a move, since /proc/self/pagemap is missing"
    yield f"Mapped checkpoints: {'used in place' if report['files_in_place'] else copied}"
    yield f"unimem devices: {report['devices']}"
    yield from engine_report.blocks(report["engines"])
    rows: list[Any]
    if rows := [
        (
            str(n["node"]),
            n["cpus"] or "none",
            format_bytes(n["memory_bytes"]),
            " ".join(map(str, n["distances"])),
        )
        for n in report["numa_nodes"]
    ]:
        yield Table("NUMA nodes", ("node", "CPUs", "memory", "distances"), rows, labels=2)
    if rows := [
        (g["name"], g["address"], g["link"], format_rate(g["bytes_per_second"]))
        for g in report["gpus"]
    ]:
        yield Table("GPUs", ("GPU", "address", "link to the host", "one way"), rows, labels=3)
    if rows := [(*pair["between"], pair["link"]) for pair in report["gpu_to_gpu"]]:
        yield Table("Between GPUs", ("from", "to", "link"), rows, labels=3)
    yield Table(
        "Other libraries", ("library", "switch"), list(report["switches"].items()), labels=2
    )
