"""torch.save, torch.load, pickle, deepcopy and DLPack."""

import copy
import ctypes
import io
import pickle

import numpy as np
import psutil
import pytest
import torch
from helpers import U, assert_same, data, needs_files_in_place, overwrite_freed_memory, run_script
from torch import nn

from torch_unimem import audit, flags, shares_memory


def views(device):
    table = data(4, 5).to(device)
    return {"table": table, "column": table[:, 2], "empty": torch.empty(0, device=device)}


def assert_views_survived(loaded, device):
    assert_same(loaded["empty"], torch.empty(0), device)
    loaded["table"].neg_()
    assert_same(loaded["table"], -data(4, 5), device)
    assert_same(loaded["column"], -data(4, 5)[:, 2], device)


@pytest.mark.parametrize("zipfile", [True, False])
@pytest.mark.parametrize("transfer", ["share", "cow", "copy"])
@pytest.mark.parametrize(
    ("saved_on", "location", "lands_on"),
    [
        (U, None, U),
        (U, "cpu", "cpu"),
        ("cpu", U, U),
        ("cpu", torch.device(U, 0), U),
        ("cpu", {"cpu": U}, U),
    ],
)
def test_a_checkpoint_lands_where_it_is_sent(saved_on, location, lands_on, transfer, zipfile):
    file = io.BytesIO()
    torch.save(views(saved_on), file, _use_new_zipfile_serialization=zipfile)
    file.seek(0)
    with flags(transfer=transfer):
        loaded = torch.load(file, map_location=location, weights_only=zipfile)
    assert_views_survived(loaded, lands_on)


@needs_files_in_place
def test_a_mapped_checkpoint_lands_without_a_copy(tmp_path):
    path = tmp_path / "big.pt"
    torch.save({"weight": torch.full((2**24,), 3.0, device=U)}, path)
    resident = psutil.Process().memory_info().rss
    with audit(forbid_copies=True):
        weight = torch.load(path, mmap=True)["weight"]
    assert psutil.Process().memory_info().rss - resident < 2**24  # A quarter of its size.
    assert_same(weight, torch.full((2**24,), 3.0))
    weight.zero_()
    assert torch.load(path)["weight"][-1].item() == 3


def test_a_checkpoint_opens_without_the_backend(tmp_path):
    model = nn.Linear(3, 2).to(U)
    optimizer = torch.optim.Adam(model.parameters())
    model(data(1, 3).to(U)).sum().backward()
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "c.pt"
    )
    loaded = run_script(
        f"""
        state = torch.load({str(tmp_path / "c.pt")!r}, map_location="cpu")
        tensors = [state["model"]["weight"], state["optimizer"]["state"][1]["exp_avg"]]
        print(json.dumps([tensor.tolist() for tensor in tensors]))
        """,
        backend=False,
    )
    assert loaded == [model.weight.tolist(), optimizer.state[model.bias]["exp_avg"].tolist()]


@pytest.mark.parametrize("zipfile", [True, False])
def test_an_object_that_reads_a_storage_while_it_is_saved_sees_what_it_always_does(zipfile):
    x = torch.full((4,), 7, dtype=torch.uint8)
    u, snapshots = x.to(U), []

    class Raw:
        def __reduce__(self):
            snapshots.append(u.untyped_storage().cpu())
            return list, (ctypes.string_at(x.untyped_storage().data_ptr(), 4),)

    torch.save([x, Raw(), u], file := io.BytesIO(), _use_new_zipfile_serialization=zipfile)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [list(map(int, part)) for part in loaded] == [[7] * 4] * 3
    snapshots[0].fill_(1)
    assert u.tolist() == [7] * 4


def test_loading_onto_a_missing_device_is_an_error():
    file = io.BytesIO()
    torch.save(data(2), file)
    file.seek(0)
    with pytest.raises(RuntimeError, match="Invalid device index 99"):
        torch.load(file, map_location="unimem:99")


def test_deepcopy_keeps_views_together_and_apart_from_the_original():
    original = views(U)
    assert_views_survived(copy.deepcopy(original), U)
    assert_same(original["table"], data(4, 5))


def test_pickle():
    parameter = nn.Parameter(data(3, 2).to(U).t())
    restored = pickle.loads(pickle.dumps(parameter))
    assert isinstance(restored, nn.Parameter)
    assert not shares_memory(restored, parameter)
    assert_same(restored, data(3, 2).t())


@pytest.mark.parametrize("export", [torch.utils.dlpack.to_dlpack, lambda tensor: tensor])
def test_dlpack_shares_and_outlives_the_exporter(export):
    source = data(10, 10).to(U) + 0
    imported = torch.from_dlpack(export(source[1::2, 3:]))
    source.neg_()
    del source
    _filler = overwrite_freed_memory(100)
    assert_same(imported, -data(10, 10)[1::2, 3:])


def test_dlpack_to_and_from_numpy():
    u = torch.zeros(3, device=U)
    exported = [np.from_dlpack(u.cpu()), np.from_dlpack(u, device="cpu", copy=False)]
    snapshot = np.from_dlpack(u, device="cpu", copy=True)
    u.add_(1)
    assert [array.tolist() for array in (*exported, snapshot)] == [[0] * 3, [1] * 3, [0] * 3]

    array = np.zeros(3, np.float32)
    imported = torch.from_dlpack(array, device=U)
    copies = [torch.from_dlpack(x, device=U, copy=True) for x in (array, torch.from_numpy(array))]
    array += 2
    for copied in (imported, *copies):
        assert_same(copied, torch.zeros(3))
