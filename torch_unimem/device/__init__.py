"""`torch.unimem`: the names and signatures of `torch.cuda`, and this backend's own additions."""

from torch_unimem._audit.auditing import audit
from torch_unimem.device import amp
from torch_unimem.device.memory import (
    empty_cache,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_adopted,
    memory_allocated,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reserve,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_unimem.device.pages import page_size
from torch_unimem.device.properties import (
    can_device_access_peer,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    is_bf16_supported,
)
from torch_unimem.device.rng import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_unimem.device.selection import (
    current_device,
    device,
    device_count,
    device_of,
    init,
    is_available,
    is_initialized,
    set_device,
)
from torch_unimem.device.settings import flags, get_flags, set_flags
from torch_unimem.device.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
    synchronize,
)
from torch_unimem.engines.lending import lend
from torch_unimem.moves.sharing import share, shares_memory

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "amp",
    "audit",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "flags",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_flags",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "lend",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_adopted",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "page_size",
    "reserve",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_flags",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "share",
    "shares_memory",
    "stream",
    "synchronize",
]

# Activation checkpointing replays the device's random numbers only if it finds this.
_initialized = True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the device for uninitialised, and never synchronizes it."""


def _is_in_bad_fork() -> bool:
    """torch.manual_seed asks this first. A forked child can go on using the device."""
    return False
