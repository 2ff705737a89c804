"""Copy-on-write moves: what is copied, and when."""

import functools
import io

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory
from torch import nn

from torch_unimem import audit, flags, shares_memory


class TestCopyOnWrite:
    @pytest.mark.parametrize("origin", ["cpu", U])
    @pytest.mark.parametrize("written", [0, 1])
    def test_the_first_write_copies_and_the_other_side_keeps_its_values(self, origin, written):
        source = data(8).to(origin) + 0
        with audit() as report:
            sides = [source, source.to(U if origin == "cpu" else "cpu")]
            assert shares_memory(*sides)
            assert (report.retags, report.copies) == (1, 0)
            sides[written][2:].mul_(2)
            sides[written][:2].mul_(2)
            sides[1 - written].mul_(3)
        assert (report.copies, report.copied_bytes) == (1, 32)
        assert not shares_memory(*sides)
        assert_same(sides[written], data(8) * 2, device=sides[written].device.type)
        assert_same(sides[1 - written], data(8) * 3, device=sides[1 - written].device.type)

    def test_reading_copies_nothing(self):
        x = data(4, 4)
        with audit(forbid_copies=True):
            u = x.to(U)
            result = (u @ u.t() + x).softmax(0)
        assert shares_memory(u, x)
        assert_same(result, (data(4, 4) @ data(4, 4).t() + data(4, 4)).softmax(0))

    def test_the_last_holder_writes_in_place(self):
        with audit(forbid_copies=True):
            u = data(300).to(U)
            _filler = overwrite_freed_memory(300)
            u.add_(1)
        assert_same(u, data(300) + 1)

    def test_a_snapshot_survives_training_and_undeclared_writes(self):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(U)
        expected = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
        snapshot = {k: v.cpu() for k, v in model.state_dict().items()}
        model(data(5, 3).to(U)).pow(3).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        for name, value in model.state_dict().items():
            assert_same(snapshot[name], expected[name], device="cpu")
            assert name == "0.bias" or not torch.equal(value, expected[name])

    def test_a_write_that_no_schema_declares_stays_on_its_side(self):
        library = torch.library.Library("unimem_sneak", "DEF")
        library.define("bump(Tensor x) -> ()")
        library.impl("bump", lambda x: (x.add_(1), None)[1], "CPU")
        x = data(4)
        u = x.to(U)
        torch.ops.unimem_sneak.bump(u)
        assert_same(u, data(4) + 1)
        assert_same(x, data(4), device="cpu")

    def test_bytes_that_others_can_write_are_copied_at_once(self):
        array, exported, shared = np.ones(4, np.float32), torch.ones(4), torch.ones(4)
        with flags(transfer="share"):
            alias = shared.to(U)
        writers = [array, exported.numpy(), alias, torch.ones(4).share_memory_()]
        with audit() as report:
            moved = [x.to(U) for x in (torch.from_numpy(array), exported, shared, writers[-1])]
        for writer in writers:
            writer[:] = 0
        assert report.copies == 4
        for u in moved:
            assert_same(u, torch.ones(4))

    def test_a_sharing_move_of_lazy_bytes_leaves_the_snapshot_alone(self):
        x = data(4)
        snapshot = x.to(U)
        with flags(transfer="share"):
            x.to(U).zero_()
        assert_same(x, torch.zeros(4), device="cpu")
        assert_same(snapshot, data(4))

    def test_a_forbidden_copy_is_reported_at_the_end_and_loses_nothing(self):
        x = data(4)
        u = x.to(U)
        with pytest.raises(RuntimeError, match="copy-on-write"), audit(forbid_copies=True):
            u.add_(1)
        assert_same(u, data(4) + 1)
        assert_same(x, data(4), device="cpu")


@pytest.mark.parametrize("grown", [0, 1])
def test_either_side_of_a_cow_move_can_grow(grown):
    x = data(8)
    with flags(transfer="cow"):
        sides = [x, x.to(U)]
    sides[grown].resize_(800)[8:] = 1
    assert_same(sides[grown][:8], data(8), device=sides[grown].device.type)
    assert_same(sides[1 - grown], data(8), device=sides[1 - grown].device.type)


OVERWRITES = {
    "zero_": lambda t: t.zero_(),
    "fill_": lambda t: t.fill_(2),
    "copy_": lambda t: t.copy_(torch.ones(4, 3, device=t.device)),
    "out=": lambda t: torch.add(torch.ones(4, 3, device=t.device), 1, out=t),
    "foreach": lambda t: torch._foreach_zero_([t]),
}


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_a_full_overwrite_copies_nothing(overwrite):
    x, expected = data(4, 3), data(4, 3)
    u = x.to(U)
    with audit(forbid_copies=True):
        overwrite(u)
    overwrite(expected)
    assert_same(u, expected)
    assert_same(x, data(4, 3), device="cpu")


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_overwrite_that_fails_or_falls_short_keeps_the_other_values():
    x = data(8)
    u = x.to(U)
    with pytest.raises(RuntimeError, match="must match"):
        u.copy_(torch.ones(3, device=U))
    assert_same(u, data(8))
    u = x.to(U)
    whole = u.view(8)
    torch.neg(torch.ones(3, device=U), out=u)
    assert_same(whole, torch.cat([-torch.ones(3), data(8)[3:]]))


def test_a_written_row_copies_the_row_and_leaves_its_dataset():
    dataset = data(100, 50)
    address = dataset.data_ptr()
    with audit() as report:
        rows = [dataset[n : n + 10].to(U) for n in range(0, 100, 10)]
        rows[3].div_(255)
        dataset[95] = 0
    assert dataset.data_ptr() == address
    assert report.copied_bytes <= dataset.nbytes
    assert_same(rows[3], data(100, 50)[30:40] / 255)
    assert_same(rows[9], data(100, 50)[90:])


def test_a_row_does_not_keep_its_dead_dataset_alive():
    before = torch.unimem.memory_allocated()
    dataset = torch.ones(1000, 1000, device=U).cpu()
    row = dataset[7].to(U)
    del dataset
    assert torch.unimem.memory_allocated() - before == 4096
    assert_same(row, torch.ones(1000))


@pytest.mark.parametrize(
    "save", [torch.save, functools.partial(torch.save, _use_new_zipfile_serialization=False)]
)
def test_two_moves_of_one_source_are_saved_apart_and_with_no_copy(save):
    x, file = data(8), io.BytesIO()
    moves = [x.to(U), x.view(torch.int32).to(U), x.to(U).cpu(), x]
    with audit(forbid_copies=True):
        save(moves, file)
    file.seek(0)
    loaded = torch.load(file, map_location="cpu", weights_only=False)  # As the old format needs.
    assert len({tensor.data_ptr() for tensor in loaded}) == 4
    assert_same(loaded[1].view(torch.float32), data(8), device="cpu")
    assert moves[0].untyped_storage().data_ptr() != moves[1].untyped_storage().data_ptr()
