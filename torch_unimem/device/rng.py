"""Random numbers. The default generators share the CPU's stream, or as `random` says a GPU's."""

from collections.abc import Iterable

import torch

from torch_unimem import _C
from torch_unimem.device.selection import DeviceLike, device_count, resolve
from torch_unimem.settings import get_flags

default_generators = tuple(_C.default_generator(index) for index in range(device_count()))


def _generator(device: DeviceLike = None) -> torch.Generator:
    if get_flags()["random"] == "engine":
        _C.active_engine()  # Makes the choice that "auto" puts off.
    return default_generators[resolve(device).index]


def manual_seed(seed: int) -> None:
    """Seed the stream that is in use."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device. They share one stream, so this is `manual_seed`."""
    manual_seed(seed)


def seed() -> None:
    """Seed the stream from the system's entropy."""
    _generator().seed()


def seed_all() -> None:
    """Seed every device from the system's entropy."""
    seed()


def initial_seed() -> int:
    """Return the stream's seed."""
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "unimem") -> torch.Tensor:
    """Return the stream's state as a CPU byte tensor."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """Return a state for each device."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "unimem") -> None:
    """Restore a state from `get_rng_state`."""
    _generator(device).set_state(new_state.cpu())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restore the states from `get_rng_state_all`."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
