"""One rank of a CUDA program that trains with DDP and FSDP2: `two_ranks.py RANK STORE`."""

import json
import os
import sys

import torch
import torch.distributed as dist
from gpu_helpers import asked_of_the_gpu
from helpers import data
from torch import nn
from torch.distributed.fsdp import fully_shard


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def sharded(model):
    for part in (model[0], model[2], model):
        fully_shard(part)
    return model


def whole(gradient):
    return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).tolist()


def train(wrap, rank):
    model, rows = wrap(network().cuda()), data(8, 8)[4 * rank : 4 * rank + 4].cuda()
    for _ in range(3):
        model.zero_grad()
        with asked_of_the_gpu() as asked:
            model(rows).square().mean().backward()
    return asked | {"gradients": [whole(weight.grad) for weight in model.parameters()]}


def forked_while_receiving(rank):
    """One rank forks while it receives, and the other sends only after that."""
    store = dist.FileStore(f"{sys.argv[2]}-forks", 2)
    value = torch.full((1,), 8.0 + rank, device="cuda")
    work = dist.irecv(value, 0) if rank else None
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0), store.set(str(rank), "forked"), store.wait(["0", "1"])
    work.wait() if rank else dist.send(value, 1)
    return value.item()


def others(rank):
    """Work that is never waited for, or whose tensor dies first."""
    total, freed = torch.full((4,), 1.0 + rank).cuda(), torch.ones(4, device="cuda")
    dist.all_reduce(total, async_op=True), dist.all_reduce(freed, async_op=True)
    del freed
    reused = torch.full((4,), 7.0, device="cuda")
    doubled, sent = total * 2, torch.full((1,), 5.0 + rank, device="cuda")
    dist.recv(sent, 0) if rank else dist.send(sent, 1)
    dist.barrier()
    swapped = torch.zeros(1, device="cuda")
    batch = [(dist.isend, sent * (rank + 2)), (dist.irecv, swapped)]
    requests = dist.batch_isend_irecv([dist.P2POp(*both, 1 - rank) for both in batch])
    del batch
    torch.zeros(1, device="cuda")
    for request in requests:
        request.wait()
    return [
        forked_while_receiving(rank),
        doubled[0].item(),
        reused[0].item(),
        sent.item(),
        swapped.item(),
    ]


if __name__ == "__main__":
    rank = int(sys.argv[1])
    torch.cuda.set_device(rank)
    bound = torch.device("cuda", rank)
    dist.init_process_group(
        "nccl", f"file://{sys.argv[2]}", rank=rank, world_size=2, device_id=bound
    )
    found = {"ddp": train(nn.parallel.DistributedDataParallel, rank), "fsdp": train(sharded, rank)}
    found |= {"others": others(rank), "backend": dist.get_backend()}
    found["gpu"] = (
        str(sys.modules["torch_unimem"]._C.active_engine().device)
        if "torch_unimem" in sys.modules
        else None
    )
    dist.destroy_process_group()
    print(json.dumps(found))
