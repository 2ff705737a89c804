"""Asks a CUDA machine what NVIDIA's documents leave open, and prints a JSON line for each answer.

Each question has a process of its own, so a crash or a hang loses no other answer. The questions
of the group "driver" need only torch. tests/support has to be on the path.
"""

import argparse
import copy
import ctypes
import importlib
import json
import mmap
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

Answer = dict[str, Any]
Question = Callable[[], Answer]
PAGE, MIB = mmap.PAGESIZE, 2**20
PORTABLE_AND_MAPPED, RELAXED_CAPTURE = 3, 2


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _pages(nbytes: int) -> torch.Tensor:
    """Return resident pages that hold ones. CUDA's context is current afterwards."""
    torch.ones(1, device="cuda").item()
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.uint8).fill_(1)


def _try_to_register(part: torch.Tensor) -> int:
    address, size = ctypes.c_void_p(part.data_ptr()), ctypes.c_size_t(part.nbytes)
    return int(_driver().cuMemHostRegister_v2(address, size, PORTABLE_AND_MAPPED))


def _try_to_unregister(part: torch.Tensor) -> int:
    return int(_driver().cuMemHostUnregister(ctypes.c_void_p(part.data_ptr())))


def _require(status: int) -> None:
    if status:
        raise RuntimeError(f"the driver returned {status}")


def _registered(part: torch.Tensor) -> torch.Tensor:
    _require(_try_to_register(part))
    return part


def _gpu_address(part: torch.Tensor) -> int:
    found, address = ctypes.c_uint64(), ctypes.c_void_p(part.data_ptr())
    _require(_driver().cuMemHostGetDevicePointer_v2(ctypes.byref(found), address, 0))
    return found.value


def _on_the_gpu(part: torch.Tensor) -> torch.Tensor:
    """Return a CUDA tensor over registered bytes."""
    gpu = torch.device("cuda", 0)
    storage = torch._C._construct_storage_from_data_pointer(_gpu_address(part), gpu, part.nbytes)
    return torch.empty(0, dtype=part.dtype, device=gpu).set_(storage)


def _waits(call: Callable[[], object]) -> Answer:
    """Make the call while the GPU is half a second behind, and see whether it has caught up."""
    fall_behind = importlib.import_module("gpu_helpers").fall_behind
    counter = torch.zeros(1, device="cuda")
    fall_behind(), counter.add_(1).item()  # A kernel's first launch may wait.
    for _ in range(10):
        fall_behind(), counter.add_(1)
    earlier_work = torch.cuda.current_stream().record_event()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return {"waits": earlier_work.query(), "ms": round(1e3 * seconds, 2)}


def _registration_waits() -> Answer:
    return _waits(partial(_registered, _pages(16 * MIB)))


def _unregistration_waits() -> Answer:
    pages = _registered(_pages(16 * MIB))
    return _waits(lambda: _require(_try_to_unregister(pages)))


def _upload_waits(nbytes: int) -> Answer:
    source = _pages(nbytes)
    return _waits(partial(source.cuda().copy_, source, non_blocking=True))


def _share_a_page() -> Answer:
    page = _pages(PAGE)
    first, second = _registered(page[:1024]), page[2048:3072]
    if status := _try_to_register(second):
        return {"allowed": False, "status": status}
    _require(_try_to_unregister(first))
    return {"allowed": True, "one outlives the other": _on_the_gpu(second).sum().item() == 1024}


def _unregistration_ends_a_capture(mode: str, relaxed: bool) -> Answer:
    pages, graph = _registered(_pages(MIB)), torch.cuda.CUDAGraph()
    counter, other_mode = torch.zeros(1, device="cuda").add_(1), ctypes.c_int(RELAXED_CAPTURE)

    def exchange_modes() -> None:
        if relaxed:
            runtime = ctypes.CDLL(None)
            _require(runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(other_mode)))

    status = None
    try:
        with torch.cuda.graph(graph, capture_error_mode=mode):
            counter.add_(1)
            exchange_modes()
            status = _try_to_unregister(pages)
            exchange_modes()
            counter.add_(1)
    except RuntimeError as error:
        if status is None:
            raise
        return {"ends it": True, "status": status, "error": _first_line(error)}
    graph.replay()
    return {"ends it": False, "status": status, "replays": counter.item() == 3}


