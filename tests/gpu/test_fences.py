"""A use of bytes lasts until its fence, though the call that began it has returned."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulated_gpu
import torch
import torch.distributed as dist
from gpu_helpers import asked_of_the_gpu, fall_behind, has_own_memory, needs_cuda, on_device
from helpers import U, assert_same, data, run_script

from torch_unimem import audit, lend, share

pytestmark = needs_cuda
own_memory = pytest.mark.skipif(not has_own_memory(), reason="the GPU uses the host's memory")


@pytest.fixture
def gloo_pair(monkeypatch):
    """A group for this thread, and the backend of its peer."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, kind = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
    with ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), range(2))
    group = dist.ProcessGroup(store, 0, 2)
    for device in ("cpu", U):
        group._register_backend(torch.device(device), kind, ours)
    return group, theirs


def test_a_kernel_sees_what_gloo_received_after_an_earlier_kernel(gloo_pair):
    (group, peer), halves = gloo_pair, torch.zeros(2, 300, device=U)
    work = group.recv([halves[1]], 1, 0)
    assert halves[0].sum() == 0
    peer.send([data(300)], 0, 0).wait(), work.wait()
    assert_same(halves[1] * 1, data(300))
    with audit() as report:
        halves * 2, halves * 2
    assert report.uploaded_bytes <= halves.nbytes or torch.__version__ < "2.13"


@pytest.fixture
def one_rank():
    torch.unimem.init()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize("batched", [None, U, "cuda"])
def test_the_host_sees_a_collectives_result_in_bytes_that_it_shares(lead, batched):
    array, source = np.zeros(300 + lead, np.float32)[lead:], on_device(300)
    target = share(torch.from_numpy(array))
    fall_behind()
    if batched:
        batch = [dist.P2POp(dist.isend, source.to(batched), 0), dist.P2POp(dist.irecv, target, 0)]
        [work.wait() for work in dist.batch_isend_irecv(batch)]
    else:
        dist.all_gather_into_tensor(target, source, async_op=True).wait()
    assert torch.equal(torch.tensor(array), data(300))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("lead", [0, 1])
def test_another_threads_wait_leaves_an_open_batch_alone(lead):
    array, source = np.zeros(300 + lead, np.float32)[lead:], on_device(300)
    with dist._coalescing_manager(device=torch.device(U, 0), async_ops=True) as batch:
        dist.isend(source, 0), dist.irecv(share(torch.from_numpy(array)), 0)
        (other := threading.Thread(target=torch.unimem.synchronize)).start(), other.join()
    batch.wait()
    assert torch.equal(torch.tensor(array), data(300))


@pytest.mark.usefixtures("one_rank")
def test_finished_collectives_let_go_of_their_tensors():
    dist.all_reduce(torch.ones(4, device=U))
    before = torch.unimem.memory_allocated()
    for _ in range(50):
        dist.all_reduce(torch.ones(2**18, device=U), async_op=True)
    torch.cuda.synchronize()
    assert torch.unimem.memory_allocated() - before <= 2**20


@pytest.mark.parametrize("non_blocking", [False, True])
def test_moves_to_and_from_the_native_gpu_are_in_order(non_blocking):
    on_device(300), fall_behind()
    there = (on_device(300) * 1).to("cuda", non_blocking=non_blocking)
    _reusing = [torch.zeros(300).to(U, copy=True) for _ in range(4)]
    back = (there * 2).to(U, non_blocking=non_blocking)
    assert_same(back, data(300) * 2)


@pytest.mark.parametrize("which", ["source", "result"])
def test_bytes_that_we_have_registered_are_pageable_to_the_program(which):
    source = data(300)
    moved = source.to(U)
    x = {"source": source, "result": (moved * 1).cpu()}[which]
    fall_behind()
    pinned, native = x.pin_memory(), x.to("cuda", non_blocking=True)
    assert not x.is_pinned()
    x.zero_()
    assert torch.equal(pinned, data(300))
    assert torch.equal(native.cpu(), data(300))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_pinned_block_that_was_once_moved_outlives_its_copies(direction):
    x, sevens = data(64).pin_memory(), torch.full((63,), 7.0, device=U)
    x.to(U), fall_behind()
    if direction == "up":
        native = x[1:].to("cuda", non_blocking=True)
    else:
        x[1:].copy_(sevens, non_blocking=True)
    del x
    reusing = [torch.empty(64, pin_memory=True).zero_() for _ in range(3)]
    torch.cuda.synchronize()
    assert not torch.stack(reusing).any()
    assert direction == "down" or torch.equal(native.cpu(), data(64)[1:])


def test_a_non_blocking_copy_into_pinned_memory_does_not_wait():
    u, target = on_device(2**16), torch.empty(2**16).pin_memory()
    target.copy_(u * 1, non_blocking=True)
    with asked_of_the_gpu() as asked:
        target.copy_(u * 5, non_blocking=True)
    torch.unimem.synchronize()
    assert asked["waits"] == 0
    assert torch.equal(target, data(2**16) * 5)


