"""For tests that run on a GPU engine: real, simulated, or the late engine."""

import contextlib
import importlib
import json
import sys
import tempfile

import pytest
import simulated_gpu
import torch
from helpers import U, data

HARDWARE = simulated_gpu.MODE is None and torch.cuda.is_available()
HAS_WRITE_HOOK = torch.__version__ >= "2.13"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it asks torch.cuda")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_CACHED = "`make test-gpu` downloads nothing on hardware, and the model is not in the cache"


def has_own_memory():
    """Whether results are born in the GPU's memory, and not in the host's."""
    return importlib.import_module("torch_unimem._C").active_engine().holds_results


def can_load(model):
    from huggingface_hub import try_to_load_from_cache

    return not HARDWARE or bool(try_to_load_from_cache(model, "model.safetensors"))


def fall_behind():
    """Make the next kernels late. Only a real GPU would otherwise keep up."""
    if HARDWARE:
        torch.cuda._sleep(100_000_000)
    elif not simulated_gpu.MODE and "late_engine" not in sys.modules:  # A real mps or xpu.
        gpu = importlib.import_module("torch_unimem._C").active_engine().device
        torch.ones(4096, 4096, device=gpu).matrix_power(16)


def on_device(*shape, seed=0, dtype=torch.float32):
    """`data`, in pool memory that the engine has already mapped."""
    u = data(*shape, seed=seed, dtype=dtype).to(U, copy=True).mul_(1)
    torch.unimem.synchronize()
    return u


def checkpoint(path, lead, seed=0, **options):
    """A tensor as safetensors gives it: a slice of a mapped file's storage."""
    path.write_bytes(bytes(lead) + data(300, seed=seed).numpy().tobytes())
    whole = torch.UntypedStorage.from_file(str(path), nbytes=lead + 1200, **options)
    return torch.empty(0).set_(whole[lead:])


def pending():
    """Return a result that the engine has not yet computed, and what it will be."""
    u = on_device(300)
    fall_behind()
    return (u + 1) * 2, (data(300) + 1) * 2


def assert_close(actual, expected, tolerance=1e-3):
    assert (actual.device.type, expected.device.type) == (U, "cpu")
    assert not torch.unimem.shares_memory(actual, expected)
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def asked_of_the_gpu():
    """Yield a dict that has, after the block, the kernels, waits and copies that CUDA saw."""
    found = {}
    if simulated_gpu.MODE:
        before = simulated_gpu.counts()
        yield found
        found.update({name: now - before[name] for name, now in simulated_gpu.counts().items()})
        return
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield found
        torch.cuda.mem_get_info()  # Marks the end, after which the profiler itself waits.
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as file:
            events = json.load(file)["traceEvents"]
    calls = sorted((e["ts"], e["name"]) for e in events if e.get("cat") == "cuda_runtime")
    end = max(time for time, name in calls if name == "cudaMemGetInfo")
    found["kernels"] = sum(
        e.get("cat") in ("kernel", "gpu_memset") or e.get("name", "").startswith("Memcpy DtoD")
        for e in events
    )
    found["waits"] = sum(name.endswith("Synchronize") for time, name in calls if time < end)
    copies = [e for e in events if e.get("cat") == "gpu_memcpy"]
    for name, way in {"copied bytes": "", "uploaded": "HtoD", "downloaded": "DtoH"}.items():
        found[name] = sum(e["args"]["bytes"] for e in copies if way in e["name"])
