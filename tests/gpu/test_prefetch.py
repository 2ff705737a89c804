"""A non-blocking move of pinned bytes starts its upload at once, and keeps a copy's values."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_gpu
import torch
from gpu_helpers import asked_of_the_gpu, assert_close, fall_behind, has_own_memory, room_for
from helpers import U, assert_same, data, run_script

from torch_unimem import audit, lend

pytestmark = [
    pytest.mark.skipif(not has_own_memory(), reason="the GPU uses the host's memory"),
    pytest.mark.filterwarnings("ignore:About .* do not fit"),
]


def prefetched(source):
    with torch.unimem.stream(torch.unimem.Stream()):
        return source.to(U, non_blocking=True)


@pytest.mark.parametrize("is_on_side_stream", [False, True])
def test_a_non_blocking_move_of_pinned_bytes_starts_at_once(is_on_side_stream):
    stream = torch.unimem.Stream() if is_on_side_stream else None
    batch, weight, results = torch.empty(64, 64).pin_memory(), data(64, 64).to(U) + 0, []
    for step in range(4):
        batch.copy_(data(64, 64, seed=step))
        fall_behind(), weight.mul_(1)
        with audit() as report, asked_of_the_gpu() as asked, torch.unimem.stream(stream):
            moved = batch.to(U, non_blocking=True)
        assert (report.uploaded_bytes, report.waits) == (batch.nbytes, 0)
        if simulated_gpu.MACHINE == "discrete":
            assert asked["uploaded beside kernels"] == batch.nbytes * is_on_side_stream
        results.append(moved.add_(1) @ weight if step % 2 else moved)
    for step, result in enumerate(results):
        x = data(64, 64, seed=step)
        assert_close(result, (x + 1) @ data(64, 64) if step % 2 else x)


def test_a_prefetch_comes_after_a_late_download_into_its_source():
    pinned, source = torch.zeros(4096).pin_memory(), data(4096).to(U)
    fall_behind()
    pinned.copy_(source * 2, non_blocking=True)
    assert_same(prefetched(pinned) + 0, data(4096) * 2)


def test_a_prefetch_whose_source_another_thread_moves_lands_in_no_other_tensor():
    pinned, zeros = torch.full((8192,), -1.0).pin_memory(), torch.zeros(8192)

    def add_beside_prefetches():
        for _ in range(5):
            fall_behind()
            for row in rows:
                pinned.to(U, non_blocking=True), row.add_(1)

    with room_for(40 * pinned.nbytes), ThreadPoolExecutor(1) as thread:
        rows = [torch.full((8192,), float(n), device=U) for n in range(60)]
        adding = thread.submit(add_beside_prefetches)
        while not adding.done():
            pinned.to(U).copy_(zeros)
        adding.result()
    assert [row.cpu().unique().tolist() for row in rows] == [[n + 5] for n in range(60)]


def test_a_prefetch_waits_for_what_its_stream_was_told_to():
    pinned, side = torch.zeros(4096).pin_memory(), torch.unimem.Stream()
    native = torch.ones(4096, device="cuda")
    torch.ones(1, device=U).item(), fall_behind()
    pinned.copy_(native * 2, non_blocking=True)
    side.wait_stream(torch.unimem.current_stream())
    with torch.unimem.stream(side):
        moved = pinned.to(U, non_blocking=True)
    assert_same(moved + 0, torch.full((4096,), 2.0))


def test_lend_waits_for_every_stream_while_a_prefetch_is_open():
    x = torch.zeros(4096, device=U)
    batch = prefetched(torch.ones(4096).pin_memory())
    with lend(x) as (alias,), torch.cuda.stream(torch.cuda.Stream()):
        fall_behind(), alias.add_(1)
    assert_same(x + batch, torch.full((4096,), 2.0))


def test_a_prefetch_that_nobody_uses_gives_its_room_back():
    with room_for(2**20):
        prefetched(torch.ones(15 * 2**14).pin_memory())
        with audit() as report:
            result = torch.ones(2**16, device=U) * 2
    assert report.in_place_bytes == 0
    assert_same(result, torch.full((2**16,), 2.0))


def test_no_thread_waits_for_the_finalizer_of_a_prefetched_storage():
    has_begun, may_end, in_time = threading.Event(), threading.Event(), []

    def finalize():
        has_begun.set(), in_time.append(may_end.wait(20))

    weakref.finalize(prefetched(data(4096).pin_memory()).untyped_storage(), finalize)
    assert not has_begun.is_set()  # The upload holds the storage.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.unimem.synchronize)
        assert has_begun.wait(20)
        torch.unimem.synchronize(), may_end.set()
    assert in_time == [True]


AFTER_A_FAILED_COLLECTIVE = """
    import simulated_gpu, torch.distributed as dist
    from gpu_helpers import room_for
    full = lambda n: torch.full((8192,), float(n), device="unimem")
    full(0).sum().item()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    pinned, summed = torch.full((8192,), -1.0).pin_memory(), full(1)
    with room_for(40 * pinned.nbytes):
        rows = [full(n) for n in range(60)][:10]
        work = dist.all_reduce(summed, async_op=True)
        simulated_gpu.lose_peers()
        with torch.unimem.stream(torch.unimem.Stream()):
            moved = pinned.to("unimem", non_blocking=True)
        rows = [moved + 0, *map(full, range(30))]
        torch.unimem.memory_stats(), torch.cuda.synchronize()
        found = [row.cpu().unique().tolist() for row in rows]
        try:
            work.wait()
        except dist.DistBackendError:
            print(json.dumps(found), flush=True)
        os._exit(0)
"""


@pytest.mark.skipif(not simulated_gpu.MODE, reason="it needs a group that fails")
def test_a_collectives_failure_is_left_to_its_own_wait():
    found = run_script(AFTER_A_FAILED_COLLECTIVE, {"TORCH_NCCL_BLOCKING_WAIT": "1"})
    assert found == [[n] for n in range(-1, 30)]


WAITS_FOR_A_FAILED_COLLECTIVE = """
    import contextlib, simulated_gpu, torch.distributed as dist

    summed = torch.ones(8192, device="unimem")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    work = dist.all_reduce(summed, async_op=True)
    simulated_gpu.lose_peers()
    with contextlib.suppress(dist.DistBackendError):
        torch.unimem.synchronize()
    raised = 0
    for _ in range(2):
        try:
            work.wait()
        except dist.DistBackendError:
            raised += 1
    print(raised, flush=True)
    os._exit(0)
"""


@pytest.mark.skipif(not simulated_gpu.MODE, reason="it needs a group that fails")
def test_each_wait_for_a_failed_collective_raises():
    assert run_script(WAITS_FOR_A_FAILED_COLLECTIVE, {"TORCH_NCCL_BLOCKING_WAIT": "1"}) == 2
