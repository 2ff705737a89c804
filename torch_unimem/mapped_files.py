"""Keeps a checkpoint's old contents for the tensors that were moved out of its mapping.

Truncating a file takes its pages from every mapping, and the next read is a SIGBUS. So just before
such a file is opened for writing, an empty one takes its name. The old one lives on, unnamed.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch_unimem import _C

_mapped: set[tuple[int, int]] = set()
_listening = False


def _identity(path: Any) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino


def spare(path: Any) -> None:
    """Call it before truncating a file. It raises OSError if the file is in use and has to stay."""
    if not _mapped or (identity := _identity(path)) not in _mapped:
        return
    real = os.fsdecode(os.path.realpath(path))
    if not os.access(real, os.W_OK):
        return  # The caller's own attempt fails.
    try:
        descriptor, empty = tempfile.mkstemp(dir=os.path.dirname(real))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Tensors on unimem are mapped from {real}, and its folder has no room or permission "
            "for a new file in its place. Save to another path",
        ) from None
    os.close(descriptor)
    with contextlib.suppress(OSError):
        shutil.copymode(real, empty)
    last_name = os.stat(real).st_nlink == 1
    os.replace(empty, real)
    if last_name:
        _mapped.discard(identity)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
        spare(arguments[0])


@functools.lru_cache(1)
def _mapped_paths(name: bytes, *_: object) -> list[bytes]:
    """A relative name may be from before a change of folder. Linux knows the whole path."""
    maps = Path("/proc/self/maps")
    if os.path.isabs(name) or not maps.exists():
        return [name]
    paths = {line.split(maxsplit=5)[-1] for line in maps.read_bytes().splitlines()}
    return [name, *(path for path in paths if path.endswith(b"/" + os.path.basename(name)))]


def _on_move(name: bytes) -> None:
    global _listening
    _mapped.update(filter(None, map(_identity, _mapped_paths(name, _identity(name)))))
    if not _listening:
        _listening = True
        sys.addaudithook(_on_event)


_C.set_mapped_file_listener(_on_move)
