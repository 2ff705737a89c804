"""torch.distributed."""

import functools
from typing import Any

import torch

from torch_unimem.after_import import after_import
from torch_unimem.device import rng
from torch_unimem.device.selection import resolve
from torch_unimem.torch_internals import replace

_SEED_AND_OFFSET_BYTES = 16


def _give_gloo_the_device(module: Any) -> None:
    """Our collectives run on a group's CPU backend, so a gloo group serves both devices or neither.

    A bare init_process_group() would otherwise serve only the accelerator.
    """
    module.Backend.default_device_backend_map["unimem"] = "gloo"
    stock = module.BackendConfig.__init__

    @functools.wraps(stock)
    def init(self: Any, backend: str) -> None:
        stock(self, backend)
        named, gloo = self.device_backend_map, module.Backend("gloo")
        if backend == "undefined" or named.get("cpu", named.get("unimem")) == gloo:
            self.device_backend_map = {"cpu": gloo} | named | {"unimem": gloo}

    module.BackendConfig.__init__ = init


class _SeedAndOffset:
    """A generator's stand-in, with the state that a GPU's has."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        seed = torch.randint(2**62, (1,), generator=generator, device=device).cpu()
        self._state = torch.cat([seed, torch.zeros_like(seed)]).view(torch.uint8)

    def get_state(self) -> torch.Tensor:
        return self._state

    def set_state(self, state: torch.Tensor) -> None:
        self._state = state


def _give_dtensor_a_seed_and_an_offset(stock: Any) -> Any:
    """DTensor gives each shard an offset in a GPU's stream. The cpu engine's stream has none.

    So each op draws a seed, which is alike on all ranks, and a shard's offset is mixed into that.
    """

    @functools.wraps(stock)
    def region(self: Any, spec: Any, generator: Any = None) -> Any:
        if spec.mesh.device_type == "unimem" and self.distribute_region_enabled:
            state = generator.get_state() if generator else rng.get_rng_state()
            if state.numel() != _SEED_AND_OFFSET_BYTES:
                generator = _SeedAndOffset(generator, resolve(None))
        return stock(self, spec, generator)

    return region


def apply() -> None:
    """Apply these."""
    after_import("torch.distributed.distributed_c10d", _give_gloo_the_device)
    replace("dtensor_region", _give_dtensor_a_seed_and_an_offset)
