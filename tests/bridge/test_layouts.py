"""Sparse, quantized and nested tensors."""

import copy
import gc
import io

import pytest
import torch
from helpers import U, data, overwrite_freed_memory
from torch import nn

from torch_unimem import audit, flags, shares_memory
from torch_unimem.cli.conformance.compare import difference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pieces():
    return [data(2, 4), data(3, 4, seed=1)]


SPARSE = {
    "coo": lambda: data(4, 4).relu().to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1, 0], [2, 2, 3]], data(3), (4, 4)),
    "csr": lambda: data(4, 4).relu().to_sparse_csr(),
    "csc": lambda: data(4, 4).relu().to_sparse_csc(),
    # A conversion leaves their indices off 16 bytes, and such a part is copied on its way back.
    "bsr": lambda: data(4, 4).relu().to_sparse_bsr((2, 2)).clone(),
    "bsc": lambda: data(4, 4).relu().to_sparse_bsc((2, 2)).clone(),
}
QUANTIZED = {
    "per tensor": lambda: torch.quantize_per_tensor(data(4, 4), 0.1, 3, torch.quint8),
    "per channel": lambda: torch.quantize_per_channel(
        data(4, 4), data(4).abs(), torch.arange(4), 0, torch.qint8
    ),
}
LAYOUTS = SPARSE | QUANTIZED | {"nested": lambda: torch.nested.nested_tensor(pieces())}
every_layout = pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)


def assert_matches(actual, expected, device=U):
    assert actual.device.type == device
    assert not shares_memory(actual, expected)
    assert difference(actual, expected, "result") is None


@every_layout
def test_a_move_shares_the_bytes(make):
    x = make()
    with audit(forbid_copies=True):
        u = x.to(U)
        back = u.cpu()
    assert shares_memory(u, x)
    assert shares_memory(back, x)
    del x
    assert_matches(u, make())
    assert_matches(back, make(), device="cpu")


@every_layout
@pytest.mark.parametrize("transfer", ["share", "copy"])
@pytest.mark.parametrize(("start", "end"), [("cpu", U), (U, "cpu")])
def test_a_copy_is_independent_and_counted(make, transfer, start, end):
    x = make().to(start)
    with flags(transfer=transfer), audit() as report:
        copied = x.to(end, copy=transfer == "share")
    assert report.copies > 0
    assert not shares_memory(copied, x)
    assert_matches(copied, make(), device=end)


@every_layout
def test_clone_and_copy_on_write(make):
    with flags(transfer="cow"):
        u = make().to(U)
    assert_matches(u.clone(), make())


@pytest.mark.parametrize("make", (SPARSE | QUANTIZED).values(), ids=SPARSE | QUANTIZED)
def test_save_and_load(make):
    file = io.BytesIO()
    torch.save(make().to(U), file)
    for location, device in ((None, U), ("cpu", "cpu")):
        file.seek(0)
        assert_matches(torch.load(file, map_location=location), make(), device)


@pytest.mark.parametrize("name", ["coo", *QUANTIZED])
def test_deepcopy(name):
    u = LAYOUTS[name]().to(U)
    twin = copy.deepcopy(u)
    assert not shares_memory(twin, u)
    assert_matches(twin, LAYOUTS[name]())


@pytest.mark.parametrize("name", ["coo", "csr"])
def test_sparse_ops(name):
    def compute(device):
        sparse, dense = SPARSE[name]().to(device), data(4, 3, seed=2).to(device)
        grown = SPARSE[name]().to(device)
        grown.add_(torch.eye(4, device=device).to_sparse(layout=grown.layout))
        sparse.values().mul_(2)
        return [sparse @ dense, sparse.to_dense(), sparse + sparse, grown]

    for actual, expected in zip(compute(U), compute("cpu"), strict=True):
        assert_matches(actual, expected)


def test_calls_in_a_row_may_differ_in_layout_dtype_and_gradient():
    for dtype in (torch.float32, torch.complex128, torch.int16):
        for make in SPARSE.values():
            x = (make() * 9).to(dtype)
            u = x.to(U, copy=True).requires_grad_(dtype == torch.float32)
            result = torch.neg(u)
            assert result.requires_grad == u.requires_grad
            assert_matches(result.detach(), torch.neg(x))