def test_the_program_may_register_a_moved_tensor_itself_and_undo_that():
    runtime, weight = torch.cuda.cudart(), data(2**14)
    assert_same(weight.to(U) * 1, data(2**14))
    assert (
        runtime.cudaHostRegister(weight.data_ptr(), weight.nbytes, 0) == runtime.cudaError.success
    )
    moved = weight.to(U, non_blocking=True)
    assert_same(moved * 2, data(2**14) * 2)
    assert runtime.cudaHostUnregister(weight.data_ptr()) == runtime.cudaError.success
    assert_same(moved * 3, data(2**14) * 3)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_debug_mode_for_waits_refuses_ours_and_loses_nothing(read):
    total = on_device(1) * 2
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            read(total)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(total, data(1) * 2)


@torch.library.custom_op("fences::beside", mutates_args=(), device_types="cuda")
def beside(x: torch.Tensor) -> torch.Tensor:
    """Reads a temporary and its operand on a side stream, and makes a temporary there."""
    side, main, temporary = torch.cuda.Stream(), torch.cuda.current_stream(), x + 1
    result, address = torch.empty_like(x), temporary.data_ptr()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        fall_behind(), torch.add(temporary * 1, x, out=result)
    temporary.record_stream(side), x.record_stream(side)
    del temporary
    later = [torch.zeros_like(x) for _ in range(3)]
    assert address not in [tensor.data_ptr() for tensor in later]
    return result


def test_record_stream_holds_bytes_back_inside_a_kernel():
    result = beside(on_device(300))
    _reusing = [torch.zeros(300, device=U) for _ in range(4)]
    assert_same(result, data(300) + 1 + data(300))


@own_memory
def test_another_thread_is_told_that_a_tensor_is_lent():
    u = on_device(4)
    with lend(u), ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="is lent"):
        pool.submit(u.numpy).result(timeout=60)


@own_memory
def test_empty_cache_drops_replicas_but_not_at_every_step_of_a_loop():
    weight, uploaded = data(2**18).to(U), []
    for _ in range(4):
        with audit() as report:
            weight * 2, torch.unimem.empty_cache()
        uploaded.append(report.uploaded_bytes)
    assert uploaded == [2**20, 2**20, 0, 0]
    before = torch.cuda.memory_allocated()
    torch.unimem.empty_cache()
    assert before - torch.cuda.memory_allocated() >= 2**20
    assert_same(weight * 1, data(2**18))


small_gpu = pytest.mark.skipif(simulated_gpu.MACHINE != "discrete", reason="it needs a small GPU")


@small_gpu
def test_replicas_give_way_to_native_allocations():
    body = """
        weights = [torch.ones(2**22).to("unimem") for _ in range(5)]
        sums = lambda: [weight[:9].sum().item() for weight in weights]
        sums(), (native := torch.empty(50 << 20, dtype=torch.uint8, device="cuda"))
        del native
        torch.cuda.empty_cache(), torch.unimem.empty_cache(), sums()
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(50 << 20))
        print(json.dumps(sums()))
    """
    assert run_script(body, {"SIMULATED_GPU_MEMORY_MIB": "128"}) == [9] * 5


@small_gpu
def test_a_tensor_that_was_once_evicted_forbids_no_graph():
    body = """
        idle = torch.ones(2**21).to("unimem")
        idle.sum(), [torch.ones(2**21, device="unimem") for _ in range(7)]
        x, graph = torch.ones(2, device="unimem"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        graph.replay()
        print(json.dumps(y.tolist()))
    """
    assert run_script(body, {"SIMULATED_GPU_MEMORY_MIB": "60"}) == [2, 2]


def test_graphs_let_go_of_the_results_that_the_program_frees():
    x, pool, graphs = on_device(2**18), torch.cuda.graph_pool_handle(), []
    for number in range(8):
        if number == 1:
            before = torch.cuda.memory_allocated()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            y = x * number
    assert torch.cuda.memory_allocated() == before
    [graph.replay() for graph in graphs]
    assert_same(y, data(2**18) * 7)


FAILED = """
    import contextlib
    x, model = torch.ones(300), torch.nn.Linear(4, 4, device="unimem")
    u, saved = x.to("unimem"), torch.nn.Linear(4, 4).state_dict()
    with contextlib.suppress(RuntimeError):
        torch.ones(4, device="unimem")[torch.tensor([1000], device="unimem")]
        torch.cuda.synchronize()
    with contextlib.suppress(RuntimeError):
        u.zero_()
    with contextlib.suppress(RuntimeError):
        torch.unimem.synchronize()
    kept = u.unique().tolist()
    model.load_state_dict(saved)
    is_saved = model.bias.tolist() == saved["bias"].tolist()
    print(json.dumps([kept, x.sum().item(), is_saved]), flush=True)
    os._exit(0)
"""


def test_on_a_failed_gpu_an_overwrite_loses_nothing_and_weights_can_be_loaded_again():
    assert run_script(FAILED) == [[1], 300, True]
