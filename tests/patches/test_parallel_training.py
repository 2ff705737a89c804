"""torch's distributed engines, against one process on the CPU."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, U, data
from ranks import exit_codes
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

from torch_unimem import audit

RUNS = int(os.environ.get("DDP_RUNS", "5"))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 4))


def train(model, batch, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_trained_as_on_the_cpu(model, steps=3):
    reference = train(network(), data(8, 6), steps)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        ours = ours.full_tensor() if isinstance(ours, DTensor) else ours
        assert ours.device.type == U
        torch.testing.assert_close(ours.cpu(), theirs)


def share(rank):
    return data(8, 6).chunk(2)[rank].to(U)


def sharded(model):
    for part in (model[0], model[2], model):
        fully_shard(part)
    return model


def ddp(rank, options):
    model = DistributedDataParallel(network().to(U), **options)
    with audit() as report:
        train(model, share(rank))
    assert report.copied_bytes < 200, report  # DDP's own lists of bucket indices and used flags.
    assert_trained_as_on_the_cpu(model)


@pytest.mark.parametrize(
    "options",
    [{"device_ids": [0]}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}],
)
def test_ddp(options):
    assert exit_codes(ddp, options) == [0, 0]


def test_ddp_never_hangs():
    assert [exit_codes(ddp, {}) for _ in range(RUNS)] == [[0, 0]] * RUNS


def fsdp(rank):
    model = sharded(network())
    with audit(forbid_copies=True):
        train(model, share(rank))
    assert_trained_as_on_the_cpu(model)

    with torch.device("meta"):
        model = network()
    sharded(model).to_empty(device=U)
    model[0].reset_parameters()
    assert 0 < model[0].weight.full_tensor().abs().max() < 1
    whole = network().state_dict()
    model.load_state_dict(
        {
            k: distribute_tensor(whole[k], v.device_mesh, v.placements)
            for k, v in model.state_dict().items()
        }
    )
    assert_trained_as_on_the_cpu(train(model, share(rank)))


def tensor_parallel(rank):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), init_device_mesh(U, (2,)), plan)
    assert model[0].weight.to_local().shape == (5, 6)
    assert_trained_as_on_the_cpu(train(model, data(8, 6).to(U)))


def random_shards(rank):
    mesh = init_device_mesh(U, (2,))

    def drawn(placement, generator=None):
        whole = distribute_tensor(torch.zeros(8, 50), mesh, [placement])
        local = whole.normal_(generator=generator).to_local()
        both = [torch.empty_like(local) for _ in range(2)]
        torch.distributed.all_gather(both, local)
        return both

    torch.manual_seed(0)
    shards, replicas, later = drawn(Shard(0)), drawn(Replicate()), drawn(Shard(0))
    assert torch.equal(*replicas)
    assert torch.cat([*shards, *later]).unique().numel() > 790
    assert not torch.equal(*drawn(Shard(0), torch.Generator(U).manual_seed(1)))
    torch.manual_seed(0)
    assert torch.equal(torch.cat(drawn(Shard(0))), torch.cat(shards))


@pytest.mark.parametrize("function", [fsdp, tensor_parallel, random_shards])
def test_sharded_training(function):
    assert exit_codes(function) == [0, 0]


def checkpoint(rank, folder, later):
    def start():
        model = sharded(network())
        return model, torch.optim.Adam(model.parameters(), lr=0.05)

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = start()
    train(model, share(rank), 2, optimizer)
    if later:
        group = torch.distributed.new_group()
        saving = dcp.async_save(state(model, optimizer), checkpoint_id=folder, process_group=group)
        for parameter in model.parameters():  # The checkpoint must not follow this.
            parameter.detach().zero_()
        saving.result()
    else:
        dcp.save(state(model, optimizer), checkpoint_id=folder)
    model, optimizer = start()
    dcp.load(loaded := state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert_trained_as_on_the_cpu(train(model, share(rank), 2, optimizer), steps=4)


@pytest.mark.parametrize("later", [False, True])
def test_a_distributed_checkpoint_resumes(later, tmp_path):
    assert exit_codes(checkpoint, tmp_path, later) == [0, 0]


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.slow
def test_the_example_runs_under_torchrun(nodes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    command += [
        f"--nproc-per-node={2 // nodes}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    agents = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", ROOT / "examples" / "train_ddp.py"],
            env=os.environ | {"TORCH_UNIMEM_DEVICES": "2"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(nodes)
    ]
    output = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0] * nodes
    assert "rank 0 of 2 on unimem:0 matches" in output
    assert f"rank 1 of 2 on unimem:{2 - nodes} matches" in output