def test_an_operand_may_come_twice_or_be_a_part_of_another():
    def compute(device):
        coo, csr = (SPARSE[name]().to(device, copy=True) for name in ("coo", "csr"))
        values = data(4).to(device, copy=True)
        rows = torch.arange(5, device=device)
        scaled = torch.sparse_csr_tensor(rows, rows[:4], values, (4, 4))
        return [coo * coo, csr + csr, torch.mv(scaled, values), torch.cat((coo, coo))]

    for actual, expected in zip(compute(U), compute("cpu"), strict=True):
        assert_matches(actual, expected)


def test_a_sparse_kernel_sees_that_its_operand_needs_a_gradient():
    def gradients(device):
        sparse = SPARSE["csr"]().to(device, copy=True).requires_grad_()
        dense = data(4, 3, seed=1).to(device, copy=True)
        return torch.autograd.grad(torch.sparse.mm(sparse, dense, "amax").sum(), sparse)[0]

    assert_matches(gradients(U), gradients("cpu"))


@pytest.mark.parametrize("make", SPARSE.values(), ids=SPARSE)
def test_a_call_keeps_no_bytes_of_a_sparse_operand(make):
    gc.collect()
    before = torch.unimem.memory_allocated()
    u = make().to(U, copy=True)
    assert_matches(u.to_dense(), make().to_dense())
    del u
    assert torch.unimem.memory_allocated() == before


@pytest.mark.parametrize("name", ["coo", "csr"])
def test_a_sparse_operand_that_a_kernel_keeps_stays_valid(name):
    kept, key = [], {"coo": "SparseCPU", "csr": "SparseCsrCPU"}[name]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sin", lambda x: kept.append(x) or x.clone(), key)
        SPARSE[name]().to(U, copy=True).sin()
    diagonal(SPARSE[name]().to(U)).sin()
    _filler = overwrite_freed_memory(16)
    assert_matches(kept[0], SPARSE[name](), device="cpu")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_new_sparse_result_is_the_devices_in_every_part(layout):
    result = data(4, 4).relu().to(U).to_sparse(layout=layout)
    indices = result.indices() if layout == torch.sparse_coo else result.col_indices()
    for part in (indices, result.values()):
        assert part.device.type == part.untyped_storage().device.type == U
    assert_matches(result, data(4, 4).relu().to_sparse(layout=layout))


@pytest.mark.parametrize("before", [torch.eye(4), torch.ones(4, 4), data(4, 4).relu().flip(0)])
def test_a_sparse_out_takes_the_results_structure(before):
    results = []
    for device in (U, "cpu"):
        mask, out = SPARSE["csr"]().to(device), before.to_sparse_csr().to(device, copy=True)
        a = data(4, 4, seed=1).to(device)
        results.append(torch.sparse.sampled_addmm(mask, a, a, out=out))
    assert_matches(*results)


def diagonal(like):
    return torch.eye(4, device=like.device).to_sparse(layout=like.layout)


RESTRUCTURING = {
    "t_": ("coo", lambda t: t.t_()),
    "add_": ("coo", lambda t: t.add_(diagonal(t))),
    "mul_": ("coo", lambda t: t.mul_(diagonal(t))),
    "coalescing": ("uncoalesced", lambda t: t.div_(0.3, rounding_mode="floor")),
    "zero_": ("csr", lambda t: t.zero_()),
    "out=": ("coo", lambda t: torch.neg(diagonal(t), out=t)),
    "copy_": ("coo", lambda t: t.copy_(diagonal(t))),
    "zero point": ("per tensor", lambda t: torch.ops.quantized.add_scalar_out(t, 100.0, t)),
    "scale": (
        "per tensor",
        lambda t: t.copy_(torch.quantize_per_tensor(data(4, 4), 2, 9, t.dtype)),
    ),
}


@pytest.mark.parametrize(("name", "change"), RESTRUCTURING.values(), ids=RESTRUCTURING)
@pytest.mark.parametrize("transfer", ["cow", "share"])
def test_a_change_of_structure_leaves_the_source_whole(name, change, transfer):
    torch.unimem.set_flags(transfer=transfer)
    x, expected = LAYOUTS[name](), LAYOUTS[name]()
    u = x.to(U)
    assert shares_memory(u, x)
    with audit() as report:
        change(u)
    change(expected)
    assert report.copies > 0
    assert_matches(u, expected)
    assert_matches(x, LAYOUTS[name](), device="cpu")


def test_exported_values_outlive_a_change_of_structure():
    x = torch.eye(300).to_sparse()
    u = x.to(U)
    exported = torch.from_dlpack(u.values())
    u.t_()
    del x
    _filler = overwrite_freed_memory(300)
    assert_matches(exported, torch.ones(300))


