"""Prints the kernels of one warm token through a 4-bit and an 8-bit layer of bitsandbytes."""

import json

import bitsandbytes
import simulated_gpu
import torch

layers = (
    bitsandbytes.nn.Linear4bit(2048, 2048, quant_type="nf4", compute_dtype=torch.float16),
    bitsandbytes.nn.Linear8bitLt(2048, 2048, has_fp16_weights=False),
)
token, found = torch.ones(1, 1, 2048, dtype=torch.float16).cuda(), []
for layer in map(torch.no_grad(), [layer.cuda() for layer in layers]):
    layer(token)
    before = simulated_gpu.kernels()
    layer(token)
    found.append(simulated_gpu.kernels() - before)
print("\nfound", json.dumps(found))
