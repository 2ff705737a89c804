"""Times a GPU's kernels on the host's memory, as we hand it over, and on the GPU's own."""

import contextlib
from collections.abc import Callable

import torch

from torch_unimem import _C
from torch_unimem.engines.lending import made_current
from torch_unimem.engines.verdicts import Speeds

ROUNDS = 2

# The operands are larger than a GPU's caches. A product reads its own several times over.
_KERNELS: dict[str, tuple[Callable[..., torch.Tensor], tuple[tuple[int, ...], ...]]] = {
    "streaming": (torch.neg, ((2**26,), (2**26,))),
    "matmul": (torch.mm, ((128, 8192), (8192, 4096), (128, 4096))),
}


def _speed(gpu: torch.device, kernel: str, device: torch.device | str) -> float:
    run, shapes = _KERNELS[kernel]
    *operands, out = tensors = [torch.ones(shape, device=device) for shape in shapes]
    marks = [getattr(torch, gpu.type).Event(enable_timing=True) for _ in range(2)]
    run(*operands, out=out)
    marks[0].record()
    for _ in range(ROUNDS):
        run(*operands, out=out)
    marks[1].record()
    marks[1].synchronize()
    seconds: float = marks[0].elapsed_time(marks[1]) / 1000
    return ROUNDS * sum(tensor.nbytes for tensor in tensors) / seconds


def measure(engine: _C.Engine) -> Speeds:
    """Return the speeds on the active engine, or none if the GPU has no room for the operands."""
    if engine.device.type != "cpu" and engine.facts.maps_host_memory:
        _C.set_placement(_C.Placement.__members__["host"])
        places: dict[str, torch.device | str] = {"stock": engine.device, "unimem": "unimem"}
        with made_current(engine), contextlib.suppress(torch.OutOfMemoryError):
            return {
                kernel: {name: _speed(engine.device, kernel, at) for name, at in places.items()}
                for kernel in _KERNELS
            }
    return {}
