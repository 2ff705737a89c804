"""Tries a GPU engine on a few ops against the CPU. It runs as a child process, which may crash."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.auditing import audit
from torch_unimem.engines.gpus import GPUS

ROWS = 256


def _collisions(x: torch.Tensor) -> torch.Tensor:
    """Row numbers that repeat, so that a GPU has to add atomically."""
    return (torch.arange(ROWS) % 3).to(x.device)


# Atomic adds come last: on some AMD GPUs they silently do nothing in host memory.
CHECKS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "add": lambda x: x + x.t(),
    "in-place mul": lambda x: x.mul_(2),
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "sum": lambda x: x[1:].sum(0),
    "mm": lambda x: x @ x,
    "index_add_": lambda x: x.index_add_(0, _collisions(x), x.clone()),
    "scatter_add_": lambda x: x.scatter_add_(0, _collisions(x).expand_as(x), x.clone()),
    "embedding backward": lambda x: torch.ops.aten.embedding_dense_backward(
        x, _collisions(x), 3, -1, False
    ),
}


def _values() -> torch.Tensor:
    """Small whole numbers, whose sums are exact in any order and in TF32."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-4, 5, (ROWS, ROWS), generator=generator).float()


def first_failure() -> str | None:
    """Return what the active engine first gets wrong, in moved memory or in the pool's."""
    places: dict[str, Callable[[], torch.Tensor]] = {
        "moved": lambda: _values().to("unimem"),
        "pool": lambda: _values().to("unimem", copy=True),
    }
    with audit() as report:
        for name, check in CHECKS.items():
            for place, make in places.items():
                if not torch.equal(check(make()).cpu(), check(_values())):
                    return f"{name} gave wrong values in {place} memory"
    return None if report.launches else "no kernel ran on it"


def examine(name: str) -> dict[str, Any]:
    """Open the engine, and return its facts and its first failure."""
    engine = GPUS[name].open()
    _C.set_active_engine(engine)
    return {
        "integrated": engine.integrated,
        "unified": engine.unified,
        "maps_host_memory": engine.maps_host_memory,
        "driver_version": engine.driver_version,
        "failure": first_failure(),
    }


if __name__ == "__main__":
    print(json.dumps(examine(sys.argv[1])))
