"""Tries a GPU engine on a few ops against the CPU. It runs as a child process, which may crash.

It prints a line of JSON before each step, and one with its verdict.
"""

import functools
import json
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._audit.auditing import audit
from torch_unimem.engines import speeds
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.verdicts import Verdict
from torch_unimem.moves.sharing import share

ROWS = 256
LEAD = 64  # Elements of a storage that come before an output.
DIVERTED = ("cuda", "xpu")  # See Note [The GPU's allocator is diverted].
aten = torch.ops.aten
Check = Callable[[torch.Tensor], torch.Tensor]


def _collisions(x: torch.Tensor) -> torch.Tensor:
    """Row numbers that repeat, so that a GPU has to add atomically."""
    return torch.arange(ROWS, device=x.device) % 3


def _at_offsets(op: Any, *inputs: Any, **shapes: tuple[int, ...]) -> torch.Tensor:
    """Return the whole storages, in which `op` wrote outputs that have a storage offset."""
    rooms = {
        name: inputs[0].new_zeros(
            LEAD + math.prod(shape), dtype=torch.int64 if name == "indices" else None
        )
        for name, shape in shapes.items()
    }
    op(*inputs, **{name: rooms[name][LEAD:].view(shape) for name, shape in shapes.items()})
    return torch.cat([room.float() for room in rooms.values()])


def _image(x: torch.Tensor) -> torch.Tensor:
    """Values that all differ, so that a maximum has one place."""
    return (x * x.numel() + torch.arange(x.numel(), device=x.device).view_as(x))[None, None]


def _max_pool_backward(x: torch.Tensor) -> torch.Tensor:
    image = _image(x)
    pooled, indices = aten.max_pool2d_with_indices(image, [2, 2])
    arguments = pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False, indices
    op = aten.max_pool2d_with_indices_backward.grad_input
    return _at_offsets(op, *arguments, grad_input=image.shape)


def _index_add(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype).index_add_(0, _collisions(x), x.to(dtype, copy=True))


SLID, HALVED = (1, 1, ROWS - 1, ROWS - 1), (1, 1, ROWS // 2, ROWS // 2)
CHECKS: dict[str, Check] = {
    "add": lambda x: x + x.t(),
    "in-place mul": lambda x: x.mul_(2),
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "sum": lambda x: x[1:].sum(0),
    "index_select": lambda x: x[1:].index_select(0, _collisions(x)),
    # Some versions of the MPS kernels for these lose such an output, or ignore its offset.
    "mm": lambda x: _at_offsets(aten.mm.out, x, x, out=x.shape),
    "softmax": lambda x: _at_offsets(aten._softmax.out, x * 0, 1, False, out=x.shape),
    "ReLU's backward": lambda x: _at_offsets(
        aten.threshold_backward.grad_input, x, x.flip(0), 0, grad_input=x.shape
    ),
    "nll_loss": lambda x: _at_offsets(
        aten.nll_loss_forward.output, x, _collisions(x), None, 1, -100, output=(), total_weight=()
    ),
    "max_pool2d": lambda x: _at_offsets(
        aten.max_pool2d_with_indices.out, _image(x), [2, 2], [1, 1], out=SLID, indices=SLID
    ),
    "max_pool2d's backward": _max_pool_backward,
    "avg_pool2d": lambda x: _at_offsets(aten.avg_pool2d.out, x[None, None], [2, 2], out=HALVED),
    # On some AMD GPUs, atomic adds silently do nothing in host memory.
    "index_add_": functools.partial(_index_add, torch.float32),
    "scatter_add_": lambda x: x.scatter_add_(0, _collisions(x).expand_as(x), x.clone()),
    "embedding's backward": lambda x: aten.embedding_dense_backward(
        x, _collisions(x), 3, -1, False
    ),
}
OTHER_ATOMICS = (torch.float64, torch.float16, torch.bfloat16)


def _values() -> torch.Tensor:
    """Small whole numbers, whose sums are exact in any order, in TF32 and in bfloat16."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-4, 5, (ROWS, ROWS), generator=generator).float()


def _moved() -> torch.Tensor:
    """The values in pages that are not torch's, and so cannot be re-homed."""
    pages = mmap.mmap(-1, _values().nbytes, flags=mmap.MAP_PRIVATE)
    own = torch.frombuffer(pages, dtype=torch.float32).view(ROWS, ROWS)
    return share(own.copy_(_values()))


PLACES = {"moved": _moved, "pool": lambda: _values().to("unimem", copy=True)}


def _fault(check: Check, x: torch.Tensor, may_copy: bool) -> str | None:
    with audit() as report:
        result = check(x)
    if report.fallbacks:
        op, reason = next(iter(report.fallbacks))
        return f"{op} ran on the CPU: {reason}"
    if report.records and not may_copy:
        return f"bytes were copied: {report.records[0].reason}"
    if not report.launches:
        return "no kernel ran on the GPU"
    return None if torch.equal(result.cpu(), check(_values())) else "it gave wrong values"


def _allocates_through_us(engine: _C.Engine) -> bool:
    """Whether a kernel's memory is ours to count, and so to place and to make room for."""
    allocated = torch.get_device_module("unimem").memory_allocated

    def kernel() -> bool:
        before = allocated()
        scratch = torch.ones(ROWS, ROWS, device=engine.device)
        return bool(allocated() >= before + scratch.nbytes)

    return bool(_C.launch(engine, "self-check", torch.device("unimem", 0), kernel))


def _steps(engine: _C.Engine) -> Iterator[tuple[str, Check, Callable[[], torch.Tensor]]]:
    atomics = {
        f"index_add_ of {dtype}": functools.partial(_index_add, dtype)
        for dtype in filter(engine.supports, OTHER_ATOMICS)
    }
    for op, check in (CHECKS | atomics).items():
        for place, make in PLACES.items():
            yield f"{op} in {place} memory", check, make


def examine(name: str, index: int, say: Callable[..., None]) -> None:
    """Open the engine and try it, up to its first failure."""
    step = "opening the GPU"

    def passes(engine: _C.Engine, note: str = "") -> bool:
        nonlocal step
        for words, check, make in _steps(engine):
            say(step=(step := words + note))
            if fault := _fault(check, make(), engine.holds_results):
                say(step=step, failure=fault, lasting=True)
                return False
        say(step=(step := "a kernel's allocation" + note))
        if engine.device.type in DIVERTED and not _allocates_through_us(engine):
            say(step=step, failure="torch's allocator did not call unimem's", lasting=True)
            return False
        return True

    try:
        say(step=step)
        engine = GPUS[name].open(index)
        _C.set_active_engine(engine)
        if not passes(engine):
            return
        say(step=(step := "timing its memory"))
        verdict = Verdict(None, speeds=speeds.measure(engine))
        if verdict.finds_host_memory_slow and engine.facts.integrated:  # It will be used so.
            _C.set_placement(_C.Placement.__members__["auto"])
            engine.prefer_own_memory()
            if not passes(engine, ", with results in the GPU's own"):
                return
        say(step="", failure=None, lasting=True, speeds=verdict.speeds)
    except Exception as error:  # A GPU that is busy or full raises too, so this may not last.
        say(step=step, failure=str(error).strip().partition("\n")[0] or repr(error), lasting=False)


if __name__ == "__main__":
    examine(sys.argv[1], int(sys.argv[2]), lambda **said: print(json.dumps(said), flush=True))
