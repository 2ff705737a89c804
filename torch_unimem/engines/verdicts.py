"""Runs an engine's self-check in a child process, and remembers the verdict on disk."""

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import torch

from torch_unimem import _C

TIMEOUT_SECONDS = 120
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_XNACK", "ZE_AFFINITY_MASK")


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the self-check found. `failure` is None if it passed."""

    failure: str | None
    unified: bool = False
    maps_host_memory: bool = False
    driver_version: str = ""
    integrated: bool = False


def _cache_file(name: str) -> Path:
    """Name the file by all that a verdict depends on, as far as that shows without a driver."""
    drivers = [path.read_text() for path in map(Path, _DRIVER_FILES) if path.exists()]
    system = [platform.node(), platform.release(), platform.mac_ver()[0]]
    build = [str(torch.__version__), os.path.getmtime(_C.__file__)]
    key = json.dumps([build, system, drivers, [os.environ.get(n) for n in _SELECTORS]])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return folder / "torch-unimem" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _ask_child(name: str) -> tuple[Verdict, bool]:
    """Return the verdict, and whether it would be the same next time."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_UNIMEM_")}
    environment["TORCH_UNIMEM_ENGINE"] = "cpu"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "torch_unimem.engines.self_check", name]
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Verdict(f"it did not run to its end ({type(error).__name__})"), False
    if child.returncode < 0:
        cause = signal.Signals(-child.returncode)
        return Verdict(f"it crashed with {cause.name}"), cause != signal.SIGKILL
    if child.returncode > 0:  # A GPU that is busy or full raises too.
        cause_text = child.stderr.strip().rpartition("\n")[2]
        return Verdict(cause_text or f"it ended with status {child.returncode}"), False
    found = next(line for line in reversed(child.stdout.splitlines()) if line.startswith("{"))
    return Verdict(**json.loads(found)), True


def verdict_on(name: str, fresh: bool = False) -> Verdict:
    """Return the cached verdict on an engine. With `fresh`, or without one, run the check."""
    path = _cache_file(name)
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Verdict(**json.loads(path.read_text()))
    verdict, lasting = _ask_child(name)
    with contextlib.suppress(OSError):  # Without a cache, every process checks for itself.
        path.unlink(missing_ok=True)
        if lasting:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(dataclasses.asdict(verdict)))
    return verdict
