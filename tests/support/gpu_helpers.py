"""For tests that run on a GPU engine: real, simulated, or the late engine."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import re
import sys
import tempfile
from collections import Counter

import pytest
import simulated_gpu
import torch
from helpers import U, data

HARDWARE = simulated_gpu.MODE is None and torch.cuda.is_available()
HAS_WRITE_HOOK = torch.__version__ >= "2.13"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it asks torch.cuda")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NOT_CACHED = "`make test-gpu` downloads nothing on hardware, and the model is not in the cache"


def has_own_memory():
    """Whether results are born in the GPU's memory, and not in the host's."""
    return importlib.import_module("torch_unimem._C").active_engine().holds_results


@contextlib.contextmanager
def room_for(nbytes):
    gc.collect(), torch.unimem.empty_cache()
    limit = torch.unimem.memory_stats()["gpu_bytes.all.current"] + nbytes
    torch.unimem.set_per_process_memory_fraction(limit / torch.unimem.mem_get_info()[1])
    try:
        yield limit
    finally:
        torch.unimem.set_per_process_memory_fraction(1.0)


def can_load(model):
    from huggingface_hub import try_to_load_from_cache

    is_offline = HARDWARE or os.environ.get("HF_HUB_OFFLINE") == "1"
    return not is_offline or bool(try_to_load_from_cache(model, "model.safetensors"))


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


def shift_weights(path, lead):
    """Pad a safetensors file's header, so that its weights start `lead` past a 16-byte boundary."""
    contents = path.read_bytes()
    length = int.from_bytes(contents[:8], "little")
    header = contents[8 : 8 + length] + b" " * ((lead - 8 - length) % 16)
    path.write_bytes(len(header).to_bytes(8, "little") + header + contents[8 + length :])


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
        before, names = simulated_gpu.counts(), simulated_gpu.kernels()
        yield found
        found.update({name: now - before[name] for name, now in simulated_gpu.counts().items()})
        found["by name"] = simulated_gpu.kernels() - names
        return
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield found
        torch.cuda.mem_get_info()  # Marks the end, after which the profiler itself waits.
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as file:
            found.update(counts_in_trace(json.load(file)["traceEvents"]))


def counts_in_trace(events):
    """Return the counts that the simulated GPU would give, from a real one's profile."""
    calls = sorted((e for e in events if e.get("cat") == "cuda_runtime"), key=lambda e: e["ts"])
    end = max(call["ts"] for call in calls if call["name"] == "cudaMemGetInfo")
    calls = [call for call in calls if call["ts"] < end]
    copies = [e for e in events if e.get("cat") == "gpu_memcpy"]
    names = Counter(e["name"] for e in events if e.get("cat") == "kernel")
    names += Counter("Memset" for e in events if e.get("cat") == "gpu_memset")
    names += Counter("Memcpy DtoD" for copy in copies if "DtoD" in copy["name"])
    waiting = {
        copy["args"]["correlation"]
        for copy in copies
        if "-> Pageable" in copy["name"]
        or ("Pageable" in copy["name"] and copy["args"]["bytes"] > 2**16)
    }
    marks = ""
    for call in calls:
        if call["name"].endswith(("Synchronize", "Free", "FreeHost")):
            marks += "w"
        elif call["args"]["correlation"] in waiting:
            marks += "c"
        elif re.search("Launch|Async", call["name"]):
            marks += "."
    found = {
        "kernels": names.total(),
        "by name": names,
        "waits": len(re.findall("cw|c|w", marks)),  # A copy and its stream's wait are one.
        "graph launches": sum(call["name"] == "cudaGraphLaunch" for call in calls),
        "collectives": sum(count for name, count in names.items() if "nccl" in name.lower()),
    }
    for name, way in {"copied bytes": "", "uploaded": "HtoD", "downloaded": "DtoH"}.items():
        found[name] = sum(copy["args"]["bytes"] for copy in copies if way in copy["name"])
    return found


def assert_the_same_kernels(ours, stock):
    """Where kernels run on the host's memory, a kernel stands for each memcpy within the GPU."""
    ours, stock = Counter(ours["by name"]), Counter(stock["by name"])
    extra, missing = ours - stock, stock - ours
    copies = [name for name in extra if "direct_copy_kernel_cuda" in name]
    if not has_own_memory() and sum(map(extra.get, copies)) == missing["Memcpy DtoD"]:
        del missing["Memcpy DtoD"]
        extra = {name: count for name, count in extra.items() if name not in copies}
    assert stock.total() > 0
    assert (dict(extra), dict(missing)) == ({}, {})


def native_gpu():
    """The kind of stock GPU that the tests have."""
    return next(kind for kind in ("mps", "cuda", "xpu") if getattr(torch, kind).is_available())


def uses_files_in_place():
    """Whether a native move can leave a mapped file's bytes where they are."""
    if native_gpu() == "mps":
        return True
    if native_gpu() == "xpu" or torch.version.hip:
        return False
    answer, uses_the_hosts_page_tables = ctypes.c_int(), 100
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(answer), uses_the_hosts_page_tables, 0
    )
    return bool(answer.value)


def fill_by_a_raw_kernel(tensor, byte):
    """As another library would: through the address, on the current stream."""
    is_simulated = simulated_gpu.MODE is not None
    runtime = ctypes.CDLL(None if is_simulated else f"{torch.__path__[0]}/lib/libc10_cuda.so")
    address, stream = map(
        ctypes.c_void_p, (tensor.data_ptr(), torch.cuda.current_stream().cuda_stream)
    )
    assert runtime.cudaMemsetAsync(address, byte, ctypes.c_size_t(tensor.nbytes), stream) == 0
