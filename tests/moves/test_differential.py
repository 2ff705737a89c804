"""Seeded random programs give the same under the default as under transfer="copy"."""

import ctypes
import gc
import sys

import pytest
import torch
from helpers import U
from random_programs import BASIC, ROWS, WIDE, Program, assert_alike, groups_of_one, seeds

from torch_unimem import audit, flags


def under(transfer, program, *observe):
    with flags(transfer=transfer), audit() as report:
        return program.play(*observe), report


@pytest.mark.parametrize("kinds", [BASIC, WIDE], ids=["basic", "wide"])
@pytest.mark.parametrize("half", [0, 1])
def test_values_metadata_and_errors_are_a_copys(kinds, half):
    retags, played = 0, seeds(400)[half::2]
    with groups_of_one("gloo") as groups:
        for seed in played:
            lazy, report = under("cow", Program(seed, U, kinds, groups))
            eager, _ = under("copy", Program(seed, U, kinds, groups))
            assert_alike(lazy, eager, seed)
            retags += report.retags
    assert retags > 2 * len(played)


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def bytes_in_use(_):
    """Those of malloc, and of the pool whoever holds them."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    blocks = (block for segment in torch.unimem.memory_snapshot() for block in segment["blocks"])
    pool = sum(block["requested_size"] for block in blocks)
    return info.field4 + info.field7 + pool - torch.unimem.memory_adopted()


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc's malloc")
def test_no_program_copies_more_or_has_a_higher_peak():
    width = 2**13
    row = width * 8

    def cost(transfer, seed):
        gc.collect(0)
        start = bytes_in_use(None)
        program, report = under(transfer, Program(seed, U, BASIC, width=width), bytes_in_use)
        return max(n for n in program.seen if isinstance(n, int)) - start, report.copied_bytes

    cost("cow", 0), cost("copy", 0)
    saved = 0
    for seed in range(150):
        (peak, copied), (eager_peak, eager_copied) = cost("cow", seed), cost("copy", seed)
        assert peak <= eager_peak + row, seed
        assert copied <= eager_copied, seed
        saved += eager_peak - peak
    assert saved > 150 * ROWS * row
