"""Autograd across the move."""

import threading

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import U, assert_same, data, run_script
from torch.utils.checkpoint import checkpoint

from torch_unimem import audit, flags, shares_memory
from torch_unimem.cli.bench.probes.timing import stock_gpus

TRANSFERS = ["share", "cow", "copy"]


def leaf(*shape, seed=0, dtype=torch.float32):
    return data(*shape, seed=seed, dtype=dtype).requires_grad_()


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_gradcheck_through_a_round_trip(transfer):
    def function(x):
        return (x.t().to(U).sin()[1:] * x.to(U).sum()).cpu().exp()

    x = leaf(3, 2, dtype=torch.float64)
    with flags(transfer=transfer):
        assert torch.autograd.gradcheck(
            function,
            x,
            check_forward_ad=True,
            check_batched_grad=True,
            check_batched_forward_grad=True,
        )
        assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("transfer", ["cow", "share"])
def test_a_move_that_records_a_gradient_is_a_lazy_copy_in_any_mode(transfer):
    x = leaf(3)
    with flags(transfer=transfer):
        u = x.to(U)
    assert (u._base, u.grad_fn.name()) == (None, "ToCopyBackward0")
    assert shares_memory(u, x)
    u.add_(1)
    assert_same(x, data(3), device="cpu")
    with torch.no_grad():
        assert not x.to(U).requires_grad


def write_moved(host, moved):
    moved.mul_(3)


def write_source(host, moved):
    host.mul_(3)


def write_view_of_moved(host, moved):
    moved[1:].sin_()


def write_moved_back(host, moved):
    moved.to("cpu", copy=moved.is_cpu)[:, 1].exp_()


@pytest.mark.parametrize(
    "write", [write_moved, write_source, write_view_of_moved, write_moved_back]
)
def test_in_place_ops_on_either_side_give_the_gradients_of_a_copy(write):
    def gradients(device):
        x = leaf(3, 4)
        host = x * 2
        moved = host.to(device, copy=device == "cpu")
        write(host, moved)
        loss = (moved**3).sum().cpu() + (host**2).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)[0]

    for actual, expected in zip(gradients(U), gradients("cpu"), strict=True):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[1:], lambda t: t.t()[2], torch.diagonal])
@pytest.mark.parametrize("back", [False, True])
def test_in_place_ops_give_the_right_gradients_where_the_base_has_an_offset(part, back):
    def gradients(device):
        x = leaf(3, 4)
        base = data(5, 4, seed=1)[2:].detach().mul_(x)
        moved = base.to(device, copy=device == "cpu")
        part(moved.to("cpu", copy=moved.is_cpu) if back else moved).sin_()
        loss = (moved**3).sum().cpu() + (base**2).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)[0]

    for actual, expected in zip(gradients(U), gradients("cpu"), strict=True):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("part", [lambda t: t[:2].conj(), lambda t: t.real[1:3], torch.imag])
def test_in_place_ops_on_a_moved_complex_slice_give_the_right_gradients(part):
    def gradient(device):
        x = leaf(4)
        moved = torch.complex(data(5, seed=1), data(5, seed=2))[1:].to(device)
        part(moved.mul_(x.to(device))).mul_(3)
        moved.abs().sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(U), gradient("cpu"))


def test_a_parameter_that_a_hook_moves_does_not_become_a_gradient():
    weight, u = leaf(3), data(3, seed=1).to(U).requires_grad_()
    u.register_hook(torch.enable_grad()(lambda _: weight.to(U)))
    u.sum().backward()
    u.grad.zero_()
    assert_same(weight, data(3), device="cpu")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("sharing")
def test_a_checkpoints_second_forward_shares_as_its_first_did(reentrant):
    def gradient(device):
        def block(t):
            host, scale = t * 2, torch.ones(8)
            scale.to(device).add_(1)
            return host.sin() * scale

        x = leaf(8)
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        return x.grad

    assert_same(gradient(U), gradient("cpu"), device="cpu")


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_two_leaves_never_end_up_with_one_gradient(transfer):
    a, b = leaf(4), leaf(4, seed=1)
    with flags(transfer=transfer):
        for _ in range(2):
            ((a.to(U) + b.to(U)) * 2).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [4] * 4


def test_a_gradient_that_the_caller_holds_is_not_added_into():
    x, cotangent = leaf(4), torch.ones(4, device=U)
    for _ in range(3):
        x.to(U).backward(cotangent)
    assert (x.grad.tolist(), cotangent.tolist()) == ([3] * 4, [1] * 4)


def test_a_gradient_with_one_owner_crosses_without_a_copy():
    # A GPU sums in another order than the CPU, which whole numbers do not show.
    x, reference = (data(4, 4).round().requires_grad_() for _ in range(2))
    with audit(forbid_copies=True):
        (x.to(U).t() @ data(4, 4, seed=1).round().to(U)).square().sum().backward()
    (reference.t() @ data(4, 4, seed=1).round()).square().sum().backward()
    assert_same(x.grad, reference.grad, device="cpu")


@pytest.mark.usefixtures("sharing")
def test_a_host_write_to_a_saved_tensor_is_noticed():
    x, weight = data(3), leaf(3).detach().to(U).requires_grad_()
    loss = (x.to(U) * weight).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tangent_moves_with_its_tensor():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(data(3), data(3, seed=1))
        moved = dual.to(U).mul_(3)
        assert_same(forward_ad.unpack_dual(moved).tangent, data(3, seed=1) * 3)
        assert_same(forward_ad.unpack_dual(dual).tangent, data(3, seed=1), device="cpu")


def test_backward_runs_on_the_calling_thread():
    threads = []
    u = data(3).to(U).requires_grad_()
    doubled = u * 2
    doubled.register_hook(lambda _: threads.append(threading.current_thread()))
    doubled.sum().backward()
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def gradient(run):
        torch.manual_seed(3)
        x = data(64).to(U).requires_grad_()
        run(lambda t: torch.dropout(t.sin(), 0.3, True).square(), x).sum().backward()
        return x.grad

    replayed = gradient(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_same(replayed, gradient(lambda block, x: block(x)).cpu())


@pytest.mark.skipif(bool(stock_gpus()), reason="torch starts a thread for a GPU, and then refuses")
def test_backward_works_before_the_import_after_it_and_in_a_forked_child():
    report = run_script(
        """
        def gradient(device):
            x = torch.tensor([1.0, 4.0], device=device, requires_grad=True)
            x.square().sum().backward()
            return x.grad.tolist()

        found = [gradient("cpu")]
        import torch_unimem
        found.append(gradient("unimem"))
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(json.dumps([*found, gradient("cpu"), gradient("unimem")]), flush=True)
        os._exit(0)
        """,
        backend=False,
    )
    assert report == [[2, 8]] * 4
