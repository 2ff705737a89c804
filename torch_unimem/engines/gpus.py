"""The GPU engines, and what each needs."""

import ctypes
import functools
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals

_MPS_DEFAULT_LIMIT = 1.7  # Times the recommended working set.
OLDEST_MACOS = 15


@dataclass(frozen=True)
class Obstacle:
    """Why an engine is not used: the step that failed, in whose words, and what to try next."""

    step: str
    words: str
    remedy: str
    expected: bool = False  # The machine has no GPU that the engine is meant for.


@dataclass(frozen=True)
class Gpu:
    """How to find and open one kind of engine."""

    toolkit: str
    is_built: Callable[[], bool]
    count: Callable[[], int]  # Starts no driver where torch can avoid it.
    survey: Callable[[int], _C.EngineFacts]
    open: Callable[[int], _C.Engine]
    open_for_moves: Callable[[int], _C.Engine]  # No op can run on it yet.
    name_of: Callable[[torch.device], str]
    known_fault: Callable[[], Obstacle | None] = lambda: None
    # Limits the GPU's own allocator to a share of its memory, where results stay in that.
    limit_results: Callable[[float], None] = lambda _: None

    def missing(self) -> Obstacle | None:
        """Return what this machine lacks for the engine, or None."""
        if not self.is_built():
            words = f"torch {torch.__version__} was built without {self.toolkit}"
            remedy = f"If you have such a GPU, install torch's {self.toolkit} build"
            return Obstacle("torch's build", words, remedy, expected=True)
        if self.count() == 0:
            remedy = "Check the GPU's driver, and any variable that hides devices"
            words = f"torch finds no {self.toolkit} device"
            return Obstacle("finding a GPU", words, remedy, expected=True)
        return None


def _mps_fault() -> Obstacle | None:
    macos = platform.mac_ver()[0]
    lost = "some MPS kernels lose their results"
    if macos and int(macos.partition(".")[0]) < OLDEST_MACOS:
        remedy = f"Update to macOS {OLDEST_MACOS} or later"
        return Obstacle("versions", f"on macOS {macos}, {lost}", remedy)
    if not torch_internals.has_sound_mps_kernels():
        oldest = torch_internals.OLDEST_MPS_TORCH
        remedy = f"Install torch {oldest} or later, and build torch_unimem again"
        return Obstacle("versions", f"in torch {torch.__version__}, {lost}", remedy)
    return None


def _survey(kind: str, index: int) -> _C.EngineFacts:
    return _C.survey_gpu(torch.device(kind, index))


@functools.cache
def _open_for_moves(kind: str, index: int) -> _C.Engine:
    if kind != "mps":
        getattr(torch, kind).init()  # Until then, torch only notes the seeds that it is given.
    return _C.open_gpu(torch.device(kind, index))


@functools.cache
def _open(kind: str, index: int) -> _C.Engine:
    engine = _open_for_moves(kind, index)
    if kind == "cuda":
        with torch.cuda.device(index):
            torch.cuda.current_blas_handle()  # Its workspace is made now, and so not in our pool.
    if kind != "mps":
        engine.total_memory = getattr(torch, kind).get_device_properties(index).total_memory
    _C.divert_allocator(engine)
    return engine


# Where an engine differs from what `_gpu` finds in its device's module.
_PARTICULARS: dict[str, dict[str, Any]] = {
    "mps": {
        "toolkit": "Metal",
        "is_built": torch.backends.mps.is_built,
        "name_of": lambda _: torch.backends.mps.get_name(),
        "known_fault": _mps_fault,
        # To torch, 0 is no limit.
        "limit_results": lambda share: torch.mps.set_per_process_memory_fraction(
            max(share, 1e-9) if share < 1 else _MPS_DEFAULT_LIMIT
        ),
    },
    "cuda": {"toolkit": "CUDA or ROCm", "is_built": torch.backends.cuda.is_built},
    "xpu": {
        "is_built": torch_internals.is_built_with_xpu,
        "count": lambda: min(1, torch.xpu.device_count()),  # Its driver maps for the first only.
    },
}


def _gpu(kind: str) -> Gpu:
    module = getattr(torch, kind)
    usual: dict[str, Any] = {
        "toolkit": kind.upper(),
        "is_built": module.is_available,
        "count": module.device_count,
        "survey": functools.partial(_survey, kind),
        "open": functools.partial(_open, kind),
        "open_for_moves": functools.partial(_open_for_moves, kind),
        "name_of": getattr(module, "get_device_name", str),
    }
    return Gpu(**usual | _PARTICULARS.get(kind, {}))


GPUS = {kind: _gpu(kind) for kind in _C.gpu_kinds()}


@functools.cache
def may_find_a_gpu() -> bool:
    """Return whether torch may have a GPU here, as far as that shows without starting a driver."""
    if torch.version.cuda:  # PyPI's build, which most machines without a GPU have too.
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return False
    return bool(torch.version.cuda or torch.version.hip or torch_internals.is_built_with_xpu()) or (
        torch.backends.mps.is_built()
    )
