import gc
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from helpers import U, assert_same, data, overwrite_freed_memory
from ranks import exit_codes

from torch_unimem import audit


def every_collective(rank, device, async_op):
    """Return each collective's output by name."""
    results = {}

    def mine(*shape, seed=0):
        return data(*shape, seed=rank + 2 * seed).to(device)

    def blank(*shape):
        return torch.zeros(shape, device=device)

    def pair(make):
        return [make(), make()]

    def call(name, output, *arguments, **options):
        work = getattr(dist, name)(*(arguments or [output]), **options, async_op=async_op)
        if async_op:
            work.wait()
        results[name] = output

    call("all_reduce", mine(4), op=dist.ReduceOp.MAX)
    call("all_reduce_coalesced", [mine(4), mine(3, seed=1)])
    call("broadcast", mine(4), src=1)
    call("reduce", out := mine(4), dst=0)
    results["reduce"] = out * (rank == 0)
    call("all_gather", out := pair(lambda: blank(4)), out, mine(4))
    call("all_gather_into_tensor", out := blank(8), out, mine(4))
    call("all_gather_coalesced", out := pair(lambda: [blank(4)]), out, [mine(4)])
    results["all_gather_coalesced"] = out[0] + out[1]
    call("gather", out := pair(lambda: blank(4)), mine(4), out if rank == 0 else None, 0)
    call("scatter", out := blank(4), out, [mine(4), mine(4, seed=1)] if rank == 1 else None, 1)
    call("reduce_scatter", out := blank(4), out, [mine(4), mine(4, seed=1)])
    call("reduce_scatter_tensor", out := blank(4), out, mine(8))
    call("all_to_all_single", out := blank(4), out, mine(4))
    call("all_reduce", out := mine(6).relu().to_sparse())
    results["sparse"], results["all_reduce"] = out.to_dense(), mine(4)
    call("all_reduce", results["all_reduce"], op=dist.ReduceOp.MAX)

    for source in (1 - rank, None):
        sending, results[f"recv {source}"] = dist.isend(mine(4), 1 - rank), blank(4)
        assert dist.recv(results[f"recv {source}"], source) == 1 - rank
        sending.wait()
    results["batch"] = blank(4)
    pairs = [(dist.isend, mine(4)), (dist.irecv, results["batch"])]
    for work in dist.batch_isend_irecv([dist.P2POp(op, t, 1 - rank) for op, t in pairs]):
        work.wait()
    dist.barrier()
    if dist.get_backend() == "gloo":  # torch asks for that very name.
        dist.monitored_barrier()

    world = dist.group.WORLD
    results["functional"] = [
        functional.all_reduce(mine(4), "sum", world) + 0,
        functional.all_gather_tensor(mine(4), 0, world) + 0,
        functional.reduce_scatter_tensor(mine(4), "sum", 0, world) + 0,
        functional.all_to_all_single(mine(4), None, None, world) + 0,
        functional.broadcast(mine(4), 1, world) + 0,
        *(t + 0 for t in functional.all_reduce_coalesced([mine(4), mine(2)], "sum", world)),
        *(t + 0 for t in functional.all_gather_into_tensor_coalesced([mine(4), mine(2)], world)),
    ]
    return {name: torch.cat(out) if isinstance(out, list) else out for name, out in results.items()}


def collectives_match_the_cpus(rank):
    for async_op in (False, True):
        with audit(forbid_copies=True):
            ours = every_collective(rank, U, async_op)
        theirs = every_collective(rank, "cpu", async_op)
        for name, expected in theirs.items():
            assert_same(ours[name], expected)
    assert_same(ours["all_reduce"], data(4, seed=0).maximum(data(4, seed=1)))


@pytest.mark.parametrize("backend", ["gloo", None, "unimem:gloo"])
def test_every_collective_matches_the_cpus_in_the_same_group(backend):
    assert exit_codes(collectives_match_the_cpus, backend=backend) == [0, 0]


def objects_and_futures(rank):
    gathered, sent = [None, None], [data(3, seed=rank).to(U)]
    dist.all_gather_object(gathered, sent[0])
    dist.broadcast_object_list(sent, src=1, device=torch.device(U))
    assert_same(gathered[1 - rank], data(3, seed=1 - rank))
    assert_same(sent[0], data(3, seed=1))

    # Rank 0 drops its tensor, and reuses memory, before rank 1 joins in.
    late = dist.new_group()
    if rank == 1:
        dist.barrier(late)
    work = dist.all_reduce(data(5000, seed=rank).to(U) + 0, async_op=True)
    gc.collect()
    _filler = overwrite_freed_memory(5000)
    if rank == 0:
        assert not work.is_completed()
        dist.barrier(late)
    expected = data(5000, seed=0) + data(5000, seed=1)
    assert_same(*work.get_future().wait(), expected)
    work.wait()  # Gloo completes the future first, and result() raises until the work is too.
    assert_same(*work.result(), expected)


def test_objects_travel_and_async_work_keeps_its_bytes():
    assert exit_codes(objects_and_futures) == [0, 0]


def one_rank_dies(rank):
    u = torch.ones(2**18, device=U).share_memory_()
    dist.all_reduce(u)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer"):
        dist.all_reduce(u)


def test_a_rank_that_dies_is_an_error_and_leaves_no_file():
    before = set(Path("/dev/shm").glob("torch_*"))
    assert exit_codes(one_rank_dies) == [0, -signal.SIGKILL]
    left = set(Path("/dev/shm").glob("torch_*")) - before
    assert not [file for file in left if not Path("/proc", file.name.split("_")[1]).exists()]


def normalize_across_ranks(rank):
    mine, whole = slice(3 * rank, 3 + 5 * rank), data(8, 3).requires_grad_()
    expected = torch.nn.BatchNorm1d(3)(whole)
    expected.backward(data(8, 3, seed=1))
    rows = data(8, 3)[mine].to(U).requires_grad_()
    found = torch.nn.SyncBatchNorm(3).to(U)(rows)
    found.backward(data(8, 3, seed=1)[mine].to(U))
    torch.testing.assert_close([found.cpu(), rows.grad.cpu()], [expected[mine], whole.grad[mine]])


def test_sync_batch_norm_uses_the_rows_of_both_ranks():
    assert exit_codes(normalize_across_ranks) == [0, 0]
