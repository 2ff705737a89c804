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
    name_of: Callable[[torch.device], str]

    def missing(self) -> str | None:
        """Return what this machine lacks for the engine, or None."""
        if not self.is_built():
            return f"torch {torch.__version__} was built without {self.toolkit}"
        return None if self.is_present() else f"torch finds no {self.toolkit} device"


def _open_cuda() -> _C.Engine:
    torch.cuda.init()  # Until then, torch only notes the seeds that it is given.
    torch.cuda.current_blas_handle()  # Its workspace is made now, and so not in our pool.
    return _C.open_cuda_engine()


def _open_xpu() -> _C.Engine:
    torch.xpu.init()
    return _C.open_xpu_engine()


GPUS = {
    "mps": Gpu(
        "Metal",
        torch.backends.mps.is_built,
        torch.backends.mps.is_available,
        _C.open_mps_engine,
        lambda _: torch.backends.mps.get_name(),
    ),
    "cuda": Gpu(
        "CUDA or ROCm",
        torch.backends.cuda.is_built,
        lambda: torch.cuda.device_count() > 0,
        _open_cuda,
        torch.cuda.get_device_name,
    ),
    "xpu": Gpu(
        "XPU",
        torch.xpu._is_compiled,
        lambda: torch.xpu.device_count() > 0,
        _open_xpu,
        torch.xpu.get_device_name,
    ),
}
