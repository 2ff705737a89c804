"""Two ranks on two GPUs, through torch's own ProcessGroupNCCL."""

import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import simulated_gpu
import torch
from gpu_helpers import assert_the_same_kernels
from helpers import data, run
from two_ranks import network

has_two = simulated_gpu.MODE or torch.cuda.device_count() > 1
pytestmark = [
    pytest.mark.skipif(not has_two, reason="it needs two CUDA GPUs"),
    pytest.mark.xdist_group("nccl"),
]


@functools.cache
def ranks(redirected):
    script = Path(__file__).with_name("two_ranks.py")
    launcher = ["-m", "torch_unimem", "run", "--no-native"] * redirected
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        variables = {"SIMULATED_GPU_COUNT": "2", "TMPDIR": folder}
        commands = ([*launcher, script, rank, f"{folder}/store"] for rank in range(2))
        done = list(pool.map(lambda command: run(*command, env=variables, timeout=200), commands))
    assert [rank.returncode for rank in done] == [0, 0], done[0].stderr + done[1].stderr
    return [json.loads(rank.stdout.splitlines()[-1]) for rank in done]


def test_each_rank_has_nccl_and_a_gpu_of_its_own():
    assert [(rank["backend"], rank["gpu"]) for rank in ranks(True)] == [
        ("nccl", "cuda:0"),
        ("nccl", "cuda:1"),
    ]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_give_one_processs_gradients(kind):
    model = network()
    model(data(8, 8)).square().mean().backward()
    for rank in ranks(True):
        found = list(map(torch.tensor, rank[kind]["gradients"]))
        torch.testing.assert_close(
            found, [p.grad for p in model.parameters()], rtol=1e-3, atol=1e-5
        )


def test_a_collective_keeps_its_operands_and_their_order():
    assert [rank["others"] for rank in ranks(True)] == [[8, 6, 7, 5, 15], [8, 6, 7, 5, 10]]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_step_is_level_with_stock(kind):
    stock, ours = (ranks(redirected)[0][kind] for redirected in (False, True))
    for side in (stock, ours):
        print(kind, {key: side[key] for key in ("kernels", "waits", "collectives")})
    assert_the_same_kernels(ours, stock)
    assert ours["waits"] <= stock["waits"]
    assert ours["collectives"] == stock["collectives"] > 0
