"""The CPU's fast routes, mixed precision, list ops and function transforms."""

import pytest
import torch
import torch.nn.functional as F
from helpers import U, assert_same, data
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.profiler import ProfilerActivity, profile

from torch_unimem import audit, flags


def assert_matches_cpu(compute):
    """`compute(device)` returns tensors, with the same bits on either device."""
    outcomes = []
    for device in (U, "cpu"):
        torch.manual_seed(0)
        outcomes.append(compute(device))
    for actual, expected in zip(*outcomes, strict=True):
        assert_same(actual, expected)


def with_gradients(module, output):
    output.square().sum().backward()
    return [output, *(parameter.grad for parameter in module.parameters())]


def kernels_used(call):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        call()
    return {event.key for event in profiler.key_averages()}


def test_attention_and_lstm_take_the_cpus_fused_kernels():
    def kernels(device):
        x, lstm = data(2, 2, 8, 8).to(device), nn.LSTM(8, 8).to(device)
        used = kernels_used(lambda: (F.scaled_dot_product_attention(x, x, x), lstm(x[0])))
        return {name for name in used if "flash" in name or "mkldnn" in name}

    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in kernels(U)
    assert kernels(U) == kernels("cpu")


RECURRENT = {
    "LSTM": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, dropout=0.2),
    "GRU": lambda: nn.GRU(3, 4, num_layers=2),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "LSTMCell": lambda: nn.LSTMCell(3, 4),
    "GRUCell": lambda: nn.GRUCell(3, 4),
}


@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
@pytest.mark.usefixtures("cpu_stream")
def test_recurrent_layers(make):
    def compute(device):
        layer = make().to(device)
        with audit(forbid_copies=True):
            output = layer(data(5, 3).to(device))
            with torch.inference_mode():
                inferred = layer(data(5, 3).to(device))[0].clone()
            output = output[0] if isinstance(output, tuple) else output
            return [*with_gradients(layer, output), inferred]

    assert_matches_cpu(compute)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_choose_the_cpus_products_without_gradients(kind, mode, trainable):
    def products(device):
        layer = kind(8, 16, batch_first=True).double().requires_grad_(trainable).to(device)
        x = data(3, 5, 8).double().to(device)
        with mode():
            assert not layer(x)[0].requires_grad
            return {name for name in kernels_used(lambda: layer(x)) if name.endswith("mm")}

    assert products(U) == products("cpu") != set()


def test_packed_sequences():
    def compute(device):
        lstm = nn.LSTM(3, 4).to(device)
        packed = pack_padded_sequence(data(5, 2, 3).to(device), [3, 5], enforce_sorted=False)
        return with_gradients(lstm, pad_packed_sequence(lstm(packed)[0])[0])

    assert_matches_cpu(compute)


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_with_and_without_its_optional_arguments(affine):
    def compute(device):
        norm = nn.BatchNorm1d(3, affine=affine).to(device)
        x = data(6, 3).to(device).requires_grad_()
        outputs = [norm.train(training)(x) for training in (True, False)]
        torch.stack(outputs).pow(3).sum().backward()
        return [*outputs, x.grad, norm.running_mean, norm.running_var]

    assert_matches_cpu(compute)


@pytest.mark.parametrize("transfer", ["share", "cow"])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d], ids=str)
def test_group_norm_keeps_channels_last_in_backward(layout, affine, transfer):
    shape = (2, 8, 4, 5) if layout == torch.channels_last else (2, 8, 3, 4, 5)

    def compute(device):
        norm = nn.GroupNorm(4, 8, affine=affine).to(device)
        x = data(*shape).contiguous(memory_format=layout).to(device).requires_grad_()
        with audit(forbid_copies=True):
            output = F.silu(norm(x), inplace=True)
            gradients = torch.autograd.grad(output.square().sum(), [x, *norm.parameters()])
        assert gradients[0].is_contiguous(memory_format=layout)
        return [output, *gradients]

    with flags(transfer=transfer):
        assert_matches_cpu(compute)


def test_a_channels_last_group_norm_has_every_derivative():
    x = data(1, 4, 2, 3).double().contiguous(memory_format=torch.channels_last)
    operands = [t.to(U).requires_grad_() for t in (x, data(4, seed=1).double())]

    def norm(x, weight):
        return F.group_norm(x, 2, weight)

    assert torch.autograd.gradcheck(norm, operands)
    assert torch.autograd.gradgradcheck(norm, operands)


