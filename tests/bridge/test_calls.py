"""What a call does to its operands and results. test_op_db.py has their values."""

import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory

from torch_unimem import audit, shares_memory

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
def test_a_write_parts_copy_on_write_bytes(write):
    x = data(3)
    write(x.to(U), torch.ones(3, device=U))
    assert_same(x, data(3), device="cpu")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("op", ["native_batch_norm", "_native_batch_norm_legit"])
def test_batch_norm_parts_its_statistics_only_if_it_may_write_them(op, training):
    def normalize(device, mean):
        x, variance = data(4, 3).to(device), torch.ones(3, device=device)
        return getattr(torch, op)(x, None, None, mean, variance, training, 0.5, 1e-5)[0]

    source, expected = data(3), data(3)
    mean = source.to(U)
    torch.testing.assert_close(normalize(U, mean).cpu(), normalize("cpu", expected))
    assert shares_memory(mean, source) == (op == "native_batch_norm" and not training)
    torch.testing.assert_close(mean.cpu(), expected)
    assert_same(source, data(3), device="cpu")


@pytest.mark.parametrize(("start", "end"), [("cpu", U), (U, "cpu")])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_copy_between_devices_is_the_same_with_and_without_an_audit(start, end, shape):
    source = data(*shape).to(start, copy=True)
    plain, audited = (torch.zeros(2, 3, dtype=torch.double, device=end) for _ in range(2))
    assert plain.copy_(source) is plain
    with audit() as report:
        audited.copy_(source)
    assert report.copies == (start == U or shape != ())
    for copied in (plain, audited):
        assert copied._version == 1
        assert_same(copied, data(*shape).double().expand(2, 3), device=end)


def test_a_copy_between_the_two_sides_of_a_move_is_seen_to_overlap():
    torch.unimem.set_flags(transfer="share")
    x = data(4)
    for target, source in ((x, x.to(U)), (x.to(U), x)):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            target[1:].copy_(source[:-1])
    assert_same(x, data(4), device="cpu")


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


@pytest.mark.parametrize("device", [None, "cpu", U])
@pytest.mark.usefixtures("cpu_stream")
def test_a_random_op_draws_from_the_generator_that_it_is_given(device):
    torch.manual_seed(1 if device else 2)
    generator = device and torch.Generator(device).manual_seed(2)
    drawn = torch.empty(20, device=U).normal_(generator=generator)
    assert_same(drawn, torch.empty(20).normal_(generator=torch.Generator().manual_seed(2)))


def outcome(call, device):
    """What `call` returns or raises, and what it leaves in its operand."""
    x = data(4, 4).to(device, copy=True)
    try:
        result = call(x)
    except RuntimeError as error:
        return str(error), x
    return (result.storage_offset(), result.untyped_storage().nbytes(), result.tolist()), x


ON_ONE_STORAGE = {
    "rows": lambda x: x[0].add_(x[1]),
    "columns": lambda x: x[:, 0].mul_(x[:, 1]),
    "three": lambda x: torch.addcmul(x[0], x[1], x[2], out=x[3]),
    "itself by another view": lambda x: x.copy_(x.view(4, 4)),
    "overlapping": lambda x: x[1:].add_(x[:-1]),
    "an out that grows": lambda x: torch.cat((x[0], x[1], x[2]), out=x[3][:0]),
    "an out that grows over an operand": lambda x: torch.add(x[1:3], 1, out=x[0][:0]),
    "an out that is in the list": lambda x: torch.cat((x, x), out=x),
    "two outs": lambda x: torch.aminmax(x[:2], dim=0, out=(x[2], x[3]))[1],
    "a dropped alias": lambda x: x[0].masked_scatter_(x[1] > 0, x[2]),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("call", ON_ONE_STORAGE.values(), ids=ON_ONE_STORAGE)
def test_views_of_one_storage_are_written_or_refused_as_on_the_cpu(call):
    with torch.unimem.flags(engine="cpu"):
        for _ in range(2):  # The second call gets the aliases that the first gave back.
            (actual, u), (expected, x) = outcome(call, U), outcome(call, "cpu")
            assert (actual, u.shape) == (expected, x.shape)
            assert_same(u[:4], x[:4])  # A refused op may have added rows that it did not fill.
            assert_same(u[0] - data(4).to(U), x[0] - data(4))


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered")
def test_a_view_that_a_kernel_keeps_beside_a_written_one_stays_valid():
    kept = []
    with torch.unimem.flags(engine="cpu"), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("hypot_", lambda a, b: kept.append(b) or a, "CPU")
        u = data(2, 1000).to(U, copy=True)
        u[0].hypot_(u[1])
    del u
    _filler = [t + 0 for t in overwrite_freed_memory(2000)]
    assert_same(kept[0], data(2, 1000)[1], device="cpu")


def test_a_cpu_scalar_is_read_and_gets_its_gradient():
    u, scalar = data(3).to(U), torch.tensor(2.0)
    assert_same(scalar - u, 2 - data(3))
    (u * scalar.requires_grad_()).sum().backward()
    assert_same(scalar.grad, data(3).sum(), device="cpu")


def test_a_cpu_scalar_on_the_written_bytes_is_seen_to_overlap():
    torch.unimem.set_flags(transfer="share", engine="cpu")
    x = data(3)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        x.to(U).add_(x[1])


@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view, lambda x: x.conj().imag])
def test_a_lazy_conjugate_or_negative_is_read_and_written_through(lazy):
    x = data(3, 3, dtype=torch.cfloat) * (1 + 2j)
    u = x.to(U, copy=True)
    assert_same(lazy(u).clone(), lazy(x).clone())
    assert_same(lazy(u) @ lazy(u), lazy(x) @ lazy(x))
    for both in (u, x):
        lazy(both).copy_(torch.ones(3, device=both.device))
    assert_same(u + 0, x + 0)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_an_alias_has_its_operands_layout_whatever_it_had_before(order):
    for shape in [(2, 3, 4, 5), (2, 1, 2, 1, 2, 2, 2), (2, 3, 4, 5), (7,)]:
        x = data(*shape).contiguous(memory_format=order) if len(shape) == 4 else data(*shape)
        for view in (lambda t: t, lambda t: t[1:].transpose(0, -1)):
            actual, expected = view(x.to(U, copy=True)).flip(0), view(x).flip(0)
            assert actual.stride() == expected.stride()
            assert_same(actual, expected)


def test_an_out_whose_conjugate_bit_the_kernel_flips_still_takes_part_in_autograd():
    results = []
    for device in (U, "cpu"):
        a = (data(4, 4, dtype=torch.cfloat) * (1 + 2j)).to(device, copy=True)
        out, weight = torch.empty_like(a), torch.ones(4, device=device, requires_grad=True)
        torch.linalg.lu_solve(*torch.linalg.lu_factor(a), a.mT.clone(), left=False, out=out)
        assert not out.is_inference()
        (out * weight).abs().sum().backward()
        results.append((out.is_conj(), weight.grad.cpu()))
    torch.testing.assert_close(*results)
