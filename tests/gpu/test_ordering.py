"""A host read sees finished work, a host write never races a kernel, and no operand dangles."""

import ctypes
import io
import os

import numpy as np
import pytest
import torch
from gpu_helpers import checkpoint, fall_behind, on_device, pending
from helpers import U, assert_same, data, overwrite_freed_memory

from torch_unimem import flags, lend, share, shares_memory
from torch_unimem.engines import choice

maps_memory = pytest.mark.skipif(
    os.environ.get("LATE_ENGINE") == "refusing", reason="staged ops finish at once"
)


def written_by_a_child(u):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, (u + 0).cpu().numpy().tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    return torch.frombuffer(bytearray(os.read(reader, 4096)), dtype=torch.float32)


def lent_to_the_cpu(u):
    with lend(u, engine="cpu") as (alias,):
        return alias.clone()


def read_through(tensor):
    return np.frombuffer(ctypes.string_at(tensor.data_ptr(), 1200), np.float32).copy()


def swapped_twice(u):
    u.untyped_storage().byteswap(u.dtype)
    return torch.from_numpy(u.cpu().numpy().byteswap())


def saved(u):
    torch.save(u, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


READS = {
    "cpu": lambda u: u.cpu().clone(),
    "copy": lambda u: u.to("cpu", copy=True),
    "copy_": lambda u: torch.empty(300).copy_(u),
    "item": lambda u: torch.tensor([v.item() for v in u]),
    "tolist": lambda u: torch.tensor(u.tolist()),
    "share": lambda u: share(u, "cpu").clone(),
    "numpy": lambda u: torch.tensor(u.numpy()),
    "cpu engine": flags(engine="cpu")(lambda u: (u * 1).cpu().clone()),
    "lazy clone": lambda u: u._lazy_clone().mul_(1).cpu().clone(),
    "resize_": lambda u: u.resize_(3000)[:300].cpu().clone(),
    "sparse fallback": lambda u: u.to_sparse().to_dense().cpu().clone(),
    "dlpack": lambda u: torch.from_numpy(np.from_dlpack(u, device="cpu")).clone(),
    "lend": lent_to_the_cpu,
    "torch.save": saved,
    "set_ of a CPU tensor": lambda u: torch.from_numpy(read_through(torch.empty(0).set_(u))),
    "byteswap": swapped_twice,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_the_host_never_reads_a_result_early(read):
    u, expected = pending()
    assert torch.equal(read(u), expected)


@pytest.mark.usefixtures("on_the_host")
def test_a_forked_child_never_reads_a_result_early():
    u, expected = pending()
    assert torch.equal(written_by_a_child(u), expected)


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
    pending()[0].to("cpu", non_blocking=True)  # Its first run may wait: see moved().
    torch.unimem.synchronize()
    u, expected = pending()
    early = u.to("cpu", non_blocking=True)
    assert not torch.unimem.current_stream().query()
    wait()
    assert torch.unimem.current_stream().query()
    assert torch.equal(early, expected)


SOURCES = {
    "torch": lambda: data(300),
    "numpy": lambda: torch.from_numpy(data(300).numpy()),
    "shared memory": lambda: data(300).share_memory_(),
    "cpu() result": lambda: on_device(300).cpu(),
}


def moved(x, to_be_written=False):
    """A real driver may wait when it maps bytes or loads a kernel, so the test's op runs first."""
    u = x.to(U)
    (u.mul_(1) if to_be_written else u * 2).cpu()
    fall_behind()
    return u


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.usefixtures("sharing")
def test_a_write_to_bytes_that_the_host_sees_is_done_when_the_op_returns(source):
    x = source()
    moved(x, to_be_written=True).mul_(2)
    assert torch.equal(x, data(300) * 2)


WRITES = {
    "in place": lambda x: x.zero_,
    "out=": lambda x: lambda: torch.zeros(300, out=x),
    "a view from before": lambda x: x[5:].zero_,
    "numpy afterwards": lambda x: lambda: x.numpy().fill(0),
    "numpy from before": lambda x: (lambda array: lambda: array.fill(0))(x.numpy()),
    "dlpack from before": lambda x: torch.from_dlpack(x).zero_,
    "a capsule from before": lambda x: torch.from_dlpack(torch.to_dlpack(x)).zero_,
    "the storage": lambda x: lambda: x.untyped_storage().fill_(0),
}
WRITES_TO_ANOTHER_MOVE = {
    "another move's cpu()": lambda x: x.to(U).cpu().zero_,
    "the last of many aliases": lambda x: (lambda many: lambda: many[-1].zero_())(
        [x.to(U).cpu() for _ in range(9)]
    ),
}
WRITES |= WRITES_TO_ANOTHER_MOVE


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("prepare", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("transfer", ["cow", "share"])
def test_a_host_write_does_not_reach_an_earlier_kernel(source, prepare, transfer):
    torch.unimem.set_flags(transfer=transfer)
    x = source()
    u = moved(x)
    write = prepare(x)
    fall_behind()
    result = u * 2
    write()
    spares_x = transfer == "cow" and prepare in WRITES_TO_ANOTHER_MOVE.values()
    assert torch.equal(x[5:], data(300)[5:] if spares_x else torch.zeros(295))
    assert_same(result, data(300) * 2)


def test_a_refilled_buffer_gives_each_kernel_its_own_values():
    x, results = torch.empty(300), []
    for seed in range(4):
        x.copy_(data(300, seed=seed))
        fall_behind()
        results += [
            x.to(U) * 2,
            on_device(1) * 0 + x,
            torch.empty(300, device=U).copy_(x, non_blocking=True),
        ]
    x.zero_()
    for number, result in enumerate(results):
        assert_same(result, data(300, seed=number // 3) * (1 if number % 3 else 2))


@pytest.mark.parametrize("source", [SOURCES["torch"], SOURCES["cpu() result"]])
@pytest.mark.parametrize("keep", [False, True])
def test_a_host_write_does_not_reach_a_kernel(source, keep):
    x = source()
    u = moved(x)
    result = u * 2
    if not keep:
        del u  # Now x could take the bytes over.
    x.zero_()
    assert_same(result, data(300) * 2)


@pytest.mark.usefixtures("sharing")
def test_a_move_under_cow_does_not_lift_the_guard_of_a_sharing_move():
    x = data(300)
    result = moved(x) * 2
    with flags(transfer="cow"):
        x.to(U)
    x.zero_()
    assert_same(result, data(300) * 2)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_as_on_cuda_pageable_memory_may_be_refilled_after_a_non_blocking_move(source):
    x = source()
    array = x.numpy()
    moved(x)
    result = x.to(U, non_blocking=True) * 2
    array.fill(0)
    assert_same(result, data(300) * 2)


@pytest.mark.usefixtures("sharing")
def test_a_write_to_shared_bytes_is_done_at_once_after_a_non_blocking_move_too():
    u = on_device(300)
    host, _other = u.cpu(), u.to("cpu", non_blocking=True)
    fall_behind()
    u.add_(1)
    assert torch.equal(host, data(300) + 1)

    x = data(300)
    first, _other = moved(x, to_be_written=True), x.to(U, non_blocking=True)
    first.mul_(2)
    assert torch.equal(x, data(300) * 2)


@pytest.mark.usefixtures("sharing")
def test_an_alias_by_way_of_dlpack_sees_finished_writes():
    u = on_device(300)
    host = torch.from_dlpack(u).cpu()
    fall_behind()
    u.add_(1)
    assert torch.equal(host, data(300) + 1)


@pytest.mark.parametrize("transfer", ["share", "cow", "copy"])
def test_operands_outlive_their_kernel(transfer):
    torch.unimem.set_flags(transfer=transfer)
    x = data(300)
    result = moved(x) * 2
    del x
    _filler = overwrite_freed_memory(300)
    assert_same(result, data(300) * 2)


def sevens_by_copy_on_write():
    x = torch.full((300,), 7.0)
    return x.to(U).mul_(1)


def test_the_first_write_copies_what_queued_kernels_wrote():
    u, expected = pending()
    early = u.to("cpu", non_blocking=True)
    u.add_(1)
    assert_same(u, expected + 1)
    assert torch.equal(early, expected)


REUSES = {
    "a kernel": lambda: torch.full((300,), 7.0, device=U),
    "a copy from the host": lambda: torch.full((300,), 7.0).to(U, copy=True),
    "a CPU kernel": flags(random="cpu")(lambda: torch.empty(300, device=U).uniform_(7, 7)),
    "the first write under cow": sevens_by_copy_on_write,
    "a storage that grows": lambda: torch.UntypedStorage(0, device=U).resize_(1200).fill_(7),
}


@pytest.mark.parametrize("reuse", REUSES.values(), ids=REUSES)
def test_a_freed_block_is_reused_only_after_its_kernels(reuse):
    u = on_device(300)
    fall_behind()
    result = (u + 1) * 2
    del u
    sevens = [reuse() for _ in range(3)]
    assert_same(result, (data(300) + 1) * 2)
    assert [set(values.tolist()) for values in sevens] == [{7}] * 3


@pytest.mark.usefixtures("on_the_host")
def test_a_weight_is_rehomed_to_a_freed_block_only_after_its_kernels(tmp_path):
    first, second = (checkpoint(tmp_path / str(seed), 13, seed).to(U) for seed in range(2))
    first.neg().cpu()
    fall_behind()
    result = first * 2
    del first
    assert_same(second + result, data(300, seed=1) + data(300) * 2)


def test_a_segment_that_the_cache_gives_up_outlives_its_kernels():
    torch.unimem.empty_cache()
    fall_behind()
    sizes = [(20 + 2 * step) << 18 for step in range(12)]  # No block fits the next.
    sums = [torch.ones(size, device=U)[-8:].sum() for size in sizes]
    assert torch.unimem.memory_reserved() < 4 * sum(sizes)
    assert [total.item() for total in sums] == [8] * len(sizes)


def test_a_segment_that_takes_the_place_of_a_released_one_is_mapped_anew():
    for value in range(4):
        torch.unimem.empty_cache()
        assert (torch.full((6 << 20,), value, device=U)[-8:] + 1).tolist() == [value + 1] * 8


def test_an_output_grows_in_order():
    u, expected = pending()
    out = torch.add(u, 1, out=torch.empty(0, device=U))
    assert_same(out.resize_(3000)[:300] * 1, expected + 1)


@pytest.mark.usefixtures("sharing")
def test_overlap_across_a_move_is_refused_as_on_the_cpu():
    x = data(8, 8)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.to(U).add_(x.t())


def test_lend_is_fenced_at_both_ends_and_its_aliases_own_the_bytes():
    u, expected = pending()
    with lend(u[10:]) as (alias,):
        fall_behind()
        alias += 1
    expected[10:] += 1
    assert_same(u, expected)
    del u
    torch.unimem.empty_cache()
    _filler = overwrite_freed_memory(300)
    assert torch.equal(alias.cpu(), expected[10:])


def test_a_lent_alias_cannot_grow():
    u = on_device(300)
    with lend(u) as (alias,), pytest.raises(RuntimeError, match="cannot grow"):
        alias.resize_(3000)
    assert_same(u, data(300))


@pytest.mark.usefixtures("sharing")
def test_lend_writes_back_only_what_a_kernel_changed(tmp_path):
    np.ones(300, np.float32).tofile(tmp_path / "file")
    with pytest.warns(UserWarning, match="not writable"):
        read_only = torch.from_numpy(np.memmap(tmp_path / "file", np.float32, "r")).to(U)
    x = torch.zeros(300)
    with lend(x.to(U), x.to(U), read_only) as (first, _, ones):
        first += ones
    assert torch.equal(x, torch.ones(300))


def test_the_scales_that_a_quantized_result_keeps_are_finished_and_stay_valid():
    scales, points = torch.full((300,), 0.5).double().to(U) + 0, torch.zeros(300).long().to(U)
    quantized = torch.quantize_per_channel(data(300, 2).to(U), scales, points, 0, torch.qint8)
    del scales
    _filler = overwrite_freed_memory(600)
    assert quantized.q_per_channel_scales().tolist() == [0.5] * 300


def test_queued_work_does_not_make_memory_run_out():
    torch.unimem.empty_cache()
    limit = torch.unimem.memory_allocated() + 60 * 2**20
    torch.unimem.set_per_process_memory_fraction(limit / torch.unimem.mem_get_info()[1])
    try:
        sizes = [torch.ones(10 * 2**20, device=U).nbytes for _ in range(3)]
    finally:
        torch.unimem.set_per_process_memory_fraction(1.0)
    assert sum(sizes) == 120 * 2**20


@pytest.mark.usefixtures("on_the_host")
def test_a_forked_child_lends_to_the_cpu_and_refuses_the_gpu():
    (u, _), engine = pending(), choice.resolve()
    if (child := os.fork()) == 0:
        with lend(u) as (alias,):
            same = shares_memory(alias, u)
        try:
            torch.unimem.set_flags(engine=engine)
        except RuntimeError as error:
            os._exit(int(not same or "forked child" not in str(error)))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_work_and_gradients_cross_streams():
    side, main = torch.unimem.Stream(priority=-1), torch.unimem.current_stream()
    x = data(8).to(U).requires_grad_()
    side.wait_stream(main)
    with torch.unimem.stream(side):
        fall_behind()
        y = x.square()
        y.record_stream(main)
    main.wait_event(side.record_event())
    y.sum().backward()
    side.synchronize()
    assert side.query()
    assert_same(x.grad, 2 * data(8))
