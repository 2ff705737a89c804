"""The ops that skip the boxed bridge keep its rules. test_op_db.py has their values."""

import pytest
import torch
from helpers import U, assert_same, data

from torch_unimem import SharedWriteWarning, audit

WRITES = {
    "add_": lambda t, other: t.add_(other),
    "copy_": lambda t, other: t.copy_(other),
    "atan2_": lambda t, other: t.atan2_(other),
    "addcdiv_": lambda t, other: t.addcdiv_(other, other),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@each_write
def test_a_write_returns_its_operand_and_moves_its_version_on_once(write):
    u = data(3, 3).to(U)
    with audit(forbid_copies=True) as report:
        assert write(u, data(3, 3, seed=1).to(U)) is u
    assert (u._version, report.cpu_ops) == (1, 1)
    assert_same(u, write(data(3, 3), data(3, 3, seed=1)))


@each_write
@pytest.mark.parametrize("two_moves", [False, True])
def test_operands_that_overlap_are_refused_as_on_the_cpu(write, two_moves):
    torch.unimem.set_flags(transfer="share")
    x = data(4)
    u = x.to(U)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        write(u[1:], (x.to(U) if two_moves else u)[:-1])
    assert_same(u, data(4))


@each_write
def test_a_write_that_the_source_sees_warns(write):
    x = data(3)
    with pytest.warns(SharedWriteWarning, match="its source"):
        write(x.to(U), torch.ones(3, device=U))


@each_write
def test_a_write_parts_copy_on_write_bytes(write, cow):
    x = data(3)
    write(x.to(U), torch.ones(3, device=U))
    assert_same(x, data(3), device="cpu")


def test_each_of_several_results_is_the_devices_own():
    for actual, expected in zip(data(3, 4).to(U).sort(), data(3, 4).sort(), strict=True):
        assert actual.untyped_storage().device.type == U
        assert not actual.is_inference()
        assert_same(actual, expected)
