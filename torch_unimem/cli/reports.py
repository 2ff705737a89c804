"""What the commands' reports have in common."""

import os
import platform
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from torch_unimem._base import VERSION
from torch_unimem._base.units import format_bytes
from torch_unimem.device.settings import get_flags
from torch_unimem.engines import choice

# Raise it when a field is renamed, removed or changes its meaning. Adding a field does not.
FORMAT_VERSION = 1


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def new_report(kind: str) -> dict[str, Any]:
    """Return the fields that every report starts with."""
    return {
        "kind": kind,
        "version": FORMAT_VERSION,
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": _processor(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torch_unimem": VERSION,
        },
        "flags": get_flags(),
        "engine": choice.resolve(),
    }


def describe_machine(report: dict[str, Any]) -> str:
    """Return one line on where a report was made."""
    machine = report["machine"]
    version = f"torch_unimem {machine['torch_unimem']}, " if "torch_unimem" in machine else ""
    return (
        f"{machine['processor']}, {machine['cores']} cores, "
        f"{format_bytes(machine['memory_bytes'])}, {machine['system']}, torch {machine['torch']}, "
        f"{version}the {report['engine']} engine"
    )


def progress_bar() -> Progress:
    """Return a progress bar on standard error, which shows only on a terminal."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