def test_composites_that_are_cpu_kernels_in_disguise():
    def compute(device):
        image, weight = data(1, 2, 5, 5).to(device), data(3, 2, 3, 3, seed=1).to(device)
        grid = data(1, 2, 2, 2).to(device).requires_grad_()
        sampled = torch._grid_sampler_2d_cpu_fallback(image, grid, 0, 0, False)
        results = [sampled, *torch.autograd.grad(sampled.sum(), grid)]
        results += torch.mode(image, out=(image.new_empty(0), image.new_empty(0).long()))
        results.append(torch.complex(image, image).conj_physical_())
        if torch.backends.mkldnn.is_available():
            results.append(torch.mkldnn_convolution(image, weight, None, [0, 0], [1, 1], [1, 1], 1))
        return results

    assert_matches_cpu(compute)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ldexp_takes_exponents_whose_powers_of_two_do_not_fit(dtype):
    def compute(device):
        x = torch.tensor([1e-30, 1.5, 3e30], dtype=dtype, device=device)
        n = torch.tensor([150, 3, -160], device=device)
        return [x.ldexp(n), torch.ldexp(x, n, out=x.new_empty(0)), x.clone().ldexp_(n)]

    assert_matches_cpu(compute)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
@pytest.mark.parametrize("q", [-0.1, 1.1, torch.nan])
def test_a_quantile_out_of_range_is_refused(q, quantile, mode):
    x, q = data(5).to(U), torch.tensor([0.5, q], device=U)
    for options in ({}, {"out": x.new_empty(0)}):
        with mode(), pytest.raises(RuntimeError, match="must be in the range"):
            quantile(x, q, **options)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_quantiles_under_vmap_and_compile(mode):
    def quantiles(x):
        return x.quantile(x.new_tensor([0.2, 0.9]))

    torch.compiler.reset()
    compiled = torch.compile(quantiles, backend="aot_eager", fullgraph=True)
    with mode():
        assert_same(compiled(data(3, 5).to(U)), quantiles(data(3, 5)))
        assert_matches_cpu(lambda device: [func.vmap(quantiles)(data(3, 5).to(device))])


def test_conjugate_views_in_products():
    def compute(device):
        z = torch.complex(data(2, 3, 3), data(2, 3, 3, seed=1)).to(device)
        return [z[0].mH @ z[1], z.conj() @ z, z.conj().to(device, copy=True)]

    assert_matches_cpu(compute)


def test_index_lists_with_gaps_and_cpu_indices():
    def compute(device):
        x, rows = data(3, 4, 5).to(device), torch.tensor([2, 0], device=device)
        x[rows, :, torch.tensor([1, 4])] = data(2, 4, seed=1).to(device)
        return [x, x[:, rows], x[rows, :, [3, 3]]]

    assert_matches_cpu(compute)


def test_in_place_list_ops_reach_every_member():
    def compute(device):
        tensors = [data(*shape).to(device) for shape in ((3,), (), (2, 2))]
        torch._foreach_mul_(tensors, [2.0, 3.0, 4.0])
        torch._foreach_addcmul_(tensors, tensors, tensors)
        return tensors

    assert_matches_cpu(compute)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_gradient_scaler(dtype, fused):
    def compute(device):
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**18, growth_interval=2)
        x, target = data(5, 4).to(device), torch.tensor([0, 1, 2, 1, 0], device=device)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(device, dtype):
                logits = model(x)
                loss = F.cross_entropy(logits, target)
                with torch.autocast(device, enabled=False):
                    assert model[0](x).dtype == torch.float32
            assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return [*model.parameters(), scaler._scale]

    assert_matches_cpu(compute)


def test_each_devices_autocast_leaves_the_other_alone():
    x, u = data(3, 3), data(3, 3).to(U)
    with torch.autocast("cpu"):
        product = u @ u
    assert_same(product, x @ x)
    with torch.autocast(U, torch.bfloat16):
        assert ((x @ x).dtype, (u @ x).dtype) == (torch.float32, torch.bfloat16)


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).sum()),
    "vmap": func.vmap,
    "per-sample gradients": lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f: func.hessian(lambda x: f(x).sum()),
    "functionalize": func.functionalize,
    "make_fx": lambda f: lambda x: make_fx(f)(x)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("moves_inside", [False, True])
def test_function_transforms(transform, moves_inside):
    def compute(device):
        weight = data(4, 4, seed=1).to(device)
        function = transform(lambda x: (x.to(device) @ weight).sin().mul_(2))
        return [function(data(3, 4).to("cpu" if moves_inside else device)).to(device)]

    assert_matches_cpu(compute)


def test_a_traced_move_is_recorded_as_a_copy():
    graph = make_fx(lambda x: x.to(U) + 1)(data(2))
    assert "_to_copy" in graph.code
    assert_same(graph(data(2, seed=1)), data(2, seed=1) + 1)
