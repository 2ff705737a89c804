"""Decides whether a move to the machine's own GPU can do without its copy."""

import os
from collections.abc import Callable

import torch

from torch_unimem import _C
from torch_unimem._base.locks import ProcessLock
from torch_unimem.engines import choice
from torch_unimem.engines.admission import failed_check
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.verdicts import survey, verdict_on

# Each is called with the kind of GPU, before its first native move.
preparations: list[Callable[[str], None]] = []
_found: dict[tuple[torch.device, str, bool], _C.Engine | str] = {}
_opened: dict[str, _C.Engine] = {}  # A process keeps to one GPU of each kind.
_lock = ProcessLock()


def _forget_the_gpu() -> None:
    for key, found in _found.items():
        _found[key] = found if isinstance(found, str) else "the process was forked"


os.register_at_fork(after_in_child=_forget_the_gpu)


def why_not_native(kind: str, index: int = 0) -> str | None:
    """Return why moves to a GPU have to copy, or None. It starts no context in this process."""
    gpu, is_forced = GPUS[kind], choice.placement == "host"
    if obstacle := (gpu.known_fault() if gpu.is_built() else None) or gpu.missing():
        return obstacle.words
    try:
        gpus = survey(kind)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    if index >= len(gpus):
        return f"the driver maps the host's memory for no {kind}:{index}"
    facts = gpus[index]
    if not (facts.integrated or is_forced):
        return "the GPU has memory of its own"
    if not facts.maps_host_memory:
        return "the driver cannot map the host's memory"
    if not choice.self_check:
        return None
    if failure := failed_check(kind, index, facts.driver_version):
        return f"the GPU failed its {failure.step}: {failure.words}"
    if not is_forced and verdict_on(kind, index, facts.driver_version).finds_host_memory_slow:
        return "the GPU is too slow in the host's memory"
    return None


def _open(gpu: torch.device) -> _C.Engine | str:
    if why := why_not_native(gpu.type, gpu.index):
        return why
    if gpu.type not in _opened:
        _opened[gpu.type] = GPUS[gpu.type].open_for_moves(gpu.index)
        for prepare in preparations:
            prepare(gpu.type)
    first = _opened[gpu.type].device
    return _opened[gpu.type] if first == gpu else f"this process's native moves go to {first}"


def _engine_for(gpu: torch.device) -> _C.Engine | str:
    key = gpu, choice.placement, choice.self_check
    if key not in _found:
        with _lock:
            _found[key] = _found.get(key) or _open(gpu)
    return _found[key]


def moves_are_native(device: torch.device | str | int) -> bool:
    """Return whether a large move to the device would copy nothing."""
    if not choice.native_moves or device == "disk":
        return False
    gpu = torch.device(device)
    return gpu.type in GPUS and not why_not_native(gpu.type, gpu.index or 0)


def set_native_moves(on: bool) -> None:
    """Apply the flag."""
    choice.native_moves = on
    _C.set_native_moves(on)


_C.set_native_engine_chooser(_engine_for)
