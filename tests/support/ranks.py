"""Runs a function on two ranks on loopback, in processes forked from a clean server."""

import datetime
import faulthandler
import multiprocessing
import tempfile

import torch
import torch.distributed as dist

import torch_unimem  # noqa: F401

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch_unimem", "torch._dynamo", "torch.distributed.fsdp", "pytest"]
)
SECONDS = 90


def _rank(function, rank, store, backend, arguments):
    faulthandler.dump_traceback_later(SECONDS - 10)
    torch.set_num_threads(1)
    torch.unimem.init()
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=2, rank=rank)
    function(rank, *arguments)
    dist.destroy_process_group()


def exit_codes(function, *arguments, backend="gloo"):
    """None stands for a rank that hung."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(function, rank, f"{folder}/store", backend, arguments) for rank in range(2)]
        ranks = [CONTEXT.Process(target=_rank, args=job) for job in jobs]
        for rank in ranks:
            rank.start()
        codes = [rank.join(SECONDS) or rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
    return codes
