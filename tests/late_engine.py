"""Importing this puts doubles/late_engine.cpp in the cuda engine's place.

LATE_ENGINE names its kind, and LATE_ENGINE_AS another engine's place. With TORCH_UNIMEM_ENGINE
empty, every op then runs on it.
"""

import ctypes
import dataclasses
import functools
import os

from native import DOUBLES, ROOT, library, torch_flags

from torch_unimem import _C, set_flags
from torch_unimem.engines import gpus

KINDS = ("buffers", "refusing")
HEADERS = [ROOT / "csrc" / "engines" / name for name in ("engine.h", "mapper.h")]
LIBRARY = ctypes.CDLL(library("late", [DOUBLES / "late_engine.cpp"], torch_flags(), HEADERS))
LIBRARY.late_engine_open.restype = ctypes.c_void_p


opened = []  # The GPUs that this process has opened.


@functools.cache
def late_engine(index):
    kind = KINDS.index(os.environ.get("LATE_ENGINE", "buffers"))
    discrete = str(index) in os.environ.get("LATE_ENGINE_DISCRETE", "")
    return _C.engine_at_unsafe(LIBRARY.late_engine_open(kind, not discrete))


name = os.environ.get("LATE_ENGINE_AS", "cuda")
gpus.GPUS[name] = dataclasses.replace(
    gpus.GPUS[name],
    is_built=lambda: True,
    count=lambda: int(os.environ.get("LATE_ENGINE_COUNT", 1)),
    survey=lambda index: late_engine(index).facts,
    open=lambda index: opened.append(index) or late_engine(index),
    name_of=lambda _: "Late",
)
if not os.environ.get("TORCH_UNIMEM_ENGINE"):
    set_flags(engine=name, self_check=False)  # That has tests of its own.
