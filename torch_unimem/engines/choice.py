"""Turns the `engine` flag into an active engine."""

import functools
import os
import warnings

from torch_unimem import _C
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.verdicts import Verdict, verdict_on
from torch_unimem.locks import ProcessLock

NAMES = ("auto", "cpu", *GPUS)
_LOST = "The {} engine failed earlier, and cannot run again in this process."
_opened: dict[str, _C.Engine] = {}
_lock = ProcessLock()
_selected = "auto"
_forked = False
_self_check = True


def _after_fork() -> None:
    global _selected, _forked
    _selected, _forked = "cpu", True


os.register_at_fork(after_in_child=_after_fork)


def open_engine(name: str) -> _C.Engine | None:
    """Return an engine that may be used, or None for the cpu engine."""
    if name == "cpu":
        return None
    if _forked:
        raise RuntimeError(
            f'The {name} engine cannot run in a forked child. Use the "spawn" start method.'
        )
    engine = _open_gpu(name, _self_check)
    if engine.lost:
        raise RuntimeError(_LOST.format(name))
    _opened[name] = engine
    return engine


def _is_lost(name: str) -> bool:
    return name in _opened and _opened[name].lost


def _verdict(name: str, checked: bool) -> Verdict:
    if checked:
        return verdict_on(name)
    gpu = GPUS[name].open()
    return Verdict(None, gpu.unified, gpu.maps_host_memory, gpu.driver_version, gpu.integrated)


@functools.cache
def _open_gpu(name: str, checked: bool) -> _C.Engine:
    remedy = 'Use engine="auto" or "cpu"; `python -m torch_unimem info` lists the engines.'
    if missing := GPUS[name].missing():
        raise RuntimeError(f"The {name} engine is absent: {missing}. {remedy}")
    verdict = _verdict(name, checked)
    if not verdict.failure:
        engine = GPUS[name].open()
        if engine.driver_version != verdict.driver_version:
            verdict = verdict_on(name, fresh=True)
    if verdict.failure:
        raise RuntimeError(f"The {name} engine failed its self-check: {verdict.failure}. {remedy}")
    return engine


def why_not_automatic(name: str) -> str | None:
    """Return why `engine="auto"` passes over a GPU engine, or None if it need not."""
    return _LOST.format(name) if _is_lost(name) else _obstacle(name, _self_check)


@functools.cache
def _obstacle(name: str, checked: bool) -> str | None:
    if missing := GPUS[name].missing():
        return missing
    verdict = _verdict(name, checked)
    if verdict.failure:
        return f"its self-check failed: {verdict.failure}"
    if not verdict.unified:
        return f'the GPU has memory of its own and no coherent link; engine="{name}" forces it'
    if not verdict.maps_host_memory:
        return f'the driver cannot map host memory; engine="{name}" forces it, with staged copies'
    try:
        open_engine(name)
    except RuntimeError as error:
        return str(error)
    return None


def resolve(name: str | None = None) -> str:
    """Return the engine that a value of the flag stands for. None is the current value."""
    with _lock:
        name = name or _selected
        if name != "auto":
            return "cpu" if _is_lost(name) else name
        return next((gpu for gpu in GPUS if not (_forked or why_not_automatic(gpu))), "cpu")


def _activate() -> None:
    with _lock:
        _C.set_active_engine(open_engine(resolve()))


def select(name: str) -> None:
    """Make an engine active. "auto" waits for the first op, so that the import starts no driver."""
    global _selected
    with _lock:
        if _is_lost(name):  # No error, since the end of a flags() block comes here too.
            warnings.warn(f"{_LOST.format(name)} Ops run on the cpu engine.", stacklevel=1)
        if name == "auto" and any(gpu.is_built() for gpu in GPUS.values()):
            _C.choose_engine_lazily(_activate)
        else:
            _C.set_active_engine(open_engine(resolve(name)))
        _selected = name


def set_self_check(on: bool) -> None:
    """Say whether an engine that is opened from now on must first pass its self-check."""
    global _self_check
    _self_check = on


def selected() -> str:
    """Return the flag's value."""
    return _selected
