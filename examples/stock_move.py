"""Show what a move to the machine's GPU costs on stock torch. It does not need torch_unimem."""

import time

import psutil
import torch

gpu = torch.accelerator.current_accelerator(check_available=True)
if not gpu:
    raise SystemExit("torch finds no GPU on this machine.")
torch.ones(1).to(gpu).item()
for mebibytes in (1, 32, 1024):
    source = torch.ones(mebibytes << 18)
    available, start = psutil.virtual_memory().available, time.perf_counter()
    moved = source.to(gpu)
    torch.accelerator.synchronize()
    seconds, taken = time.perf_counter() - start, available - psutil.virtual_memory().available
    print(f"{mebibytes:5} MiB: {seconds * 1e3:8.2f} ms, and {taken >> 20} MiB more of the RAM")
    del source, moved
