"""Importing this puts doubles/late_engine.cpp in the cuda engine's place.

LATE_ENGINE names its kind, and LATE_ENGINE_AS another engine's place. With TORCH_UNIMEM_ENGINE
empty, every op then runs on it.
"""

import ctypes
import dataclasses
import functools
import os
import sysconfig

from native import DOUBLES, library, torch_flags

from torch_unimem import set_flags
from torch_unimem.engines import gpus

KINDS = ("buffers", "refusing")
FLAGS = [*torch_flags(), f"-isystem{sysconfig.get_path('include')}"]
LIBRARY = ctypes.PyDLL(library("late", [DOUBLES / "late_engine.cpp"], FLAGS))
LIBRARY.late_engine_open.restype = ctypes.py_object


opened = []  # The GPUs that this process has opened.
limits = []  # Those that its allocator has been given.


@functools.cache
def late_engine(index):
    kind = KINDS.index(os.environ.get("LATE_ENGINE", "buffers"))
    discrete = str(index) in os.environ.get("LATE_ENGINE_DISCRETE", "")
    return LIBRARY.late_engine_open(kind, not discrete)


name = os.environ.get("LATE_ENGINE_AS", "cuda")
gpus.GPUS[name] = dataclasses.replace(
    gpus.GPUS[name],
    is_built=lambda: True,
    count=lambda: int(os.environ.get("LATE_ENGINE_COUNT", 1)),
    survey=lambda index: late_engine(index).facts,
    open=lambda index: opened.append(index) or late_engine(index),
    limit_results=limits.append,
    name_of=lambda _: "Late",
)
if not os.environ.get("TORCH_UNIMEM_ENGINE"):
    set_flags(engine=name, self_check=False)  # That has tests of its own.
