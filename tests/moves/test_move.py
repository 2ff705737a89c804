"""A move is a retag, a sharing move is detach() across devices, and a copy is a copy."""

import copy

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torch_unimem import audit, flags, share, shares_memory

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "strided with an offset": lambda x: x[1:, 1::2],
    "expanded": lambda x: x[2].expand(3, 6),
    "0-dim": lambda x: x[1, 1],
}
MOVES = {
    "string": lambda x: x.to(U),
    "indexed": lambda x: x.to("unimem:0"),
    "method": lambda x: x.unimem(),
    "with its own dtype": lambda x: x.to(U, x.dtype),
    "like another": lambda x: x.to(torch.empty(1, device=U)),
    "non-blocking": lambda x: x.to(U, non_blocking=True),
    "as_tensor": lambda x: torch.as_tensor(x, device=U),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.usefixtures("sharing")
def test_a_sharing_move_keeps_pointer_strides_and_offset(view, move):
    base = data(4, 6)
    x = view(base)
    u = move(x)
    back = u.cpu()
    assert (u.device, back.device) == (torch.device(U, 0), torch.device("cpu"))
    for alias in (u, back):
        assert alias.data_ptr() == x.data_ptr()
        assert (alias.stride(), alias.storage_offset()) == (x.stride(), x.storage_offset())
    base.mul_(2)
    assert_same(u, view(data(4, 6) * 2))


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64],
    ids=str,
)
@pytest.mark.usefixtures("sharing")
def test_a_device_write_shows_on_the_host(dtype):
    x = torch.zeros(5, dtype=dtype)
    x.to(U)[1:3] = 1
    assert x.tolist() == [0, 1, 1, 0, 0]


def mapped_file(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(32))
    return torch.from_file(str(tmp_path / "bytes"), shared=True, size=8)


SOURCES = {
    "numpy": lambda _: torch.from_numpy(np.zeros(8, np.float32)),
    "memmap": lambda p: torch.from_numpy(np.memmap(p / "bytes", np.float32, "w+", shape=8)),
    "buffer": lambda _: torch.frombuffer(bytearray(32), dtype=torch.float32),
    "dlpack": lambda _: torch.from_dlpack(np.zeros(8, np.float32)),
    "shared memory": lambda _: torch.zeros(8).share_memory_(),
    "pinned": lambda _: torch.zeros(8).pin_memory(),
    "from_file": mapped_file,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.usefixtures("sharing")
def test_any_source_is_shared_without_a_copy(source, tmp_path):
    x = source(tmp_path)
    u = x.to(U)
    u.add_(3)
    assert u.data_ptr() == x.data_ptr()
    assert x.tolist() == [3] * 8


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.usefixtures("sharing")
def test_pending_conjugation_and_negation_move_with_the_tensor(mode):
    z = torch.complex(data(4), data(4, seed=1))
    with mode():
        conjugate, negated = z.conj().to(U), z.conj().imag.to(U)
    assert shares_memory(conjugate, z)
    assert shares_memory(negated, z)
    assert_same(conjugate, torch.complex(data(4), -data(4, seed=1)))
    assert_same(negated, -data(4, seed=1))


COPIES = {
    "copy=True": lambda x, to: x.to(to, copy=True),
    "clone": lambda x, to: x.to(to).clone(),
    "deepcopy": lambda x, to: copy.deepcopy(x.to(to)),
    "torch.tensor": lambda x, to: torch.tensor(x, device=to),
    "asarray": lambda x, to: torch.asarray(x, device=to, copy=True),
    "dtype": lambda x, to: x.to(to, torch.float64).float(),
    "memory format": lambda x, to: x.to(to, memory_format=torch.channels_last),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize(("start", "end"), [("cpu", U), (U, "cpu"), (U, U)])
def test_a_copy_is_independent(make, start, end):
    x = data(2, 3, 4, 5).to(start)
    copied = make(x, end)
    x.zero_()
    assert_same(copied, data(2, 3, 4, 5), device=end)


def test_a_tensor_made_from_an_array_is_independent():
    array = np.ones(4, np.float32)
    made = [torch.tensor(array, device=U), torch.asarray(array, device=U, copy=True)]
    array[:] = 0
    for tensor in made:
        assert_same(tensor, torch.ones(4))


def test_transfer_copy_behaves_like_a_discrete_device():
    x = data(6)
    with flags(transfer="copy"):
        u = x.to(U)
        back = u.cpu()
    x.zero_()
    u.mul_(2)
    assert_same(u, data(6) * 2)
    assert_same(back, data(6), device="cpu")


def test_moving_to_the_same_device_returns_the_tensor():
    u = data(3).to(U)
    assert u.to(U) is u
    assert u.unimem() is u


def test_empty_tensors_and_meta_tensors_move():
    assert torch.empty(0, 3).to(U).cpu().shape == (0, 3)
    assert data(2).to(U).to("meta").is_meta
    assert nn.Linear(2, 3, device="meta").to_empty(device=U).weight.is_unimem


def test_a_mode_that_only_observes_still_sees_a_retag():
    x = data(4, 4)
    with FlopCounterMode(display=False) as counter:
        u = x.to(U)
        u @ u
    assert shares_memory(u, x)
    assert counter.get_total_flops() == 128


@pytest.mark.usefixtures("sharing")
def test_inference_tensors_keep_their_kind_across_a_move():
    normal = data(3)
    with torch.inference_mode():
        inference = data(3)
        assert not normal.to(U).is_inference()
    assert inference.to(U).is_inference()
    assert shares_memory(inference.to(U), inference)


def tied_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7, bias=False))
    model[0].weight = model[2].weight = nn.Parameter(data(7, 4))
    return model


