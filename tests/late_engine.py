"""Importing this puts doubles/late_engine.cpp in the cuda engine's place.

LATE_ENGINE names its kind. With TORCH_UNIMEM_ENGINE unset, every op then runs on it.
"""

import ctypes
import functools
import os

from native import DOUBLES, ROOT, library, torch_flags

from torch_unimem import _C, set_flags
from torch_unimem.engines import gpus

KINDS = ("buffers", "refusing")
HEADERS = [ROOT / "csrc" / "engines" / name for name in ("engine.h", "mapper.h")]
LIBRARY = ctypes.CDLL(library("late", [DOUBLES / "late_engine.cpp"], torch_flags(), HEADERS))
LIBRARY.late_engine_open.restype = ctypes.c_void_p


@functools.cache
def open_late_engine():
    kind = KINDS.index(os.environ.get("LATE_ENGINE", "buffers"))
    return _C.engine_at_unsafe(
        LIBRARY.late_engine_open(kind, "LATE_ENGINE_DISCRETE" not in os.environ)
    )


gpus.GPUS["cuda"] = gpus.Gpu("late", lambda: True, lambda: True, open_late_engine, lambda _: "Late")
if "TORCH_UNIMEM_ENGINE" not in os.environ:
    set_flags(engine="cuda", self_check=False)  # That has tests of its own.
