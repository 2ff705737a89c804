"""Ordering, fallbacks and staging. test_engines.py runs these with `-p late_engine`."""

import gc
import os

import late_engine
import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory

from torch_unimem import _C, audit, flags, lend, shares_memory

KIND = os.environ.get("LATE_ENGINE", "addresses")
maps_memory = pytest.mark.skipif(KIND == "refusing", reason="staged ops finish at once")


def pending():
    """Return a result that the engine has not yet computed, and what it will be."""
    u = data(300).to(U, copy=True)
    return (u + 1) * 2, (data(300) + 1) * 2


def written_by_a_child(u):
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, (u + 0).cpu().numpy().tobytes())
        os._exit(0)
    os.wait()
    return torch.frombuffer(bytearray(os.read(reader, 4096)), dtype=torch.float32)


def lent_to_the_cpu(u):
    with lend(u, engine="cpu") as (alias,):
        return alias.clone()


READS = {
    "cpu": lambda u: u.cpu().clone(),
    "copy": lambda u: u.to("cpu", copy=True),
    "copy_": lambda u: torch.empty(300).copy_(u),
    "item": lambda u: torch.tensor([v.item() for v in u]),
    "tolist": lambda u: torch.tensor(u.tolist()),
    "cow": flags(transfer="cow")(lambda u: u.cpu().clone()),
    "lazy clone": lambda u: u._lazy_clone().mul_(1).cpu().clone(),
    "resize_": lambda u: u.resize_(3000)[:300].cpu().clone(),
    "sparse fallback": lambda u: u.to_sparse().to_dense().cpu().clone(),
    "dlpack": lambda u: torch.from_numpy(np.from_dlpack(u, device="cpu")).clone(),
    "fork": written_by_a_child,
    "lend": lent_to_the_cpu,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_the_host_never_reads_a_result_early(read):
    u, expected = pending()
    assert torch.equal(read(u), expected)


@maps_memory
@pytest.mark.parametrize(
    "wait",
    [
        torch.unimem.synchronize,
        torch.accelerator.synchronize,
        lambda: torch.unimem.current_stream().synchronize(),
        lambda: torch.unimem.current_stream().record_event().synchronize(),
        lambda: torch.unimem.set_flags(engine="cpu"),
    ],
)
def test_work_stays_queued_until_the_host_waits(wait):
    u, expected = pending()
    early = u.to("cpu", non_blocking=True)
    assert not torch.unimem.current_stream().query()
    wait()
    assert torch.unimem.current_stream().query()
    assert torch.equal(early, expected)


@pytest.mark.parametrize("source", [lambda: data(300), lambda: torch.from_numpy(data(300).numpy())])
def test_an_op_on_bytes_that_the_host_sees_finishes_before_it_returns(source):
    x = source()
    u = x.to(U).mul_(2)
    assert torch.equal(x, data(300) * 2)
    result = u + x
    x.zero_()
    assert_same(result, data(300) * 4)


@maps_memory
def test_non_blocking_is_a_promise_to_synchronize():
    x = data(300)
    x.to(U, non_blocking=True).mul_(2)
    assert torch.equal(x, data(300))
    torch.unimem.synchronize()
    assert torch.equal(x, data(300) * 2)


@pytest.mark.parametrize("copy", [False, True])
def test_operands_outlive_their_kernel(copy):
    result = data(300).to(U, copy=copy) * 2
    torch.unimem.empty_cache()
    _filler = overwrite_freed_memory(300)
    assert_same(result, data(300) * 2)


@maps_memory
def test_a_segment_is_mapped_once_and_a_foreign_buffer_until_it_is_freed():
    u, moved = data(300).to(U, copy=True), data(300).to(U)
    u.add_(moved).cpu()
    before = late_engine.counts()
    with audit(forbid_copies=True) as report:
        for _ in range(50):
            u = u + moved
    assert (report.launches, report.fallbacks) == (50, {})
    del moved
    gc.collect()
    torch.unimem.synchronize()
    after = late_engine.counts()
    assert after["maps"] == before["maps"]
    assert after["unmaps"] > before["unmaps"]
    assert after["late launches"] == before["late launches"] + 50


def test_a_small_op_runs_on_the_cpu_engine_and_the_audit_says_so():
    u, expected = pending()
    before = _C.exchange_smallest_offload(4096)
    with audit(forbid_copies=True) as report:
        result = u.sin()
    _C.exchange_smallest_offload(before)
    assert report.fallbacks == {("aten::sin", "too small to repay a launch"): 1}
    assert "aten::sin: too small" in str(report)
    assert_same(result, expected.sin())


@pytest.mark.skipif(KIND != "buffers", reason="only this kind lacks a dtype")
def test_a_dtype_that_the_engine_lacks_costs_no_copy():
    u = data(300).double().to(U)
    with audit(forbid_copies=True) as report:
        result = u * 2
    assert report.fallbacks == {("aten::mul", "the engine lacks float64"): 1}
    assert_same(result, data(300).double() * 2)
    with pytest.raises(TypeError, match="lacks Double"), lend(u):
        pass


@pytest.mark.skipif(KIND != "refusing", reason="only this kind stages")
def test_memory_that_cannot_be_mapped_is_staged_and_counted():
    x = data(300)
    u = x.to(U)
    with audit() as report:
        u.mul_(2)
    assert (report.launches, report.copies, report.copied_bytes) == (1, 2, 2400)
    assert torch.equal(x, data(300) * 2)
    with pytest.raises(RuntimeError, match="staged for the engine"), audit(forbid_copies=True):
        u.mul_(2)
    assert torch.equal(x, data(300) * 2)


def test_a_result_that_the_kernel_allocates_is_adopted_or_counted():
    u = data(30, 10).to(U)
    with audit() as report:
        result = u.flip(0)
    assert_same(result + 1, data(30, 10).flip(0) + 1)
    reasons = [record.reason for record in report.records]
    assert ("result born in the engine's own memory" in reasons) == (KIND != "buffers")


def test_overlap_across_a_move_is_refused_as_on_the_cpu():
    x = data(8, 8)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.to(U).add_(x.t())


def test_lend_is_fenced_at_both_ends_and_its_aliases_own_the_bytes():
    u, expected = pending()
    with lend(u[10:]) as (alias,):
        assert not shares_memory(alias, u) or KIND == "buffers"  # It is the second mapping.
        alias += 1
    expected[10:] += 1
    assert_same(u, expected)
    del u
    torch.unimem.empty_cache()
    _filler = overwrite_freed_memory(300)
    assert torch.equal(alias, expected[10:])


def test_lend_writes_back_only_what_a_kernel_changed(tmp_path):
    np.ones(300, np.float32).tofile(tmp_path / "file")
    with pytest.warns(UserWarning, match="not writable"):
        read_only = torch.from_numpy(np.memmap(tmp_path / "file", np.float32, "r")).to(U)
    x = torch.zeros(300)
    with lend(x.to(U), x.to(U), read_only) as (first, _, ones):
        first += ones
    assert torch.equal(x, torch.ones(300))


def test_an_operand_that_a_result_keeps_stays_valid():
    scales, points = torch.full((300,), 0.5).double().to(U) + 0, torch.zeros(300).long().to(U)
    quantized = torch.quantize_per_channel(data(300, 2).to(U), scales, points, 0, torch.qint8)
    del scales
    _filler = overwrite_freed_memory(600)
    assert quantized.q_per_channel_scales().tolist() == [0.5] * 300


def test_bytes_that_only_the_queue_holds_are_freed_before_memory_runs_out():
    torch.unimem.empty_cache()
    limit = torch.unimem.memory_allocated() + 60 * 2**20
    torch.unimem.set_per_process_memory_fraction(limit / torch.unimem.mem_get_info()[1])
    try:
        sizes = [torch.ones(10 * 2**20, device=U).nbytes for _ in range(3)]
    finally:
        torch.unimem.set_per_process_memory_fraction(1.0)
    assert sum(sizes) == 120 * 2**20


def test_a_forked_child_lends_to_the_cpu_and_refuses_the_gpu():
    u, _ = pending()
    if (child := os.fork()) == 0:
        with lend(u) as (alias,):
            same = shares_memory(alias, u)
        try:
            torch.unimem.set_flags(engine="cuda")
        except RuntimeError as error:
            os._exit(int(not same or "forked child" not in str(error)))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
