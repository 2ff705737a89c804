"""A GPU for PyTorch's CUDA build, on a machine that has none. docs/gpu-testing.md describes it.

`python -m simulated_gpu MODE MACHINE ARGS` runs Python on it, child processes included.
"""

import ctypes
import os

MODES = ("counting", "computing")
MACHINES = ("coherent", "registered", "discrete", "coherent_discrete")
COUNTERS = ("kernels", "waits", "copied bytes", "registrations", "unregistrations")
COUNTERS += ("uploaded", "downloaded", "touched on the host", "uploaded from pageable memory")
COUNTERS += ("uploaded beside kernels",)
MODE, MACHINE = (os.environ.get(f"SIMULATED_GPU_{name}") for name in ("MODE", "MACHINE"))


def start():
    """torch calls this at the end of its import, as it does for any backend's entry point."""
    import torch

    torch.backends.cudnn.enabled = False  # It has no convolutions. Tests of RNNs turn it on.
    if MODE == "computing":
        ctypes.CDLL(os.environ["SIMULATED_GPU_KERNELS"]).simulated_gpu_replace_kernels()
        from simulated_gpu import fused_kernels  # noqa: F401


def counts():
    """Return what the process has asked of the GPU so far."""
    count = ctypes.CDLL("libcuda.so.1").simulated_gpu_count
    count.restype = ctypes.c_int64
    return {name: count(number) for number, name in enumerate(COUNTERS)}
