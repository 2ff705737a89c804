"""What only the late engine's kinds do. test_engines.py runs these with `-p late_engine`."""

import os

import pytest
import torch
from helpers import U, assert_same, data

from torch_unimem import audit, lend

KIND = os.environ.get("LATE_ENGINE", "buffers")


@pytest.mark.skipif(KIND != "buffers", reason="only this kind lacks a dtype")
def test_a_dtype_that_the_engine_lacks_costs_no_copy():
    u = data(300).double().to(U)
    with audit(forbid_copies=True) as report:
        result = u * 2
    assert report.fallbacks == {("aten::mul", "the engine lacks float64"): 1}
    assert_same(result, data(300).double() * 2)
    with pytest.raises(TypeError, match="lacks Double"), lend(u):
        pass


@pytest.mark.skipif(KIND != "refusing", reason="only this kind stages")
def test_memory_that_cannot_be_mapped_is_staged_and_counted():
    x = data(300)
    u = torch.unimem.share(x)
    with audit() as report:
        u.mul_(2)
    assert (report.launches, report.copies, report.copied_bytes) == (1, 2, 2400)
    assert torch.equal(x, data(300) * 2)
    with pytest.raises(RuntimeError, match="staged for the engine"), audit(forbid_copies=True):
        u.mul_(2)
    assert torch.equal(x, data(300) * 2)


def test_a_result_that_the_kernel_allocates_is_adopted_or_counted():
    u = data(30, 10).to(U)
    with audit() as report:
        result = u.flip(0)
    assert_same(result + 1, data(30, 10).flip(0) + 1)
    reasons = [record.reason for record in report.records]
    assert ("result born in the engine's own memory" in reasons) == (KIND != "buffers")


@pytest.mark.skipif(KIND != "buffers", reason="only this kind adopts")
def test_adopted_results_cost_no_copy_and_no_wait():
    u = data(2**20).to(U)
    with audit(forbid_copies=True) as report:
        for _ in range(80):  # More bytes than the queue would keep.
            u = u * 1
    assert (report.launches, report.waits, report.fallbacks) == (80, 0, {})
    assert_same(u, data(2**20))
