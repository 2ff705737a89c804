"""A user's kernel for the device is called wherever its op is."""

import contextlib

import pytest
import torch
from helpers import U, assert_same, data
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered")
RNNS = {
    "LSTM": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(3, 4, 2),
    "RNN": lambda: nn.RNN(3, 4),
    "LSTMCell": lambda: nn.LSTMCell(3, 4),
    "GRUCell": lambda: nn.GRUCell(3, 4),
}


@contextlib.contextmanager
def overriding(name, kernel):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "PrivateUse1")
        yield


def output_and_gradient(name, device, packed=False):
    torch.manual_seed(0)
    model, x = RNNS[name]().to(device), data(5, 2, 3).to(device)
    x = x[0] if name.endswith("Cell") else x
    output = model(nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if packed else x)[0]
    output = output.data if packed else output
    output.sum().backward()
    return output.detach().cpu(), next(model.parameters()).grad.cpu()


@pytest.mark.parametrize(("name", "packed"), [*((name, False) for name in RNNS), ("LSTM", True)])
@pytest.mark.parametrize("op", ["tanh", "addmm", "tanh_backward"])
def test_an_rnn_calls_the_users_kernel_for_a_step(name, packed, op):
    calls = []

    def on_the_cpu(*operands, **options):
        calls.append(op)
        return getattr(torch.ops.aten, op)(*(t.cpu() for t in operands), **options).to(U)

    with overriding(op, on_the_cpu):
        actual = output_and_gradient(name, U, packed)
    assert calls
    torch.testing.assert_close(actual, output_and_gradient(name, "cpu", packed))


@pytest.mark.parametrize("name", RNNS)
def test_its_values_count_and_only_while_it_is_registered(name):
    with overriding("tanh", torch.zeros_like):
        assert not output_and_gradient(name, U)[0].any()
    with overriding("flip", torch.zeros_like):
        assert torch.equal(output_and_gradient(name, U)[0], output_and_gradient(name, "cpu")[0])


def test_an_op_with_a_route_of_ours_calls_the_users_kernel():
    x = data(2, 2, 3).to(U).requires_grad_()
    with overriding("dropout", lambda x, p, train: x * 3):
        result = torch.dropout(x, 0.5, True)
    assert_same(result, data(2, 2, 3) * 3)
    assert_same(torch.autograd.grad(result.sum(), x)[0], torch.full((2, 2, 3), 3.0))
    with overriding("gru.input", lambda x, hidden, *_: (x + 1, hidden)):
        assert_same(nn.GRU(3, 3).to(U)(x)[0], data(2, 2, 3) + 1)
    with overriding("convolution_overrideable", lambda x, *_: x + 2):
        assert_same(nn.Conv2d(2, 2, 1).to(U)(x), data(2, 2, 3) + 2)


def test_a_convolution_calls_the_users_backward():
    def sevens(gradient, x, weight, *_):
        return torch.full_like(x, 7), torch.full_like(weight, 7), gradient.sum((0, 2, 3))

    x = data(1, 2, 3, 3).to(U).requires_grad_()
    with overriding("convolution_backward_overrideable", sevens):
        nn.Conv2d(2, 2, 1).to(U)(x).sum().backward()
    assert x.grad.unique().tolist() == [7]


def test_a_channels_last_group_norm_calls_the_users_backward():
    def sevens(gradient, *_):
        return torch.full_like(gradient, 7), None, None

    x = data(2, 8, 4, 5).contiguous(memory_format=torch.channels_last).to(U).requires_grad_()
    with overriding("native_group_norm_backward", sevens):
        nn.functional.group_norm(x, 4).sum().backward()
    assert x.grad.unique().tolist() == [7]
