"""A compiled extension's functions are lent their tensors, on any engine."""

import sys

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run_script
from native import extension

from torch_unimem import audit, flags
from torch_unimem.engines.lending import engines_device


@pytest.fixture
def module():
    found = extension("lent_extension")
    found.want_cuda(engines_device().type == "cuda")
    return found


def test_a_function_that_checks_the_device_takes_ours(module):
    a, b = data(9).to(U) + 0, data(9, seed=1).to(U) + 0
    with audit() as report:
        result = module.product(a, b=b)
    assert (report.copies, report.waits) == (0, 0)
    assert_same(result, data(9) * data(9, seed=1))
    assert type(module.product).__name__ == "builtin_function_or_method"


def test_its_writes_reach_the_tensors_of_a_list_and_not_their_sources(module):
    sources = [data(300), data(300, seed=1)]
    moved = [source.to(U) for source in sources]
    module.fill_all(moved, 3)
    assert_same(torch.stack(moved), torch.full((2, 300), 3.0))
    assert torch.equal(sources[0], data(300))


def test_it_may_resize_an_operand_and_return_operands_and_views(module):
    x, out = data(3, 4).to(U), torch.empty(0, device=U)
    same, view = module.grow_into(x, out)
    view.mul_(2)
    assert same is out
    assert_same(out, data(3, 4))
    assert_same(x, data(3, 4) * 2)


def test_a_class_keeps_a_tensor_that_the_program_has_dropped(module):
    scaler = module.inner.Scaler(data(9).to(U) + 0)
    torch.ones(9, device=U).sum().item()
    assert_same(scaler.apply(torch.ones(9, device=U)), data(9))


def test_gradients_pass_through_it(module):
    leaf, other = data(9).to(U).requires_grad_(), data(9, seed=1).to(U).requires_grad_()
    inner = leaf * 3
    (module.product(inner, other) + module.product(other, other)).sum().backward()
    assert_same(leaf.grad, data(9, seed=1) * 3)
    torch.testing.assert_close(other.grad.cpu(), data(9) * 3 + data(9, seed=1) * 2)


def through_a_kept_weight(module, x, weight):
    scaler = module.inner.Scaler(weight)
    scaler.apply(x.detach()).sum().backward()
    return scaler.apply(x)


def through_a_write(module, x, weight):
    written = x * 1
    assert module.scale(written, weight) is written
    return written


def through_a_write_to_a_plain_view(module, x, weight):
    base = torch.stack([x.detach()] * 2)
    module.scale(base[1], weight)
    return base + x


def through_a_view(module, x, weight):
    base = x * weight
    module.transposed(base)[0].mul_(3)
    return base


def of_the_second_order(module, x, weight):
    result = module.product(module.product(x, x), weight).sum()
    return torch.autograd.grad(result, x, create_graph=True)[0] + x


GRADIENTS = [
    through_a_kept_weight,
    through_a_write,
    through_a_write_to_a_plain_view,
    through_a_view,
    of_the_second_order,
]


@pytest.mark.parametrize("compute", GRADIENTS)
def test_gradients_are_those_of_cpu_tensors(module, compute):
    def gradients(device):
        leaves = [data(2, 3, seed=seed).to(device).requires_grad_() for seed in (0, 1)]
        compute(module, *leaves).sum().backward()
        return [leaf.grad.cpu() for leaf in leaves]

    ours = gradients(U)
    module.want_cuda(False)
    torch.testing.assert_close(ours, gradients("cpu"))


def test_a_gradient_that_would_be_lost_is_refused(module):
    with torch.no_grad():
        scaler = module.inner.Scaler(data(3).to(U).requires_grad_())
    with pytest.raises(RuntimeError, match="that gradient would be lost"):
        scaler.apply(data(3).to(U))


def test_a_kept_loss_holds_none_of_its_graph(module):
    x = torch.ones(2**18, device=U, requires_grad=True)
    losses, sizes = [], []
    for _ in range(3):
        losses.append(module.product(x * 2, x).sum())
        losses[-1].backward()
        torch.unimem.synchronize()
        sizes.append(torch.unimem.memory_allocated())
    assert sizes[2] - sizes[0] < x.nbytes


def test_it_finds_a_weights_gradient(module):
    weight = data(4).to(U).requires_grad_()
    weight.grad = data(4, seed=1).to(U)
    with torch.no_grad():
        module.descend(weight)
    assert_same(weight.detach(), data(4) - data(4, seed=1))


def test_autocast_generators_fields_and_callbacks_reach_it(module):
    x, y = torch.ones(2, 2, device=U), torch.empty(2, 2, device=U)
    with torch.autocast(U, torch.bfloat16):
        assert module.square(x).dtype == torch.bfloat16
    module.draw(y, torch.Generator(U).manual_seed(3))
    assert_same(y, torch.empty_like(y).uniform_(generator=torch.Generator(U).manual_seed(3)).cpu())
    scaler = module.inner.Scaler(y)
    scaler.factor = x * 3
    with flags(strict_devices=True):
        result = module.call(lambda alias: alias + x, scaler.apply(x))
    assert_same(result, torch.full((2, 2), 4.0))


@pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")
def test_as_on_a_mac_its_unseen_write_after_a_native_move_leaves_the_source_alone():
    body = """
        import late_engine, native, writing_ops
        source = writing_ops.at_the_start_of_a_page(torch.ones(8))
        result = torch_unimem._C.move_natively(source, late_engine.late_engine(0))
        native.extension("lent_extension").zero_unseen(result)
        print(json.dumps([source.sum().item(), result.sum().item()]))
    """
    variables = {"PYTHONPATH": str(ROOT / "tests/support"), "TORCH_UNIMEM_ENGINE": "cpu"}
    assert run_script(body, variables) == [8, 0]


def test_its_errors_are_its_own_and_nothing_is_lost(module):
    x = data(9).to(U)
    with pytest.raises(RuntimeError, match="must match"):
        module.product(x, torch.ones(2, device=U))
    with pytest.raises(TypeError, match="incompatible function arguments"):
        module.product(x)
    assert_same(x, data(9))