def _atomics() -> Answer:
    """The self-check's sums: of small whole numbers, which are exact in any order."""
    found, rows = {}, torch.arange(256) % 3
    values = torch.randint(-4, 5, (256, 256), generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        source = values.to(dtype)
        target = _registered(_pages(source.nbytes).view(dtype).zero_())
        _on_the_gpu(target).view_as(source).index_add_(0, rows.cuda(), source.cuda())
        torch.cuda.synchronize()
        expected = torch.zeros_like(source).index_add_(0, rows, source)
        found[str(dtype).removeprefix("torch.")] = torch.equal(target.view_as(source), expected)
        _require(_try_to_unregister(target))
    return found


def _copy_across_an_edge(*registered_halves: int) -> Answer:
    pages = _pages(2 * MIB)
    for half in registered_halves:
        _registered(pages.chunk(2)[half])
    try:
        uploaded = pages.cuda()
    except RuntimeError as error:
        return {"refused": True, "error": _first_line(error)}
    return {"refused": False, "right values": torch.equal(uploaded.cpu(), pages)}


def _same_address() -> Answer:
    pages = _registered(_pages(MIB))
    return {"same": _gpu_address(pages) == pages.data_ptr()}


def _counts_of_known_work() -> Answer:
    host = torch.ones(1024).pin_memory()
    on_gpu = host.cuda().add_(1)
    with importlib.import_module("gpu_helpers").asked_of_the_gpu() as asked:
        on_gpu.copy_(host, non_blocking=True).add_(1).add_(1).add_(1)
        host[:256].copy_(on_gpu[:256], non_blocking=True)
        torch.cuda.current_stream().synchronize()
    known = {"kernels": 3, "waits": 1, "uploaded": 4096, "downloaded": 1024}
    seen = {name: asked[name] for name in known}
    return {"sees them": seen == known, "seen": seen}


def _training(wrap: Callable[[torch.nn.Module], torch.nn.Module]) -> Answer:
    """Train on unimem and on the CPU. Memory goes back to the driver after each step."""
    unimem = importlib.import_module("torch_unimem.device")
    torch.manual_seed(0)
    twin = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Tanh())
    model, batches = copy.deepcopy(twin).to("unimem"), torch.randn(3, 8, 1024)
    with unimem.audit() as report:
        for network, device in ((wrap(model), "unimem"), (twin, "cpu")):
            optimizer = torch.optim.SGD(network.parameters(), 0.1)
            for batch in batches:
                network(batch.to(device)).square().sum().backward()
                optimizer.step(), optimizer.zero_grad(), unimem.empty_cache()
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    same = all(torch.allclose(ours.cpu(), theirs, atol=1e-3) for ours, theirs in pairs)
    return {"the CPU's weights": same, "launches": report.launches}


def _expandable_segments() -> Answer:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    found = _training(lambda model: model)
    return found | {"in use": any(s["is_expandable"] for s in torch.cuda.memory_snapshot())}


def _nccl() -> Answer:
    importlib.import_module("torch_unimem")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    found = _training(torch.nn.parallel.DistributedDataParallel)
    gathered = torch.zeros(4, device="unimem")
    torch.distributed.all_gather_into_tensor(gathered, torch.arange(4.0).to("unimem"))
    return found | {"gathers": gathered.tolist() == [0, 1, 2, 3]}


GROUPS: dict[str, dict[str, Question]] = {
    "driver": {
        "no call at all, as a control": partial(_waits, lambda: None),
        "a registration of 16 MiB": _registration_waits,
        "an unregistration of 16 MiB": _unregistration_waits,
        "a pageable upload of 32 KiB": partial(_upload_waits, 2**15),
        "a pageable upload of 1 MiB": partial(_upload_waits, MIB),
        "a pageable upload of 64 MiB": partial(_upload_waits, 64 * MIB),
        "two registrations in one page": _share_a_page,
        **{
            f"an unregistration in a {mode} capture{', relaxed' * relaxed}": partial(
                _unregistration_ends_a_capture, mode, relaxed
            )
            for mode in ("thread_local", "global")
            for relaxed in (False, True)
        },
        "atomic adds in host memory are right": _atomics,
        "a copy that leaves a registration": partial(_copy_across_an_edge, 0),
        "a copy that enters a registration": partial(_copy_across_an_edge, 1),
        "a copy across two registrations": partial(_copy_across_an_edge, 0, 1),
        "the GPU's address of registered memory": _same_address,
        "asked_of_the_gpu on known work": _counts_of_known_work,
    },
    "engine": {
        "training on expandable segments": _expandable_segments,
        "training under NCCL, with one rank": _nccl,
    },
}


def _reply(question: Question, connection: Connection) -> None:
    try:
        connection.send(question())
    except Exception as error:
        connection.send({"no answer": _first_line(error)})


def ask(question: Question, seconds: float) -> Answer:
    """Return the answer from a forked process, which spares each question torch's import."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_reply, args=(question, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else {"no answer": f"none in {seconds:.0f} s"}
    except EOFError:
        child.join(1)
        return {"no answer": f"its process ended with status {child.exitcode}"}
    finally:
        child.kill()
        child.join(1)


def main() -> None:
    """Ask one group's questions in turn. This process must not start CUDA, since it forks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--seconds", type=float, default=30, help="for each question")
    options = parser.parse_args()
    for words, question in GROUPS[options.group].items():
        answer = ask(question, options.seconds)
        print("\n" + json.dumps({"question": words, "answer": answer}), flush=True)


if __name__ == "__main__":
    main()
