"""Ops that choose their kernel by the device take the GPU's, and give the CPU's values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu_helpers import HARDWARE, assert_close, on_device
from helpers import U, data
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from torch_unimem import audit

needs_cudnn = pytest.mark.skipif(not HARDWARE, reason="the simulated GPU has no cuDNN")


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def check(function, inputs, kernel, tolerance=1e-3):
    """Compare a result and its gradients with the CPU's in float32, and return the audit."""
    ours = [x.to(U, copy=True).requires_grad_() for x in inputs]
    theirs = [x.to(torch.float32, copy=True).requires_grad_() for x in inputs]
    with audit() as report, Ops() as ops:
        result = function(*ours).float()
        grads = torch.autograd.grad(result.sin().sum(), ours)
    assert kernel in ops.names
    assert report.fallbacks == {}
    with sdpa_kernel(SDPBackend.MATH):
        expected = function(*theirs)
    references = [expected, *torch.autograd.grad(expected.sin().sum(), theirs)]
    for actual, reference in zip([result, *grads], references, strict=True):
        assert_close(actual.float(), reference, tolerance)
    return report


@pytest.mark.parametrize(
    ("backend", "kernel", "width", "heads"),
    [
        (SDPBackend.FLASH_ATTENTION, "_scaled_dot_product_flash_attention", 32, 4),
        (SDPBackend.FLASH_ATTENTION, "_scaled_dot_product_flash_attention", 20, 2),
        (SDPBackend.EFFICIENT_ATTENTION, "_scaled_dot_product_efficient_attention", 32, 4),
        (SDPBackend.MATH, "bmm", 32, 2),
        pytest.param(
            SDPBackend.CUDNN_ATTENTION,
            "_scaled_dot_product_cudnn_attention",
            64,
            4,
            marks=needs_cudnn,
        ),
    ],
)
def test_attention(backend, kernel, width, heads):
    inputs = [
        data(2, h, 16, width, seed=s, dtype=torch.half) for s, h in enumerate((4, heads, heads))
    ]
    with sdpa_kernel(backend):
        report = check(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=heads < 4),
            inputs,
            kernel,
            tolerance=2e-2,
        )
    assert (report.waits, report.copies) == (0, 0)


def test_attention_with_a_mask_whose_rows_are_not_aligned():
    inputs = [data(2, 2, 13, 8, seed=seed) for seed in range(3)] + [data(13, 13)]
    check(F.scaled_dot_product_attention, inputs, "_scaled_dot_product_efficient_attention")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_without_autograd(mode):
    with mode(), audit() as report, Ops() as ops, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        result = F.scaled_dot_product_attention(*[on_device(1, 2, 8, 16, dtype=torch.half)] * 3)
    assert report.fallbacks == {}
    assert "bmm" not in ops.names
    x = data(1, 2, 8, 16, dtype=torch.half).float()
    assert_close(result.float(), F.scaled_dot_product_attention(x, x, x), 1e-2)


def bags(weight):
    indices = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9], device=weight.device)
    return F.embedding_bag(indices, weight, torch.tensor([0, 3], device=weight.device))


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


CASES = {
    "_fused_rms_norm": (lambda x, w: F.rms_norm(x, [8], w), [data(3, 8), data(8)]),
    "_embedding_bag": (bags, [data(10, 4)]),
    "log_sigmoid_forward": (F.logsigmoid, [data(3, 8)]),
    "_weight_norm_interface": (torch._weight_norm, [data(3, 8), data(3, 1)]),
    "native_group_norm": (lambda x: F.group_norm(channels_last(x), 2), [data(2, 4, 3, 3)]),
    "convolution": (F.conv2d, [data(2, 3, 8, 8), data(4, 3, 3, 3) / 4]),
    "cudnn_batch_norm" if HARDWARE else "native_batch_norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [data(4, 3, 5, 5), data(3), data(3, seed=1)],
    ),
}


@pytest.mark.parametrize("kernel", CASES)
def test_a_kernel_of_the_gpus_own(kernel):
    check(*CASES[kernel], kernel)


def test_ldexp_is_one_kernel_that_does_not_overflow():
    x, n = torch.tensor([2.0**-100, 1.5]), torch.tensor([150, 3])
    operands = x.to(U, copy=True), n.to(U, copy=True)
    with audit() as report:
        result = torch.ldexp(*operands)
    assert (report.launches, report.fallbacks) == (1, {})
    assert_close(result, torch.tensor([2.0**50, 12]))


def test_half_softmax_widens_in_its_kernel():
    check(lambda x: x.softmax(1, torch.float32), [data(3, 8, dtype=torch.half)], "_softmax", 1e-2)
    with Ops() as ops:
        torch.empty(3, 8, dtype=torch.half, device=U).softmax(1, torch.float32)
    assert "_to_copy" not in ops.names


