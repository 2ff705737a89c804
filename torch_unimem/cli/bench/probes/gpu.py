"""What the gpu suite asks of a process that runs one step, on one device."""

import resource
import sys
import time
from typing import Any

import psutil
import torch

from . import timing
from .steps import CUDA_STEPS, STEPS

WARM_UP = 3


class Stepper:
    """A warm step on `device`, whose kernels run on the torch device `gpu`."""

    def __init__(self, name: str, device: str, gpu: str, tiny: bool) -> None:
        self.device, self.gpu = device, gpu
        torch.ones(1, device=device).item()  # The driver's own memory is not the step's.
        self.resident_before = psutil.Process().memory_info().rss
        torch.manual_seed(0)
        self.step = (STEPS | CUDA_STEPS)[name](device, tiny)
        self.first = timing.digest(self.step())
        for _ in range(WARM_UP):
            self.step()

    def time(self) -> list[float]:
        """Return the seconds until the step's call returns, and until its work is done."""
        timing.synchronize(self.device)
        start = time.perf_counter()
        self.step()
        issued = time.perf_counter()
        timing.synchronize(self.device)
        return [issued - start, time.perf_counter() - start]

    def summary(self) -> dict[str, Any]:
        """Return the peak memory so far, and on unimem what the audit sees of one more step."""
        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        module = getattr(torch, self.gpu)
        on_gpu = module.driver_allocated_memory if self.gpu == "mps" else module.max_memory_reserved
        found = {"peak_host_bytes": resident - self.resident_before, "peak_device_bytes": on_gpu()}
        if self.device != "unimem":
            return found
        with torch.get_device_module("unimem").audit() as report:
            self.step()
        counts = {"launches": report.launches, "waits": report.waits}
        on_cpu = sum(report.fallbacks.values())
        return found | counts | {"ops_on_the_cpu": on_cpu, "copied_bytes": report.copied_bytes}
