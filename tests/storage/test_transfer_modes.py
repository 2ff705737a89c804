"""Copy-on-write moves, and the warning that sharing moves give."""

import warnings

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory
from torch import nn

from torch_unimem import SharedWriteWarning, audit, flags, shares_memory


@pytest.mark.usefixtures("cow")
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


class TestSharedWriteWarning:
    @pytest.fixture(autouse=True)
    def warnings_are_errors(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error", SharedWriteWarning)
            yield

    def test_a_snapshot_that_follows_the_training_warns_once(self):
        model = nn.Linear(3, 1, bias=False).to(U)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        best = {k: v.cpu() for k, v in model.state_dict().items()}
        model(data(2, 3).to(U)).sum().backward()
        with pytest.warns(SharedWriteWarning, match='copy=True.*transfer="cow"') as seen:
            optimizer.step()
        assert [warning.filename for warning in seen] == [__file__]
        optimizer.step()
        assert shares_memory(best["weight"], model.weight)

    @pytest.mark.parametrize("keep", [lambda host: host[1:], lambda host: host.numpy()])
    def test_a_view_or_an_array_of_the_result_counts(self, keep):
        u = torch.zeros(4, device=U)
        _kept = keep(u.cpu())
        with pytest.raises(SharedWriteWarning):
            u.add_(1)
        assert_same(u, torch.zeros(4))

    def test_running_statistics_count_as_written(self):
        norm = nn.BatchNorm1d(2).to(U)
        _mean = norm.running_mean.cpu()
        norm.eval()(data(3, 2).to(U))
        with pytest.warns(SharedWriteWarning):
            norm.train()(data(3, 2).to(U))

    def test_nothing_else_warns_once_sharing_is_named(self):
        torch.unimem.set_flags(transfer="share")
        source = torch.zeros(2, 4)
        u = source.to(U)
        u.cpu().tolist()
        repr(u)
        _kept = [u[0].cpu(), u.to("cpu", copy=True), u.cpu().resize_(999)]
        u[1].add_(1)
        assert source.tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("grown", [0, 1])
def test_either_side_of_a_cow_move_can_grow(grown):
    x = data(8)
    with flags(transfer="cow"):
        sides = [x, x.to(U)]
    sides[grown].resize_(800)[8:] = 1
    assert_same(sides[grown][:8], data(8), device=sides[grown].device.type)
    assert_same(sides[1 - grown], data(8), device=sides[1 - grown].device.type)
