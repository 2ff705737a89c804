"""Contract clauses 3, 5 and 6: ops give the CPU's result, in place, and take CPU operands."""

import pytest
import torch
from helpers import U, assert_same, data

from torch_unimem import audit, flags, shares_memory


def test_a_cpu_operand_gives_a_device_result_without_a_copy():
    u, x = data(3, 3).to(U), data(3, 3, seed=1)
    with audit(forbid_copies=True):
        results = [u + x, x - u, x @ u, torch.cat([x, u]), x[torch.tensor([2, 0], device=U)]]
    a, b = data(3, 3), data(3, 3, seed=1)
    expected = [a + b, b - a, b @ a, torch.cat([b, a]), b[[2, 0]]]
    for result, reference in zip(results, expected, strict=True):
        assert_same(result, reference)


def test_a_written_cpu_operand_stays_on_the_cpu():
    x, u = torch.zeros(3), data(3).to(U)
    assert x.copy_(u) is x
    assert x.add_(u) is x
    assert_same(x, data(3) * 2, device="cpu")


def test_a_cpu_operand_that_needs_a_gradient_is_refused():
    u, x = data(3).to(U), data(3, seed=1).requires_grad_()
    for call in (
        lambda: u * x,
        lambda: u.mul_(x),
        lambda: data(3).add_(u.clone().requires_grad_()),
    ):
        with pytest.raises(RuntimeError, match=r'needs a gradient.*\.to\("unimem"\)'):
            call()
    assert_same(u, data(3))
    assert_same(u < x, data(3) < data(3, seed=1))
    with torch.no_grad():
        assert_same(u * x, data(3) * data(3, seed=1))


def test_a_cpu_scalar_gets_its_gradient():
    scale = torch.tensor(2.0, requires_grad=True)
    (data(3).to(U) * scale).sum().backward()
    assert_same(scale.grad, data(3).sum(), device="cpu")


def test_strict_devices_refuses_what_other_devices_refuse():
    u, x = data(3).to(U), data(3, seed=1)
    with flags(strict_devices=True):
        for call in (
            lambda: u + x,
            lambda: u.add_(x),
            lambda: torch.cat([u, x]),
            lambda: x.add_(u),
        ):
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                call()
        assert_same(u * torch.tensor(2.0) + 1, data(3) * 2 + 1)
        assert_same(u[torch.tensor([2, 0])], data(3)[[2, 0]])
        assert_same(u.copy_(x), data(3, seed=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, u: u.add_(x.t()),
        lambda x, u: x.add_(u.t()),
        lambda x, u: u.add_(x.to(U).t()),
        lambda x, u: u.cpu().add_(u.cpu().t()),
        lambda x, u: (born := u + 0).add_(born.t()),
    ],
)
@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.usefixtures("sharing")
def test_overlapping_operands_are_refused_as_on_the_cpu(call, shared_memory):
    x = data(4, 4).share_memory_() if shared_memory else data(4, 4)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        call(x, x.to(U))


def test_an_empty_out_grows():
    out, positions = torch.empty(0, device=U), torch.empty(0, dtype=torch.int64, device=U)
    u = data(3, 5).to(U)
    assert torch.abs(u, out=out) is out
    torch.nonzero(u > 0, out=positions)
    assert_same(out, data(3, 5).abs())
    assert_same(positions, torch.nonzero(data(3, 5) > 0))


def test_changes_flow_back_when_the_kernel_throws():
    def grow_then_fail(out):
        out.resize_(1000).fill_(2)
        raise ValueError("half-way")

    library = torch.library.Library("unimem_throw", "DEF")
    library.define("grow(Tensor(a!) out) -> ()")
    library.impl("grow", grow_then_fail, "CPU")
    out = torch.zeros(2, device=U)
    with pytest.raises(ValueError, match="half-way"):
        torch.ops.unimem_throw.grow(out)
    assert_same(out, torch.full((1000,), 2.0))


def test_a_result_that_views_an_operand_views_its_storage():
    library = torch.library.Library("unimem_view", "DEF")
    library.define("tail(Tensor(a) x) -> Tensor(a)")
    library.impl("tail", lambda x: x[1:], "CPU")
    u = torch.zeros(3, device=U)
    tail = torch.ops.unimem_view.tail(u)
    tail.add_(1)
    assert tail.untyped_storage() is u.untyped_storage()
    assert_same(u, torch.tensor([0.0, 1, 1]))


def test_ten_thousand_operands():
    rows = [row.to(U) for row in data(10_000, 2)]
    assert_same(torch.stack(rows + rows[:3]), torch.cat([data(10_000, 2), data(10_000, 2)[:3]]))


def test_strided_writes_land_in_their_cells_only():
    u, x = data(5, 6).to(U), data(5, 6)
    for grid in (u, x):
        grid[1::2, 3] = torch.tensor([7.0, 8.0])
        grid.t()[:2, 2:] = data(4, 3, seed=1)[::2]
        grid[:, torch.tensor([5, 4], device=grid.device)] = 1
    assert_same(u, x)


def test_offsets_beyond_32_bits():
    stride = 2**31 + 64
    u = torch.empty(2 * stride + 1, dtype=torch.uint8).to(U)  # Only three pages are touched.
    u[128] = 0  # Where the last write would land if its offset wrapped.
    u[::stride] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    assert [u[i].item() for i in (0, stride, 2 * stride, 128)] == [1, 2, 3, 0]


def test_a_zero_tensor_gradient_survives():
    u = data(3).to(U).requires_grad_()
    u.sgn().sum().backward()
    assert_same(u.grad, torch.zeros(3))


def test_wrapped_numbers_do_not_promote():
    assert (data(3).to(U).half().sum() * 2.5).dtype == torch.float16


def test_set_takes_over_another_tensors_storage():
    source, u = data(6).to(U), torch.empty(0, device=U)
    u.set_(source.untyped_storage(), 2, (2,), (2,))
    assert shares_memory(u, source)
    assert_same(u, data(6)[2::2])


@pytest.mark.usefixtures("sharing")
def test_a_cpu_op_sees_that_a_source_and_its_round_trip_overlap():
    x = data(4, 4)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        x.add_(x.to(U).cpu().t())
