"""What a driver says of its GPUs, and the self-check's verdict on one. Both are kept on disk."""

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
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.engines.gpus import GPUS

TIMEOUT_SECONDS = 120
# Below this share of the stock device's speed, the engine computes in the GPU's own memory.
LEAST_RATIO = 0.7
# By kernel, then by "unimem" or "stock": the bytes of its operands and its result, per second.
Speeds = dict[str, dict[str, float]]
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_SELECTORS = (
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "HSA_XNACK",
    "ONEAPI_DEVICE_SELECTOR",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


@dataclasses.dataclass(frozen=True)
class Facts:
    """One GPU, as its driver describes it."""

    integrated: bool
    unified: bool
    maps_host_memory: bool
    driver_version: str
    working_set_bytes: int


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the self-check found. `failure` is None if it passed."""

    failure: str | None
    step: str = ""
    speeds: Speeds = dataclasses.field(default_factory=dict)

    @property
    def finds_host_memory_slow(self) -> bool:
        """Whether either kernel loses too much there."""
        return any(of["unimem"] < LEAST_RATIO * of["stock"] for of in self.speeds.values())


def _cache_file(subject: str) -> Path:
    """Name the file by all that its contents depend on, as far as that shows without a driver."""
    drivers = [path.read_text() for path in map(Path, _DRIVER_FILES) if path.exists()]
    system = [platform.node(), platform.release(), platform.mac_ver()[0]]
    build = [str(torch.__version__), os.path.getmtime(_C.__file__)]
    key = json.dumps([build, system, drivers, [os.environ.get(n) for n in _SELECTORS]])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return folder / "torch-unimem" / f"{subject}-{digest}.json"


def _remember(path: Path, value: Any) -> None:
    with contextlib.suppress(OSError):  # Without a cache, every process finds out for itself.
        path.unlink(missing_ok=True)
        if value is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(value))


def survey(name: str, fresh: bool = False) -> list[Facts]:
    """Return the facts of each GPU of a kind. It raises the driver's error."""
    path, gpu = _cache_file(name), GPUS[name]
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if (
                len(kept := [Facts(**facts) for facts in json.loads(path.read_text())])
                == gpu.count()
            ):
                return kept
    found = [
        {field.name: getattr(facts, field.name) for field in dataclasses.fields(Facts)}
        for facts in map(gpu.survey, range(gpu.count()))
    ]
    _remember(path, found)
    return [Facts(**facts) for facts in found]


def _ask_child(name: str, index: int) -> tuple[Verdict, bool]:
    """Return the verdict, and whether it would be the same next time."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_UNIMEM_")}
    environment["TORCH_UNIMEM_ENGINE"] = "cpu"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "torch_unimem.engines.self_check", name, str(index)]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    try:
        child = subprocess.Popen(command, env=environment, **pipes)
    except OSError as error:
        return Verdict(str(error), "starting Python"), False
    with child:
        try:
            output, errors = child.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            output, errors = child.communicate()[0], f"no answer within {TIMEOUT_SECONDS} s"
        finally:
            child.kill()
    said: dict[str, Any] = {"step": "importing torch_unimem"}
    for line in output.splitlines():
        said |= json.loads(line) if line.startswith('{"step"') else {}
    if "failure" in said:
        return Verdict(said["failure"], said["step"], said.get("speeds", {})), said["lasting"]
    words = errors.strip().rpartition("\n")[2]
    if child.returncode >= 0:
        return Verdict(words or f"it ended with status {child.returncode}", said["step"]), False
    cause = signal.Signals(-child.returncode)
    failure = f"it ended with {cause.name}{': ' * bool(words)}{words}"
    return Verdict(failure, said["step"]), cause != signal.SIGKILL


def verdict_on(name: str, index: int, driver_version: str, fresh: bool = False) -> Verdict:
    """Return the cached verdict on a GPU. With `fresh`, or without one, run the check."""
    path = _cache_file(f"{name}{index}-{driver_version}")
    if not fresh:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Verdict(**json.loads(path.read_text()))
    verdict, lasting = _ask_child(name, index)
    _remember(path, dataclasses.asdict(verdict) if lasting else None)
    return verdict
