"""Say what this machine is, and which engine it uses and why."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_unimem.device import device_count
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.verdicts import verdict_on
from torch_unimem.info import host, links
from torch_unimem.reports import describe_machine, new_report
from torch_unimem.tables import Block, Table
from torch_unimem.units import format_bytes, format_rate

# Libraries with a fixed list of devices, and their own ways around it.
SWITCHES = {
    "transformers": "set USE_HUB_KERNELS=0 if the kernels package is installed",
    "Trainer": "set ACCELERATE_TORCH_DEVICE=unimem",
    "Accelerate": 'give device_map="auto" a max_memory=, or it counts the RAM twice',
    "safetensors": 'pass device=0 in place of "unimem"',
    "Lightning": "import torch_unimem.lightning",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options: it has none of its own."""


def _engines() -> dict[str, dict[str, Any]]:
    # Afresh, so that this command also mends a stale verdict.
    verdicts = {
        name: verdict_on(name, fresh=True) for name, gpu in GPUS.items() if not gpu.missing()
    }
    active, flag = choice.resolve(), choice.selected()
    engines: dict[str, dict[str, Any]] = {}
    for name in ("cpu", *GPUS):
        verdict = verdicts.get(name)
        if name != "cpu" and name != active and (obstacle := choice.why_not_automatic(name)):
            why = obstacle
        elif flag != "auto":
            why = f'the engine flag is "{flag}"'
        elif name != active:
            why = (
                f"it runs only the ops that the {active} engine leaves"
                if name == "cpu"
                else f"{active} came first"
            )
        else:
            why = (
                "no GPU engine qualifies"
                if name == "cpu"
                else "its memory is unified, and its self-check passed"
            )
        engines[name] = {
            "used": name == active,
            "usable": name == "cpu" or (verdict is not None and not verdict.failure),
            "why": why,
            "self_check": verdict and dataclasses.asdict(verdict),
        }
    return engines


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
    engines = _engines()
    found = {"ok": True, "devices": device_count(), "engines": engines, "switches": SWITCHES}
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
    yield f"Physically unified memory: {_unified(report)}"
    yield f"Pages: {_pages(report['pages'])}"
    yield f"unimem devices: {report['devices']}"
    rows: list[Any] = [
        (n, "yes" if e["used"] else "no", e["why"]) for n, e in report["engines"].items()
    ]
    yield Table("Engines", ("engine", "used", "why"), rows, labels=3)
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
