"""A compiled extension's functions are lent their tensors, on any engine."""

import sys

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run_script
from native import extension

from torch_unimem import audit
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
