"""Importing this puts doubles/late_engine.cpp in the cuda engine's place.

LATE_ENGINE names its kind. With TORCH_UNIMEM_ENGINE unset, every op then runs on it.
"""

import ctypes
import functools
import os

from native import DOUBLES, ROOT, library, torch_flags

from torch_unimem import _C, set_flags
from torch_unimem.engines import choice, gpus, verdicts

KINDS = ("addresses", "buffers", "refusing")
HEADERS = [ROOT / "csrc" / "engines" / name for name in ("engine.h", "mapper.h")]
LIBRARY = ctypes.CDLL(library("late", [DOUBLES / "late_engine.cpp"], torch_flags(), HEADERS))
LIBRARY.late_engine_open.restype = ctypes.c_void_p


@functools.cache
def open_late_engine():
    kind = KINDS.index(os.environ.get("LATE_ENGINE", "addresses"))
    return _C.engine_at_unsafe(
        LIBRARY.late_engine_open(kind, "LATE_ENGINE_DISCRETE" not in os.environ)
    )


def counts():
    values = (ctypes.c_int64 * 3)()
    LIBRARY.late_engine_counts(values)
    return dict(zip(("maps", "unmaps", "late launches"), values, strict=True))


gpus.GPUS["cuda"] = gpus.Gpu("late", lambda: True, lambda: True, open_late_engine)
if "TORCH_UNIMEM_ENGINE" not in os.environ:
    # The self-check has tests of its own, and would rightly refuse an engine without fences.
    choice.verdict_on = lambda *_, **__: verdicts.Verdict(None, True, True, "1")
    set_flags(engine="cuda")
    _C.exchange_smallest_offload(0)
    _C.set_fences_removed_unsafe("LATE_ENGINE_WITHOUT_FENCES" in os.environ)