def test_module_to_keeps_parameters_ties_and_bytes():
    model = tied_model()
    weight, pointer = model[0].weight, model[0].weight.data_ptr()
    for device in (U, "cpu"):
        with audit(forbid_copies=True):
            model.to(device)
        assert model[0].weight is model[2].weight is weight
        assert (weight.device.type, weight.data_ptr()) == (device, pointer)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "make",
    [torch.optim.AdamW, lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9)],
    ids=["AdamW", "SGD"],
)
def test_an_existing_optimizer_goes_on_training_a_moved_model(make, steps_before):
    def train(device):
        model = tied_model()
        optimizer = make(model.parameters())
        for step in range(4):
            if step == steps_before:
                model.to(device)
            tokens = torch.tensor([0, 3, 6], device=model[0].weight.device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), tokens.flip(0)).backward()
            optimizer.step()
        return model[0].weight

    assert_same(train(U), train("cpu"))


@pytest.mark.usefixtures("sharing")
def test_shares_memory_is_exact():
    x = data(4, 6)
    u = x.to(U)
    assert shares_memory(u[:, 1], x[2])
    assert not shares_memory(u[:, ::2], x[:, 1::2])
    assert not shares_memory(u[:2], x[2:])
    assert not shares_memory(u[:0], x)
    assert not shares_memory(u, x.to("meta"))
    assert shares_memory(u, torch.from_numpy(x.numpy()))
    with pytest.raises(TypeError, match="from_numpy"):
        shares_memory(u, x.numpy())


def test_a_move_is_seen_by_modes_and_subclasses():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Marked(torch.Tensor):
        pass

    x = data(3)
    with Watching():
        x.to(U).cpu()
    assert seen == [torch._C.TensorBase.to, torch._C.TensorBase.cpu]
    assert type(x.as_subclass(Marked).to(U).cpu()) is Marked
    assert type(nn.Parameter(x).to(U)) is torch.Tensor
    with pytest.raises(RuntimeError, match="Invalid device index 99"):
        x.to(torch.device(U, 99))


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[1:3]], ids=[*VIEWS, "rows"])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_looks_like_a_copy_and_is_a_retag_where_the_elements_are_packed(view, move):
    base = data(4, 6)
    x, expected = view(base), view(data(4, 6)).clone()
    with audit() as report:
        u = move(x)
    assert (u.stride(), u.storage_offset()) == (expected.stride(), 0)
    assert u.untyped_storage().nbytes() == expected.nbytes
    packed = x.is_contiguous() or x.t().is_contiguous()
    assert (u.data_ptr() == x.data_ptr(), report.copies) == (packed, not packed)
    base.mul_(2)
    assert u._version == 0
    assert_same(u, expected)


@pytest.mark.parametrize("transfer", ["cow", "copy"])
def test_share_shares_in_both_directions_and_leaves_the_flag_alone(transfer):
    base = data(4, 6)
    with flags(transfer=transfer), audit(forbid_copies=True):
        u = share(base[1:, ::2])
        back = share(u, "cpu")
        u.mul_(2), back.add_(1)
        assert torch.unimem.get_flags()["transfer"] == transfer
    assert (u.stride(), u.storage_offset(), base._version) == ((6, 2), 6, 2)
    assert_same(base[1:, ::2], data(4, 6)[1:, ::2] * 2 + 1, device="cpu")


def test_share_names_what_it_cannot_take():
    with pytest.raises(TypeError, match="from_numpy"):
        share(np.ones(2))
    with pytest.raises(ValueError, match="meta"):
        share(data(2), "meta")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_parameter_keeps_its_object_and_its_ties(layout):
    model = torch.nn.Sequential(torch.nn.Module(), torch.nn.Module())
    weight = torch.nn.Parameter(data(3, 3).to_sparse(layout=layout))
    model[0].weight = model[1].weight = weight
    weight.note = "kept"
    for device in (U, "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert (weight.note, weight.requires_grad) == ("kept", True)
        assert_same(weight.detach().to_dense(), data(3, 3), device)
