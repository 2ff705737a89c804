"""Random numbers. Each device has a stream of its own, unless random="cpu"."""

from collections.abc import Iterable

import torch

from torch_unimem import _C
from torch_unimem.device.selection import DeviceLike, device_count, resolve
from torch_unimem.device.settings import get_flags

default_generators = tuple(_C.default_generator(index) for index in range(device_count()))


def _generator(device: DeviceLike = None) -> torch.Generator:
    if get_flags()["random"] == "engine":
        _C.active_engine()  # Makes the choice that "auto" puts off.
    return default_generators[resolve(device).index]


def manual_seed(seed: int) -> None:
    """Seed the current device's stream."""
    default_generators[resolve(None).index].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device's stream. torch.manual_seed calls this, so it starts no GPU."""
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    """Seed the current device's stream from the system's entropy."""
    default_generators[resolve(None).index].seed()


def seed_all() -> None:
    """Seed every device's stream with one seed from the system's entropy."""
    manual_seed_all(default_generators[0].seed())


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
