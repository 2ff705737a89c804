"""The GPU engines, and what each needs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_unimem import _C


@dataclass(frozen=True)
class Gpu:
    """How to find and open one engine."""

    toolkit: str
    is_built: Callable[[], bool]
    is_present: Callable[[], bool]  # Starts no driver where torch can avoid it.
    open: Callable[[], _C.Engine]

    def missing(self) -> str | None:
        """Return what this machine lacks for the engine, or None."""
        if not self.is_built():
            return f"torch {torch.__version__} was built without {self.toolkit}"
        return None if self.is_present() else f"torch finds no {self.toolkit} device"


GPUS = {
    "mps": Gpu(
        "Metal", torch.backends.mps.is_built, torch.backends.mps.is_available, _C.open_mps_engine
    ),
    "cuda": Gpu(
        "CUDA or ROCm",
        torch.backends.cuda.is_built,
        lambda: torch.cuda.device_count() > 0,
        _C.open_cuda_engine,
    ),
    "xpu": Gpu(
        "XPU", torch.xpu._is_compiled, lambda: torch.xpu.device_count() > 0, _C.open_xpu_engine
    ),
}
