"""A GPU for PyTorch's CUDA build, on a machine that has none. docs/gpu-testing.md describes it.

`python -m simulated_gpu MODE MACHINE ARGS` runs Python on it, child processes included.
"""

import atexit
import ctypes
import functools
import json
import os
import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

import wrapt

MODES = ("counting", "computing")
MACHINES = ("coherent", "registered", "discrete", "coherent_discrete", "hopper")
COUNTERS = ("kernels", "waits", "copied bytes", "registrations", "unregistrations")
COUNTERS += ("uploaded", "downloaded", "touched on the host", "uploaded from pageable memory")
COUNTERS += ("uploaded beside kernels", "collectives", "graph launches", "scratch", "staged")
MODE, MACHINE = (os.environ.get(f"SIMULATED_GPU_{name}") for name in ("MODE", "MACHINE"))


def from_the_package(path):
    """Return a module's names. A run on the stock device must not import the package."""
    return runpy.run_path(str(Path(__file__).parents[3] / "torch_unimem" / path))


@functools.cache
def _library():
    return sys.modules["torch"].library.Library("aten", "IMPL")


def kernel(name):
    """Make the decorated function the CUDA kernel of one of torch's ops."""

    def register(function):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it replaces another.
            _library().impl(name, function, "CUDA")
        return function

    return register


def _give_the_interpreter_expm1(libdevice):
    """Triton's interpreter, which runs kernels in computing mode, has none of libdevice."""
    libdevice.expm1 = lambda x: sys.modules["triton.language"].exp(x) - 1


def _log_kernels(file):
    with open(file, "a") as log:
        print(json.dumps(kernels()), file=log)


def start():
    """torch calls this at the end of its import, as it does for any backend's entry point."""
    import torch

    if file := os.environ.get("SIMULATED_GPU_KERNEL_LOG"):
        atexit.register(_log_kernels, file)
    # The other machines have no convolutions in it. Tests of RNNs turn it on.
    torch.backends.cudnn.enabled = MACHINE == "hopper"
    if MODE == "computing" or MACHINE == "hopper":
        kernels = ctypes.CDLL(os.environ["SIMULATED_GPU_KERNELS"])
        kernels.simulated_gpu_replace_kernels()
        from simulated_gpu import cudnn_kernels  # noqa: F401
    if MODE == "computing":
        wrapt.when_imported("triton.language.extra.libdevice")(_give_the_interpreter_expm1)
        for library in ("torchvision", "bitsandbytes"):
            wrapt.when_imported(library)(
                lambda m: kernels.simulated_gpu_replace_kernels_of(m.__name__.encode())
            )
        from simulated_gpu import fused_kernels  # noqa: F401
    else:
        # DDP would send the new order of its buckets through kernels, and read back garbage.
        torch.distributed.Reducer._rebuild_buckets = lambda self: False


def counts():
    """Return what the process has asked of the GPU so far."""
    count = ctypes.CDLL("libcuda.so.1").simulated_gpu_count
    count.restype = ctypes.c_int64
    return {name: count(number) for number, name in enumerate(COUNTERS)}


def kernels():
    """Return how often the process has launched each kernel so far, by its name."""
    lines = ctypes.CDLL("libcuda.so.1").simulated_gpu_kernels
    lines.restype = ctypes.c_char_p
    pairs = (line.split(" ", 1) for line in lines().decode().splitlines())
    return Counter({name: int(launches) for launches, name in pairs})
