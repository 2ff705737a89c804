"""The process-wide flags."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_unimem import _C
from torch_unimem._base.locks import ProcessLock
from torch_unimem.engines import choice, native

_PREFIX = "TORCH_UNIMEM_"
BOOLEANS = {"0": False, "false": False, "no": False, "off": False}
BOOLEANS |= {"1": True, "true": True, "yes": True, "on": True}


@dataclass(frozen=True)
class _Flag:
    choices: tuple[Any, ...]  # The first is the default.
    apply: Callable[[Any], None]


def _enum_flag(kind: Any, apply: Callable[[Any], None]) -> _Flag:
    return _Flag(tuple(kind.__members__), lambda name: apply(kind.__members__[name]))


# Only the engine can fail to apply, so it comes before all but the flags that it depends on.
_FLAGS = {
    "self_check": _Flag((True, False), choice.set_self_check),
    "placement": _Flag(tuple(_C.Placement.__members__), choice.set_placement),
    "native_moves": _Flag((False, True), native.set_native_moves),
    "engine": _Flag(choice.NAMES, choice.select),
    "transfer": _enum_flag(_C.Transfer, _C.set_transfer),
    "pages": _enum_flag(_C.PagePolicy, _C.set_pages),
    "strict_devices": _Flag((False, True), _C.set_strict_devices),
    "random": _enum_flag(_C.Random, _C.set_random),
}

_values = {name: flag.choices[0] for name, flag in _FLAGS.items()}
_to_restore: dict[object, dict[str, Any]] = {}  # By each open flags() block, the earliest first.
_lock = ProcessLock()
# Why the environment's flags could not be set. Only our own commands go on then, to say so.
refused: str | None = None


def _check(name: str, value: object, source: str) -> None:
    if name not in _FLAGS:
        raise TypeError(f"Unknown unimem flag {name!r}. The flags are: {', '.join(_FLAGS)}.")
    choices = _FLAGS[name].choices
    if not isinstance(value, type(choices[-1])) or value not in choices:
        valid = ", ".join(map(repr, choices))
        raise ValueError(f"Invalid value {value!r} for {source}. The choices are: {valid}.")


def get_flags() -> dict[str, Any]:
    """Return every flag's current value."""
    with _lock:
        return dict(_values)


def set_flags(**values: Any) -> None:
    """Set flags for the whole process. If any name or value is invalid, none is set."""
    for name, value in values.items():
        _check(name, value, f"the unimem flag {name!r}")
    with _lock:
        try:
            for name, flag in _FLAGS.items():
                if name in values:
                    flag.apply(values[name])
        except BaseException:
            for name in ("self_check", "placement", "native_moves"):
                _FLAGS[name].apply(_values[name])
            raise
        _values.update(values)


@contextlib.contextmanager
def flags(**values: Any) -> Iterator[None]:
    """Set flags for the whole process, every thread included, until the block ends."""
    block = object()
    with _lock:
        before = get_flags()
        set_flags(**values)
        _to_restore[block] = {name: before[name] for name in values}
    try:
        yield
    finally:
        with _lock:
            # Blocks in two threads may end in any order. A later one takes over what it hides.
            blocks = list(_to_restore)
            ours = _to_restore.pop(block)
            for later in map(_to_restore.__getitem__, blocks[blocks.index(block) + 1 :]):
                later |= {name: ours.pop(name) for name in later.keys() & ours.keys()}
            set_flags(**ours)


def _is_our_command() -> bool:
    started = os.path.basename(sys.argv[0]) if sys.argv else ""
    return started == "torch-unimem" or (started == "-m" and "torch_unimem" in sys.orig_argv)


def load_environment() -> None:
    """Take each flag from `TORCH_UNIMEM_<NAME>`, where that is set and not empty."""
    global refused
    try:
        _load_environment()
    except (RuntimeError, ValueError) as error:
        if not _is_our_command():
            raise
        refused = str(error)
        set_flags(**get_flags())


def _load_environment() -> None:
    values = get_flags()
    for name, flag in _FLAGS.items():
        variable = _PREFIX + name.upper()
        if text := os.environ.get(variable, "").strip().lower():
            values[name] = BOOLEANS.get(text, text) if isinstance(flag.choices[0], bool) else text
            _check(name, values[name], variable)
    set_flags(**values)
