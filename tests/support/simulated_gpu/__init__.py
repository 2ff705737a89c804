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
COUNTERS += ("downloaded beside kernels",)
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


def _give_the_interpreter_libdevice(libdevice):
    """Triton's interpreter, which runs kernels in computing mode, has none of its functions."""
    import numpy as np
    from scipy import special

    def elementwise(function):
        def call(first, *others):
            from triton.runtime.interpreter import TensorHandle

            tl, dtype = sys.modules["triton.language"], first.dtype
            values = function(
                *(x.handle.data if hasattr(x, "handle") else x for x in (first, *others))
            )
            kind = tl.int1 if values.dtype == bool else dtype
            values = values if values.dtype == bool else values.astype(first.handle.data.dtype)
            shaped = tl.block_type(kind, list(values.shape)) if first.type.is_block() else kind
            return tl.tensor(TensorHandle(values, kind), shaped)

        return call

    names = "ceil cos exp exp2 expm1 floor isinf isnan log log1p log2 signbit sin sqrt tanh"
    functions = {name: getattr(np, name) for name in names.split()}
    functions |= {"erf": special.erf, "pow": np.power, "rsqrt": lambda x: 1 / np.sqrt(x)}
    for name, function in functions.items():
        setattr(libdevice, name, elementwise(function))


def _mend_the_interpreters_atomics(interpreter):
    """They take each array for a contiguous one, which a broadcast mask is not."""
    stock = interpreter.InterpreterBuilder.create_atomic_rmw

    def atomic(self, op, *given):
        dense = (interpreter.TensorHandle(x.data.copy(order="C"), x.dtype) for x in given[:3])
        return stock(self, op, *dense, *given[3:])

    interpreter.InterpreterBuilder.create_atomic_rmw = atomic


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
        wrapt.when_imported("triton.language.extra.libdevice")(_give_the_interpreter_libdevice)
        wrapt.when_imported("triton.runtime.interpreter")(_mend_the_interpreters_atomics)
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


def lose_peers():
    """From now on, NCCL reports that another rank has failed."""
    ctypes.CDLL("libcuda.so.1").simulated_gpu_lose_peers()
