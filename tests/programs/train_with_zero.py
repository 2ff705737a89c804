"""Prints the losses of three steps: under DeepSpeed's ZeRO where there is a GPU."""

import json
import os
import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16))
optimizer, batches = torch.optim.AdamW(model.parameters(), lr=0.01), torch.randn(3, 4, 16)
stage, offloads = int(sys.argv[1]), sys.argv[2] == "True"
if on_gpu := torch.cuda.is_available():
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    zero = {"stage": stage, "reduce_bucket_size": 4096}
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if offloads else {}
    config = {
        "gradient_clipping": 0.0,
        "train_micro_batch_size_per_gpu": 4,
        "zero_force_ds_cpu_optimizer": False,  # That one has to be compiled.
        "zero_optimization": zero,
    }
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

losses = []
for batch in batches:
    loss = model(batch.cuda() if on_gpu else batch).square().sum()
    if on_gpu:
        model.backward(loss), model.step()
    else:
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    losses.append(loss.item())
print("\nfound", json.dumps([loss.is_cuda, losses]))
