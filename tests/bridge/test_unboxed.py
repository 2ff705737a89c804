"""The ops that skip the boxed bridge keep its rules. test_op_db.py has their values."""

import pytest
import torch
from helpers import U, assert_same, data
from torch.utils._python_dispatch import TorchDispatchMode

from torch_unimem import SharedWriteWarning, audit
from torch_unimem.bench.probes.small_ops import BOXED, small_op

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


def test_a_tensor_may_be_several_operands():
    u = data(3, 3).to(U, copy=True)
    assert u.addcmul_(u, u) is u
    assert_same(u, data(3, 3).addcmul_(data(3, 3), data(3, 3)))
    assert torch.mul(u, u, out=u) is u
    assert_same(torch.cat((u, u)), data(3, 3).addcmul(data(3, 3), data(3, 3)).square().repeat(2, 1))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("before", [(0,), (2,), (4, 3), (40,)])
@pytest.mark.parametrize("op", [torch.add, lambda a, b, out: torch.cumsum(a, 0, out=out)])
def test_an_out_is_resized_and_its_views_follow(op, before):
    results = []
    for device in (U, "cpu"):
        out = torch.zeros(before, device=device)
        view = out.view(-1)
        a, b = (data(3, 4, seed=seed).to(device) for seed in (0, 1))
        assert op(a, b, out=out) is out
        results.append((out, view, out.untyped_storage().nbytes()))
    (out, view, nbytes), expected = results
    assert_same(out, expected[0])
    assert_same(view, expected[1])
    assert nbytes == expected[2]


@pytest.mark.parametrize(
    "key",
    [
        lambda i: (i, i),
        lambda i: (slice(None), i),
        lambda i: (i, slice(None), i.flip(0)),
        lambda i: (i > 0, i.cpu()[:2]),
    ],
)
def test_a_list_of_indices_may_have_gaps_repeats_and_cpu_tensors(key):
    x, i = data(3, 3, 3), torch.tensor([2, 0, 1])
    u, on_device = x.to(U, copy=True), key(i.to(U))
    assert_same(u[on_device], x[key(i)])
    u[on_device], x[key(i)] = torch.tensor(7.0, device=U), 7
    assert_same(u, x)


def test_a_view_of_an_operand_outlives_the_call_and_shares_its_storage():
    u = data(6).to(U, copy=True)
    view = torch.ops.aten._unsafe_view(u, (2, 3))
    u.flip(0)
    assert view.untyped_storage() is u.untyped_storage()
    del u
    assert_same(view, data(6).view(2, 3))


def is_unboxed(op):
    """torch infers a schema from an unboxed kernel, and none from a boxed one."""
    lines = torch._C._dispatch_dump(op).splitlines()
    return any(line.startswith("PrivateUse1:") and "(none)" not in line for line in lines)


class Overloads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", BOXED)
def test_the_benchmarks_boxed_ops_are_boxed(name):
    call = small_op(U, name)
    with Overloads() as overloads:
        call()
    assert not is_unboxed(overloads.seen[-1])
    assert is_unboxed("aten::add.out")


def test_a_tensor_that_is_written_twice_is_not_taken_for_one_that_the_host_wrote(recwarn):
    x, expected = torch.zeros(4), torch.zeros(4)
    u = x.to(U)
    for both in (u, expected):
        torch.ops.aten.log_sigmoid_forward.output(torch.ones_like(both), output=both, buffer=both)
    recwarn.clear()
    assert_same(u + 1, expected + 1)
    assert not recwarn


@pytest.mark.parametrize("device", [None, "cpu", U])
def test_a_random_op_draws_from_the_generator_that_it_is_given(device):
    torch.manual_seed(1 if device else 2)
    generator = device and torch.Generator(device).manual_seed(2)
    drawn = torch.empty(20, device=U).normal_(generator=generator)
    assert_same(drawn, torch.empty(20).normal_(generator=torch.Generator().manual_seed(2)))
