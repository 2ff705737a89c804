"""DistributedDataParallel on unimem, one rank to a device.

TORCH_UNIMEM_DEVICES=2 torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_unimem


def new_model() -> torch.nn.Module:
    """Return the same small network every time."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def train(model: torch.nn.Module, batch: torch.Tensor) -> None:
    """Take a few steps towards the sum of the inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(20):
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()


def main() -> None:
    """Train on every rank's share, and compare with one CPU process that sees all of the data."""
    device = torch.device("unimem", int(os.environ["LOCAL_RANK"]) % torch.unimem.device_count())
    torch.unimem.set_device(device)
    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    reference, model = new_model(), DistributedDataParallel(new_model().to(device))
    batches = torch.randn(ranks, 8, 16)
    with torch_unimem.audit() as report:
        train(model, batches[rank].to(device))
    train(reference, batches.flatten(0, 1))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)
    print(f"rank {rank} of {ranks} on {device} matches the CPU; {report.copied_bytes} bytes copied")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
