"""What waits, what is copied and what runs on the CPU, each with its values checked."""

import gc

import psutil
import pytest
import simulated_gpu
import torch
from gpu_helpers import (
    HAS_WRITE_HOOK,
    asked_of_the_gpu,
    checkpoint,
    fall_behind,
    needs_cuda,
    on_device,
    pending,
)
from helpers import U, assert_same, data, needs_files_in_place

from torch_unimem import audit, shares_memory


def costs(report):
    return report.waits, report.copies, report.fallbacks


OPS = {
    "one element": lambda t: t[0, :1] * 2,
    "no element": lambda t: t[:0] + 1,
    "a kernel that allocates": lambda t: t.flip(0),
    "two results": lambda t: t.max(1).values,
    "a factory": lambda t: torch.arange(7, device=t.device),
    "a factory with a kernel": lambda t: torch.tril_indices(3, 3, device=t.device),
    "a Python number set": lambda t: (c := t.clone(), c.__setitem__(2, 1))[0],
    "a CPU scalar": lambda t: t * torch.tensor(2.0),
    "an empty out=": lambda t: torch.neg(t, out=t.new_empty(0)),
    "set_": lambda t: t.new_empty(0).set_(t * 2),
    "a change of dtype": lambda t: t.half(),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.usefixtures("on_the_host")
def test_an_op_of_any_size_is_queued_and_its_result_is_born_in_the_pool(op):
    u = on_device(4, 8) * 1
    with audit() as report:
        result = op(u)
    assert report.launches > 0
    assert costs(report) == (0, 0, {})
    segments = torch.unimem.memory_snapshot()
    inside = [0 <= result.data_ptr() - s["address"] < s["total_size"] for s in segments]
    assert any(inside) or result.numel() == 0
    assert_same(result, op(data(4, 8)))


def test_results_count_in_the_statistics_and_their_blocks_are_reused_at_once():
    u = on_device(2**18)
    gc.collect()
    before = torch.unimem.memory_allocated()
    torch.unimem.reset_peak_memory_stats()
    fall_behind()
    with audit() as report:
        for _ in range(300):
            u = u.flip(0)
    assert costs(report) == (0, 0, {})
    assert torch.unimem.memory_allocated() == before
    assert torch.unimem.max_memory_allocated() == before + u.nbytes
    assert_same(u, data(2**18))


@needs_cuda
@pytest.mark.usefixtures("on_the_host")
def test_the_users_own_gpu_tensors_stay_in_the_gpus_allocator():
    u = on_device(2**18)
    ours, theirs = torch.unimem.memory_allocated(), torch.cuda.memory_allocated()
    native, result = torch.ones(2**18, device="cuda"), u.flip(0)
    assert torch.cuda.memory_allocated() - theirs == native.nbytes
    assert torch.unimem.memory_allocated() - ours == result.nbytes


@needs_cuda
@pytest.mark.usefixtures("on_the_host")
def test_the_audit_counts_the_waits_that_the_driver_sees():
    u = on_device(300)
    with audit() as report, asked_of_the_gpu() as asked:
        (u * 2).sum().item()
        u.cpu()
        (u * 2).cpu()
        torch.unimem.synchronize()
    assert (report.waits, asked["waits"]) == (2, 2)
    assert "2 waits" in str(report)


def test_weights_in_a_private_mapping_cost_no_wait_and_at_most_one_copy(tmp_path):
    weight = checkpoint(tmp_path / "file", 64).to(U)
    with audit() as first:
        weight + 1
    with audit() as later:
        result = weight + 1
    assert first.copied_bytes <= weight.nbytes
    assert costs(later) == (0, 0, {})
    assert_same(result, data(300) + 1)
    assert_same(weight.mul_(2), data(300) * 2)


@pytest.mark.usefixtures("sharing")
def test_a_file_that_others_can_write_is_done_with_when_the_op_returns(tmp_path):
    weight = checkpoint(tmp_path / "file", 64, shared=True).to(U)
    fall_behind()
    result = weight * 2
    with open(tmp_path / "file", "r+b") as file:
        file.write(bytes(1264))
    assert_same(result, data(300) * 2)


@needs_files_in_place
@pytest.mark.parametrize("lead", [8, 13])
@pytest.mark.usefixtures("on_the_host")
def test_misaligned_weights_move_once(lead, tmp_path):
    weight = checkpoint(tmp_path / "file", lead).to(U)
    view = weight[4:]
    with pytest.raises(RuntimeError, match="re-homed once"), audit(forbid_copies=True):
        weight * 2
    with audit() as first:
        weight * 2
    assert [(r.copies, r.copied_bytes, "re-homed" in r.reason) for r in first.records] == [
        (1, 1200, True)
    ]
    with audit() as later:
        weight.mul_(2)
    assert costs(later) == (0, 0, {})
    assert_same(view, data(300)[4:] * 2)


@needs_files_in_place
@pytest.mark.parametrize("written", [False, True])
@pytest.mark.usefixtures("on_the_host")
def test_a_moved_weight_leaves_the_resident_set_unless_its_pages_were_written(written, tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(8 + 2**22))
    whole = torch.UntypedStorage.from_file(str(path), nbytes=8 + 2**22)
    torch.empty(0).set_(whole[8:]).sum()
    if written:
        whole[2**21] = 1
    (torch.empty(0).set_(whole[8:]).to(U) * 2).cpu()
    (mapping,) = (m for m in psutil.Process().memory_maps() if m.path == str(path))
    assert (mapping.rss > 2**21, whole[2**21]) == (written, written)


def test_misaligned_bytes_that_were_exported_stay_where_they_are(tmp_path):
    u = checkpoint(tmp_path / "file", 8).to(U)
    exported = torch.from_dlpack(u)
    u.mul_(2)
    assert_same(exported, data(300) * 2)


@needs_cuda
@pytest.mark.usefixtures("sharing")
def test_a_pinned_batch_that_is_moved_non_blocking_costs_no_wait():
    x = data(300).pin_memory()
    with audit() as report:
        result = x.to(U, non_blocking=True) * 2
    assert costs(report) == (0 if HAS_WRITE_HOOK else 1, 0, {})
    assert_same(result, data(300) * 2)


@pytest.mark.usefixtures("sharing")
def test_misaligned_bytes_that_the_host_holds_stay_shared(tmp_path):
    x = checkpoint(tmp_path / "file", 8)
    u = x.to(U)
    with audit() as report:
        u.mul_(2)
        u.cumsum_(0)
    assert any("staged" in record.reason for record in report.records)
    assert shares_memory(u, x)
    torch.testing.assert_close(x, (data(300) * 2).cumsum(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_weights_that_the_host_still_holds_cost_no_wait(transfer):
    torch.unimem.set_flags(transfer=transfer)
    x = data(300)
    weight = x.to(U)
    with audit() as report:
        results = [weight * 2 for _ in range(5)]
    assert costs(report) == (0 if HAS_WRITE_HOOK or transfer == "cow" else 5, 0, {})
    assert shares_memory(weight, x)
    assert_same(results[-1], data(300) * 2)


@pytest.mark.usefixtures("on_the_host")
def test_a_write_copies_only_while_the_host_holds_the_bytes():
    x, y = data(300), data(300)
    kept, alone = x.to(U), y.to(U)
    kept + alone
    del y
    with audit() as report:
        kept.mul_(2), alone.mul_(2)
    assert (report.copies, report.fallbacks) == (1, {})
    assert torch.equal(x, data(300))
    assert_same(kept + alone, data(300) * 4)


@pytest.mark.skipif(simulated_gpu.MACHINE != "registered", reason="it counts registrations")
@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_bytes_are_registered_once_and_until_they_are_freed(transfer):
    torch.unimem.set_flags(transfer=transfer)
    x, u = data(300), on_device(300)
    gc.collect()
    with asked_of_the_gpu() as asked:
        for _ in range(5):
            (u + x.to(U)).sum().item()
    assert (asked["registrations"], asked["unregistrations"]) == (1, 0)
    with asked_of_the_gpu() as asked:
        del x
    assert (asked["unregistrations"], asked["waits"]) == (1, 1)  # That is the wait.


@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_freed_inputs_do_not_pile_up_behind_the_queue(transfer):
    torch.unimem.set_flags(transfer=transfer)

    def resident():
        simulators = simulated_gpu.counts()["staged"] if simulated_gpu.MODE else 0
        return psutil.Process().memory_info().rss - simulators

    total, before, most = torch.zeros(1, device=U), resident(), 0
    for _ in range(24):
        x = torch.ones(10 << 20)
        total += x.to(U)[-1:]
        most = max(most, resident() - before)
    assert most < 480 << 20  # Of 960 MiB.
    assert total.item() == 24


@pytest.mark.parametrize("timed", [False, True])
def test_recording_an_event_does_not_wait_and_waiting_for_one_leaves_later_work(timed):
    first, last = (torch.unimem.Event(enable_timing=timed) for _ in range(2))
    u, expected = pending()
    early = u.to("cpu", non_blocking=True)
    with audit() as report:
        first.record()
        fall_behind()
        later = u * 2 * 2 * 2
        last.record()
    assert report.waits == 0
    first.synchronize()
    assert torch.equal(early, expected)
    assert first.query()
    assert not last.query()
    last.synchronize()
    if timed:
        assert first.elapsed_time(last) > 0
    assert_same(later, expected * 8)


@needs_cuda
def test_the_device_has_the_gpus_name():
    assert torch.unimem.get_device_name() == torch.cuda.get_device_name()
    with torch.unimem.flags(engine="cpu"):
        assert torch.unimem.get_device_name() == "unimem host memory 0"


@pytest.mark.usefixtures("on_the_host")
def test_a_trace_says_what_left_the_gpu_and_what_waited():
    u, whole = on_device(300), torch.ones(3, 3, dtype=torch.int64, device=U)
    with audit(trace=True) as report:
        (u + 1).sum().item()
        whole @ whole
        u.mul_(2), torch.unimem.synchronize()
    rows = {record.op: (record.engine, record.waits) for record in report.ops}
    assert rows.pop("aten::mm")[0] == "cpu"
    assert rows == {
        "aten::add": ("cuda", 0),
        "aten::sum": ("cuda", 0),
        "aten::_local_scalar_dense": ("cpu", 1),
        "aten::mul_": ("cuda", 0),
        "synchronize": ("", 1),
    }
    assert sum(record.waits for record in report.ops) == report.waits
    assert "refused" in next(record.reason for record in report.ops if record.op == "aten::mm")


@pytest.mark.usefixtures("on_the_host")
def test_the_profilers_lane_shows_launches_and_waits():
    u, kinds = on_device(300), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1]) as profiler:
        (u + 1).cpu()
    assert {"aten::add (launch)", "unimem::wait", "unimem::move"} <= {
        e.name for e in profiler.events()
    }
