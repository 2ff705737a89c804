"""Parts of torch that would refuse another device, or copy for it."""

import io

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, run_script
from torch import nn
from torch.jit._trace import trace  # torch 2.16 has no public name for it.
from torch.masked import masked_tensor
from torch.nn.attention import flex_attention
from torch.optim.swa_utils import AveragedModel
from torch.package import PackageExporter, PackageImporter

from torch_unimem import audit, flags, shares_memory

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|prototype|torch.compile)")


def seeded(make):
    torch.manual_seed(0)
    return make()


HOST_CALLS = {
    "numpy": lambda t: t.t().numpy(),
    "asarray": lambda t: np.asarray(t, dtype=np.float64),
    "ufunc": lambda t: np.tanh(t),
    "stack": lambda t: np.stack([t, t]),
    "apply_": lambda t: t.apply_(lambda value: value * value),
    "map_": lambda t: t.map_(t[0].clone(), max),
    "map2_": lambda t: t.map2_(t + 1, t * 2, callable=lambda a, b, c: a + b * c),
    "map_ into the CPU": lambda t: data(2, 3, seed=1).map_(t, max),
}


@pytest.mark.parametrize("transfer", ["share", "cow", "copy"])
@pytest.mark.parametrize("name", HOST_CALLS)
def test_a_host_only_call_works_unless_devices_are_strict(name, transfer):
    with flags(transfer=transfer):
        assert HOST_CALLS[name](data(2, 3).to(U)).tolist() == HOST_CALLS[name](data(2, 3)).tolist()
    with flags(strict_devices=True), pytest.raises(TypeError):
        HOST_CALLS[name](data(2, 3).to(U))


def test_an_array_shows_the_tensors_own_bytes_and_no_earlier_moves():
    source = torch.zeros(2)
    u = source.to(U)
    array, forced = u.numpy(), u.numpy(force=True)
    u += 1
    array += 1
    snapshot = u.cpu()
    u.apply_(lambda value: value + 5)
    assert (array.tolist(), snapshot.tolist()) == ([7, 7], [2, 2])
    assert source.tolist() == forced.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["numpy", "apply_"])
def test_a_tensor_that_needs_a_gradient_is_refused_as_on_the_cpu(name):
    with pytest.raises(RuntimeError, match="requires grad"):
        HOST_CALLS[name](data(2, 3).to(U).requires_grad_())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(4, 4)

    def forward(self, x):
        state = self.cell(x[0, 0], self.cell(x[0, 1]))
        return state[0] if isinstance(state, tuple) else state


class Scaling(nn.Module):
    def forward(self, x):
        parts = [x * 1, x * 2]
        torch._foreach_mul_(parts, 3)
        return torch.stack(parts)


TRACED = {
    "conv": lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)),
    "transposed conv": lambda: nn.ConvTranspose2d(2, 3, 2),
    "same padding": lambda: nn.Conv2d(2, 3, 3, padding="same"),
    "LSTMCell": lambda: Recurrent(nn.LSTMCell),
    "GRUCell": lambda: Recurrent(nn.GRUCell),
    "RNNCell": lambda: Recurrent(nn.RNNCell),
    "attention": lambda: nn.Sequential(nn.Flatten(0, 1), nn.TransformerEncoderLayer(4, 2, 8)),
    "foreach": Scaling,
}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("name", TRACED)
def test_a_trace_is_the_cpus_and_follows_its_input(name, trainable):
    def traced(device):
        model = seeded(TRACED[name]).eval().requires_grad_(trainable).to(device)
        return trace(model, data(1, 2, 4, 4).to(device), check_trace=False)

    ours, theirs = traced(U), traced("cpu")
    assert_same(ours(data(1, 2, 4, 4, seed=1).to(U)), theirs(data(1, 2, 4, 4, seed=1)))
    kinds = [[node.kind() for node in t.inlined_graph.nodes()] for t in (ours, theirs)]
    assert kinds[0] == kinds[1]


@pytest.mark.usefixtures("cpu_stream")
def test_a_traced_factory_follows_its_input_and_draws_anew():
    def noisy(x):
        return torch.rand(x.size(0), device=x.device) + torch.ones(x.size(0), device=x.device)

    traced = trace(noisy, torch.ones(2, device=U), check_trace=False)
    assert_same(seeded(lambda: traced(torch.ones(5, device=U))), seeded(lambda: noisy(data(5))))


def test_torchscript_can_start_a_backward_pass():
    unit = torch.jit.CompilationUnit(
        "def both(x):\n  x.sin().sum().backward()\n"
        "  return x.grad, torch.autograd.grad([x.exp().sum()], [x])[0]\n"
    )
    ours, theirs = (unit.both(data(3).to(device).requires_grad_()) for device in (U, "cpu"))
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


def test_a_coalesced_tensors_invariants_are_checked():
    def make(columns):
        indices, values = torch.tensor([[0, 0], columns], device=U), torch.ones(2, device=U)
        return torch.sparse_coo_tensor(indices, values, check_invariants=True, is_coalesced=True)

    assert make([0, 1]).to_dense().tolist() == [[1, 1]]
    with pytest.raises(RuntimeError, match="is_coalesced"):
        make([1, 0])


