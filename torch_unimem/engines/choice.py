"""Turns the `engine` flag into an active engine."""

import os
import warnings

from torch_unimem import _C
from torch_unimem._base.call_site import user_frame
from torch_unimem._base.locks import ProcessLock
from torch_unimem.engines.admission import admit
from torch_unimem.engines.gpus import GPUS, Obstacle

NAMES = ("auto", "cpu", *GPUS)
_LOST = "The {} engine failed earlier, and cannot run again in this process."
_INFO = "`python -m torch_unimem info` lists the engines."

# By name, whether the user named it, whether it was checked, and whether results may be on it.
_outcomes: dict[tuple[str, bool, bool, bool], _C.Engine | Obstacle] = {}
_opened: dict[str, _C.Engine] = {}  # A process keeps to one GPU of each kind.
_warned: set[Obstacle] = set()
_lock = ProcessLock()
_selected = "auto"
_forked = False
self_check = True
placement = "auto"
native_moves = False


def _after_fork() -> None:
    global _selected, _forked
    _selected, _forked = "cpu", True


os.register_at_fork(after_in_child=_after_fork)


def _outcome(name: str, named: bool, device_index: int = -1) -> _C.Engine | Obstacle:
    with _lock:
        key = name, named, self_check, placement == "auto"
        if key not in _outcomes:
            _outcomes[key] = admit(*key, device_index)
        found = _outcomes[key]
        if not isinstance(found, Obstacle):
            return _opened.setdefault(name, found)
        return _outcomes.pop(key) if named else found  # Who names an engine may try again.


def open_engine(name: str, device_index: int = -1) -> _C.Engine | None:
    """Return an engine that may be used, or None for the cpu engine."""
    if name == "cpu":
        return None
    if _forked:
        raise RuntimeError(
            f'The {name} engine cannot run in a forked child. Use the "spawn" start method.'
        )
    found = _outcome(name, True, device_index)
    if isinstance(found, Obstacle):
        problem = "is absent" if found.expected else f"failed ({found.step})"
        raise RuntimeError(
            f"The {name} engine {problem}: {found.words}. {found.remedy}. "
            f'Or use engine="auto" or "cpu"; {_INFO}'
        )
    if found.lost:
        raise RuntimeError(_LOST.format(name))
    return found


def _is_lost(name: str) -> bool:
    return name in _opened and _opened[name].lost


def why_not_automatic(name: str, device_index: int = -1) -> Obstacle | None:
    """Return why `engine="auto"` passes over a GPU engine, or None if it need not."""
    if _is_lost(name):
        return Obstacle("an earlier op", _LOST.format(name), "Start a new process", expected=True)
    found = _outcome(name, False, device_index)
    return found if isinstance(found, Obstacle) else None


def resolve(name: str | None = None, device_index: int = -1) -> str:
    """Return the engine that a value of the flag stands for. None is the current value."""
    with _lock:
        name = name or _selected
        if name != "auto":
            return "cpu" if _is_lost(name) else name
        usable = (gpu for gpu in GPUS if not (_forked or why_not_automatic(gpu, device_index)))
        return next(usable, "cpu")


def likely() -> str:
    """Return the engine that the first op will try first, without choosing a GPU."""
    if _selected != "auto" or _C.chosen_engine():
        return resolve()
    return next((name for name, gpu in GPUS.items() if not gpu.missing()), "cpu")


def is_meant() -> bool:
    """Return whether a program that is redirected from CUDA computes, or is to, on that GPU."""
    known = _C.is_engine_meant()
    return likely() == "cuda" if known is None else known


def _warn_of_unused_gpus() -> None:
    for name in GPUS:
        obstacle = why_not_automatic(name)
        if obstacle and not obstacle.expected and obstacle not in _warned:
            _warned.add(obstacle)
            warnings.warn(
                f"unimem computes on the CPU, and not on the {name} engine ({obstacle.step}): "
                f"{obstacle.words}. {obstacle.remedy}. TORCH_UNIMEM_ENGINE=cpu silences this.",
                stacklevel=user_frame()[1],
            )


def _activate(device_index: int) -> None:
    with _lock:
        name = resolve(device_index=device_index)
        _C.set_active_engine(open_engine(name, device_index))
        if name == "cpu" and _selected == "auto" and not _forked:
            _warn_of_unused_gpus()


def _has_a_choice(name: str) -> bool:
    if name == "auto":
        return any(gpu.is_built() for gpu in GPUS.values())
    return (
        name != "cpu"
        and name not in _opened
        and not _forked
        and (native_moves or GPUS[name].count() > 1)
    )


def select(name: str) -> None:
    """Make an engine active.

    A choice among GPUs waits for the first op, so that the import starts no driver, and the program
    can first set its device. So does any choice beside native moves, which leave the process stock.
    """
    global _selected
    with _lock:
        if _is_lost(name):  # No error, since the end of a flags() block comes here too.
            warnings.warn(f"{_LOST.format(name)} Ops run on the cpu engine.", stacklevel=1)
        if _has_a_choice(name):
            _C.choose_engine_lazily(_activate)
        else:
            _C.set_active_engine(open_engine(resolve(name)))
        _selected = name


def set_self_check(on: bool) -> None:
    """Say whether an engine that is opened from now on must first pass its self-check."""
    global self_check
    self_check = on


def set_placement(name: str) -> None:
    """Say whether a GPU with memory of its own uses it."""
    global placement
    placement = name
    _C.set_placement(_C.Placement.__members__[name])


def selected() -> str:
    """Return the flag's value."""
    return _selected