@pytest.mark.parametrize("name", ["coo", "csr"])
@pytest.mark.parametrize("change", [lambda t: t.mul_(2), torch.neg_, lambda t: t.values().sin_()])
@pytest.mark.usefixtures("sharing")
def test_a_change_of_values_alone_shows_as_it_does_after_detach(name, change):
    x, expected = SPARSE[name](), SPARSE[name]()
    with audit(forbid_copies=True):
        change(x.to(U))
    change(expected.detach())
    assert_matches(x, expected, device="cpu")


def test_sparse_constructors_take_the_device():
    for device in (U, "cpu"):
        coo = torch.sparse_coo_tensor([[0, 1]], [3.0, 4.0], (3,), device=device)
        csr = torch.sparse_csr_tensor([0, 1, 2], [1, 0], [3.0, 4.0], (2, 2), device=device)
        assert coo.device.type == csr.device.type == device
        assert (coo.to_dense().tolist(), csr.to_dense().tolist()) == ([3, 4, 0], [[0, 3], [4, 0]])


def test_sparse_gradients_train_an_embedding():
    def train(device):
        table = nn.Embedding.from_pretrained(data(6, 3), freeze=False, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for _ in range(2):
            table(torch.tensor([1, 4, 1], device=device)).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_matches(train(U), train("cpu"))


def test_a_gradient_crosses_the_move_of_a_sparse_tensor():
    def gradient(device):
        x = SPARSE["coo"]().requires_grad_()
        torch.sparse.mm(x.to(device), data(4, 2).to(device)).square().sum().backward()
        return x.grad

    assert_matches(gradient(U), gradient("cpu"), device="cpu")


@pytest.mark.parametrize("name", ["coo", "csr"])
def test_module_to_moves_a_sparse_parameter(name):
    module = nn.Module()
    module.weight = nn.Parameter(SPARSE[name]())
    with audit(forbid_copies=True):
        module.to(U)
    assert module.weight.detach().values().device.type == U
    assert_matches(module.weight, SPARSE[name]().requires_grad_())


def test_quantized_ops():
    def compute(device):
        x = data(4, 4).to(device)
        q = torch.quantize_per_tensor(x, 0.05, 100, torch.quint8)
        channels = torch.quantize_per_channel(
            x, x[0].abs(), torch.zeros(4, dtype=torch.int64, device=device), 0, torch.qint8
        )
        packed = torch.ops.quantized.linear_prepack(channels, None)
        return [
            q.relu(),
            q.t()[1:],
            q.clone().relu_(),
            torch.ops.quantized.add(q, q, 0.1, 90),
            torch.ops.quantized.linear(q, packed, 0.2, 80),
            torch.ops.quantized.linear_dynamic(x, packed),
            channels.q_per_channel_scales(),
        ]

    for actual, expected in zip(compute(U), compute("cpu"), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_ops_and_gradients(layout):
    def compute(device):
        weight = data(5, 4, seed=3).to(device).requires_grad_()
        nested = torch.nested.nested_tensor(pieces(), layout=layout, device=device)
        output = nn.functional.gelu(nn.functional.linear(nested, weight))
        padded = output.to_padded_tensor(0.0)
        padded.square().sum().backward()
        return [padded, weight.grad, *nested.unbind()]

    for actual, expected in zip(compute(U), compute("cpu"), strict=True):
        assert_matches(actual, expected)


def test_a_jagged_tensor_moves_without_a_copy():
    x = torch.nested.nested_tensor(pieces(), layout=torch.jagged)
    with audit(forbid_copies=True):
        u = x.to(U)
        back = u.cpu()
    assert u.device.type == U
    assert u.shape == x.shape
    for moved in (u, back):
        assert shares_memory(moved, x)
    assert_matches(u.values(), torch.cat(pieces()))


def test_a_gradient_crosses_the_move_of_a_jagged_tensor():
    x = torch.nested.nested_tensor(pieces(), layout=torch.jagged, requires_grad=True)
    x.to(U).values().square().sum().backward()
    assert_matches(x.grad.values(), 2 * torch.cat(pieces()), device="cpu")


def test_the_transformers_nested_fast_path():
    def encode(device):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval().to(device)
        padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=device)
        with torch.no_grad():
            return encoder(data(2, 5, 8).to(device), src_key_padding_mask=padding)

    assert_matches(encode(U), encode("cpu"))