def test_a_sparse_kernel_that_fails_half_way_gives_the_cpus_error():
    sparse = torch.tensor([1, 0, 1], device=U).to_sparse()
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.asin(sparse, out=torch.zeros_like(sparse))


def test_an_averaged_model_takes_integer_buffers():
    def averaged(device):
        model = nn.BatchNorm1d(2).to(device)
        average = AveragedModel(model, use_buffers=True)
        for seed in range(3):
            model(data(4, 2, seed=seed).to(device))
            average.update_parameters(model)
        return average.module.buffers()

    for pair in zip(averaged(U), averaged("cpu"), strict=True):
        assert_same(*pair)


def test_flex_attention():
    def attend(device):
        mask = flex_attention.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 4, 4, device)
        inputs = (data(1, 1, 4, 16, seed=seed).to(device) for seed in range(3))
        return flex_attention.flex_attention(*inputs, block_mask=mask)

    assert_same(attend(U), attend("cpu"))


@pytest.mark.parametrize("moved_first", [False, True])
def test_data_parallel_runs_a_module_where_it_is(moved_first):
    layer = seeded(lambda: nn.Linear(3, 2))
    wrapped = nn.DataParallel(layer.to(U) if moved_first else layer)
    assert layer.weight.is_cpu != moved_first
    with flags(strict_devices=True):
        assert_same(wrapped.to(U)(data(4, 3)), seeded(lambda: nn.Linear(3, 2))(data(4, 3)))


def through_a_package(value, file):
    with PackageExporter(file) as exporter:
        exporter.extern("**")
        exporter.save_pickle("all", "value", value)
    file.seek(0)
    return PackageImporter(file).load_pickle("all", "value")


def through_a_file(value, file, zipfile=True):
    torch.save(value, file, _use_new_zipfile_serialization=zipfile)
    file.seek(0)
    return torch.load(file, weights_only=zipfile)


@pytest.mark.parametrize("transfer", ["share", "cow"])
@pytest.mark.parametrize(
    "trip",
    [
        through_a_package,
        through_a_file,
        lambda value, file: through_a_file(value, file, zipfile=False),
    ],
    ids=["package", "zip", "legacy"],
)
def test_saving_and_loading_copy_nothing(trip, transfer):
    source = data(5, 3)
    with flags(transfer=transfer), audit(forbid_copies=True):
        u = source.to(U)
        loaded = trip(u, io.BytesIO())
    assert shares_memory(u, source)
    assert_same(loaded, data(5, 3))


@pytest.mark.parametrize(
    "move",
    [
        lambda storage: storage.to(device=U),
        lambda storage: storage.unimem(),
        lambda storage: storage.to(device=U).cpu().to(device=torch.device(U, 0)),
        lambda storage: torch.serialization.default_restore_location(
            torch.TypedStorage(wrap_storage=storage, dtype=torch.float32), U
        ).untyped(),
    ],
)
def test_a_storage_moves_as_a_tensor_does(move):
    source = data(6)
    moved = torch.empty(0, device=U).set_(move(source.untyped_storage()))
    assert shares_memory(moved, source)
    assert_same(moved, data(6))


def test_a_masked_tensor_moves_both_its_parts_and_the_audit_counts_both():
    masked = masked_tensor(data(4), data(4) > 0)
    with audit(forbid_copies=True):
        moved = masked.to(U)
    assert shares_memory(moved.get_data(), masked.get_data())
    assert shares_memory(moved.get_mask(), masked.get_mask())
    with audit() as report:
        copied = masked.to(U, copy=True)
    assert report.copied_bytes == 4 * 4 + 4
    assert_same(copied.get_mask(), data(4) > 0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: nn.GRU(2, 2).to(U)(torch.ones(1, 2)),
        lambda: nn.LSTMCell(2, 2)(torch.ones(1, 2, device=U)),
        lambda: nn.RNN(2, 2).to(U)(torch.ones(1, 2, device=U), torch.zeros(1, 2)),
        lambda: torch.empty(2, device=U).uniform_(generator=torch.Generator()),
        lambda: torch.randperm(2, device=U, generator=torch.Generator()),
        lambda: torch.empty(0, device=U).set_(torch.ones(2).untyped_storage()),
    ],
)
def test_strict_devices_covers_rnns_generators_and_storages(mix):
    with flags(strict_devices=True), pytest.raises(RuntimeError, match="device"):
        mix()


def test_no_function_of_the_accelerator_crashes_and_the_package_reloads():
    called = run_script("""
        import contextlib, importlib
        u, called = torch.ones(2, device="unimem") + torch.ones(2).pin_memory(), []
        for name in set(torch.accelerator.__all__):
            for arguments in ((), (0,), ("unimem:0",)):
                with contextlib.suppress(RuntimeError, TypeError, ValueError):
                    getattr(torch.accelerator, name)(*arguments)
                    called.append(name)
        importlib.reload(torch_unimem)
        assert (u.cpu().to("unimem") * 2).tolist() == [4, 4]
        print(json.dumps(called))
    """)
    assert {"empty_host_cache"} & set(torch.accelerator.__all__) <= set(called)
    assert "synchronize" in called
