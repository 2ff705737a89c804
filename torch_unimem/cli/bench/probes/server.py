"""A measuring process: it reads a call from each line of its input, and answers on a line."""

import gc
import importlib
import json
import os
import sys
import time
from typing import Any

import torch

from . import collectives, gpu, loading, moves, offload, timing, workloads

THREADS = torch.get_num_threads()


class Probe:
    """What the parent can ask for, besides the functions of `moves`."""

    def load_backend(self) -> float:
        """Import the backend, and return the seconds that it took."""
        start = time.perf_counter()
        importlib.import_module("torch_unimem")
        return time.perf_counter() - start

    def stock_gpus(self) -> list[str]:
        """Return the GPUs that this torch can use."""
        return timing.stock_gpus()

    def load(self, call: str, *arguments: Any) -> Any:
        """Make a call of the load suite."""
        return getattr(loading, call)(*arguments)

    def offload(self, call: str, *arguments: Any) -> Any:
        """Make a call of the offload suite."""
        return getattr(offload, call)(*arguments)

    def all_reduce(self, *arguments: Any) -> dict[str, Any]:
        """Take part in the collectives suite."""
        return collectives.all_reduce(*arguments)

    def prepare(self, builder: str, device: str, arguments: dict[str, Any]) -> list[float]:
        """Build and warm up a workload. Return a digest of its second result, for comparison."""
        torch.manual_seed(0)
        # Waking a second thread for 16 elements times the scheduler, by up to 20x between runs.
        torch.set_num_threads(1 if builder == "small_op" else THREADS)
        self.call, self.device = getattr(workloads, builder)(device, **arguments), device
        self.call()
        self.repeats = 0
        return timing.digest(self.call())

    def start_stepping(self, *arguments: Any) -> list[float]:
        """Build and warm up a step of the gpu suite. Return a digest of its first result."""
        self.stepper = gpu.Stepper(*arguments)
        return self.stepper.first

    def time_step(self) -> list[float]:
        """See `Stepper.time`."""
        return self.stepper.time()

    def summarize_step(self) -> dict[str, Any]:
        """See `Stepper.summary`."""
        return self.stepper.summary()

    def round(self) -> float:
        """Return the seconds for one call of the workload."""
        if not self.repeats:
            seconds = timing.time_round(self.call, 1, self.device)
            if seconds > timing.ROUND_SECONDS:
                self.repeats = 1
                return seconds
            self.repeats = timing.repeats_for(self.call)
        return timing.time_round(self.call, self.repeats, self.device)

    def drop(self) -> None:
        """Free the workload."""
        device, self.call = vars(self).get("device", "cpu"), None
        gc.collect()
        getattr(torch.get_device_module(device), "empty_cache", lambda: None)()


def serve(may_have_backend: bool) -> None:
    """Answer until the input ends."""
    answers, probe = os.fdopen(os.dup(1), "w"), Probe()
    os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
    for name, arguments in map(json.loads, sys.stdin):
        try:
            answer = {"value": (getattr(probe, name, None) or getattr(moves, name))(*arguments)}
        except torch.OutOfMemoryError as error:
            answer = {"out_of_memory": str(error)}
        except Exception as error:
            words = str(error).strip().partition("\n")[0]
            answer = {"error": f"{type(error).__name__}: {words}"}
        if "torch_unimem" in sys.modules and not may_have_backend:
            raise RuntimeError("a stock path ran with the backend imported")
        print(json.dumps(answer), file=answers, flush=True)