@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_batch_norm_updates_its_statistics_on_the_device_alone(transfer):
    torch.unimem.set_flags(transfer=transfer)
    layer, twin = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
    held = layer.running_mean
    layer.to(U)(on_device(4, 3, 5, 5)), twin(data(4, 3, 5, 5))
    torch.testing.assert_close(held, twin.running_mean * (transfer == "share"))
    assert_close(layer.running_mean, twin.running_mean)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_rnns(kind, packed):
    twin = kind(6, 8, 2, bidirectional=True)
    model = copy.deepcopy(twin).to(U)

    def run(x):
        sequence = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]) if packed else x
        output = (model if x.is_unimem else twin)(sequence)[0]
        return output.data if packed else output

    fused = {nn.LSTM: "_thnn_fused_lstm_cell", nn.GRU: "_thnn_fused_gru_cell", nn.RNN: "tanh"}
    kernel = "_cudnn_rnn" if HARDWARE else fused[kind]
    assert check(run, [data(5, 3, 6)], kernel).copies == HARDWARE  # Into cuDNN's one buffer.
    assert check(run, [data(5, 3, 6)], kernel).copies == 0
    for x in (on_device(5, 3, 6), data(5, 3, 6)):
        run(x).sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.usefixtures("sharing")
def test_rnn_weights_that_the_host_holds_stay_shared():
    model = nn.LSTM(6, 8)
    held, twin = model.state_dict(), copy.deepcopy(model)
    model.to(U)(on_device(5, 3, 6))
    held["bias_ih_l0"] += 1
    twin.bias_ih_l0.data += 1
    assert_close(model(on_device(5, 3, 6))[0], twin(data(5, 3, 6))[0])


def test_an_rnn_under_autocast():
    twin = nn.LSTM(6, 8)
    model = copy.deepcopy(twin).to(U)
    with torch.autocast(U):
        output = model(on_device(5, 3, 6))[0]
    expected = twin(data(5, 3, 6))[0]
    output.sum().backward(), expected.sum().backward()
    assert output.dtype == torch.half
    assert_close(output.float(), expected, 1e-2)
    assert_close(model.weight_hh_l0.grad, twin.weight_hh_l0.grad, 2e-2)


@pytest.mark.parametrize(
    ("options", "kernel"), [({}, "_foreach_lerp_"), ({"fused": True}, "_fused_adamw_")]
)
def test_optimizers_take_a_few_kernels_for_all_weights(options, kernel):
    sides = [[data(5, seed=seed).to(d).requires_grad_() for seed in range(40)] for d in ("cpu", U)]
    for weights in sides:
        optimizer = torch.optim.AdamW(weights, lr=0.1, **options)
        for _ in range(2):
            torch.stack(weights).square().sum().backward()
            with audit() as report, Ops() as ops:
                optimizer.step()
    assert kernel in ops.names
    assert (report.launches < 20, report.waits, report.fallbacks) == (True, 0, {})
    assert_close(torch.stack(sides[1]), torch.stack(sides[0]))


def test_an_optimizer_from_before_the_move_goes_on():
    twin = nn.Linear(4, 3)
    model = copy.deepcopy(twin)
    for layer, device in ((model, U), (twin, "cpu")):
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
        for where in ("cpu", device):
            layer.to(where)(data(2, 4).to(where)).square().sum().backward()
            optimizer.step()
    assert_close(model.weight, twin.weight)


@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_export_decomposes_the_ops_that_have_a_route(engine):
    class Model(nn.Module):
        def forward(self, x):
            x = F.rms_norm(F.group_norm(x, 2), [8]).softmax(-1).log_softmax(-1)
            return F.scaled_dot_product_attention(x, x, x)

    def ops_in(device):
        program = torch.export.export(Model(), (data(2, 2, 8, 8).to(device),)).run_decompositions()
        return {node.target for node in program.graph.nodes if node.op == "call_function"}

    torch.unimem.set_flags(engine=engine)
    overloads = [op for op in ops_in(U) - ops_in(engine) if hasattr(op, "tags")]
    assert [op for op in overloads if torch.Tag.core not in op.tags] == []


CASTS = {
    "softmax": lambda x: x.softmax(0),
    "sum": lambda x: x.sum(),
    "sum with a dtype": lambda x: x.sum(dtype=torch.half),
    "sum of integers": lambda x: x.long().sum(),
    "layer_norm": lambda x: F.layer_norm(x, [8]),
    "exp": lambda x: x.exp(),
    "norm": lambda x: torch.ops.aten.norm.Scalar(x),
    "matmul": lambda x: x.float() @ x.float(),
    "einsum": lambda x: torch.einsum("ij,jk", x.float(), x),
    "addcmul": lambda x: x.addcmul(x, x.float()),
    "only on the CPU's list": lambda x: F.pad(x, (1, 1), "reflect"),
}


@pytest.mark.parametrize("op", CASTS.values(), ids=CASTS)
def test_autocast_has_the_gpus_lists(op):
    with torch.autocast(U):
        result = op(on_device(8, 8, dtype=torch.half))
    with torch.autocast("cuda"):
        expected = op(data(8, 8, dtype=torch.half).cuda())
    assert_close(result, expected.cpu())


def test_a_half_sum_does_not_overflow_under_autocast():
    with torch.autocast(U):
        assert torch.ones(70_000, dtype=torch.half, device=U).sum().item() == 70_000
