"""The simulated GPU refuses what a driver refuses, and a missing wait gives a wrong value there."""

import numpy as np
import pytest
import simulated_gpu
import torch
from gpu_helpers import asked_of_the_gpu, counts_in_trace
from helpers import run_script

pytestmark = pytest.mark.skipif(
    (simulated_gpu.MODE, simulated_gpu.MACHINE) != ("computing", "hopper"),
    reason="it tests the simulator, so one machine will do",
)


def read_after_write(x, side, wait):
    x.fill_(2), wait(side, torch.cuda.default_stream())
    with torch.cuda.stream(side):
        return x * 1, 2


def read_on_the_default_stream(x, side, wait):
    with torch.cuda.stream(side):
        x.fill_(2)
    wait(torch.cuda.default_stream(), side)
    return x * 1, 2


def write_after_read(x, side, wait):
    with torch.cuda.stream(side):
        seen = x * 1
    wait(torch.cuda.default_stream(), side), x.fill_(2)
    return seen, 1


def upload_after_read(x, side, wait):
    seen, pinned = x * 1, torch.zeros(4).pin_memory()
    wait(side, torch.cuda.default_stream())
    with torch.cuda.stream(side):
        x.copy_(pinned, non_blocking=True)
    return seen, 1


@pytest.mark.parametrize(
    "race", [read_after_write, read_on_the_default_stream, write_after_read, upload_after_read]
)
@pytest.mark.parametrize("waits", [True, False])
def test_a_value_is_right_only_with_the_wait_between_two_streams(race, waits):
    x = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    found, right = race(x, torch.cuda.Stream(), lambda one, other: waits and one.wait_stream(other))
    torch.cuda.synchronize()
    assert (found.tolist() == [right] * 4) == waits


def test_a_freed_pinned_block_is_not_reused_before_its_copy():
    uploads = [torch.full((999,), n).pin_memory().cuda(non_blocking=True) for n in range(4)]
    assert [upload[0].item() for upload in uploads] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("count", "pinned", "blocking", "waits"),
    [
        (2**14, False, False, 0),
        (2**15, False, False, 1),
        (2**15, False, True, 1),
        (2**15, True, False, 0),
    ],
)
def test_a_large_pageable_upload_is_a_wait(count, pinned, blocking, waits):
    source, target = torch.ones(count, pin_memory=pinned), torch.empty(count, device="cuda")
    with asked_of_the_gpu() as asked:
        target.copy_(source, non_blocking=not blocking)
    assert asked["waits"] == waits


def test_a_copy_across_the_edge_of_a_registration_is_refused():
    whole, runtime = torch.from_numpy(np.ones(4096, np.float32)), torch.cuda.cudart()
    assert runtime.cudaHostRegister(whole.data_ptr() + 4096, 4096, 0) == runtime.cudaError.success
    with pytest.raises(torch.AcceleratorError, match="invalid argument"):
        whole.cuda()
    assert whole[1024:2048].cuda().sum() == whole[:1024].cuda().sum() == 1024
    with asked_of_the_gpu() as asked:
        runtime.cudaHostUnregister(whole.data_ptr() + 4096)
    assert asked["waits"] == 1


CAPTURE = """
    x, pinned = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory()
    graph, side, earlier = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Event()
    earlier.record()
    def fork(joins):
        side.wait_stream(own := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        joins and own.wait_stream(side)
    try:
        with torch.cuda.graph(graph, capture_error_mode={mode!r}):
            x.copy_(pinned, non_blocking=True), {step}
        pinned.fill_(5), graph.replay()
        print(json.dumps(x[0].item()), flush=True)
    except RuntimeError as error:
        print(json.dumps(str(error.__context__ or error)), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize(
    ("step", "mode", "outcome"),
    [
        ("fork(True), earlier.query()", "relaxed", 6),
        ("fork(False)", "relaxed", "unjoined"),
        ("earlier.synchronize()", "thread_local", "not permitted when stream is capturing"),
        ("earlier.wait()", "relaxed", "uncaptured work"),
        ("torch.cuda.synchronize()", "relaxed", "not permitted when stream is capturing"),
    ],
)
def test_a_capture_replays_pinned_copies_and_refuses_what_cuda_does(step, mode, outcome):
    found = run_script(CAPTURE.format(step=step, mode=mode), backend=False)
    assert found == outcome if isinstance(outcome, int) else outcome in found


def test_a_kernel_takes_memory_at_its_first_launch():
    x, free = torch.ones(4, device="cuda"), []
    for _ in range(3):
        free.append(torch.cuda.mem_get_info()[0])
        x.sinc_()
    assert free[0] > free[1] == free[2]


def test_a_real_gpus_profile_is_counted_by_the_same_rules():
    calls = ["cudaMemcpyAsync", "cudaStreamSynchronize", "cudaMemcpyAsync", "cudaMemcpyAsync"]
    calls += ["cudaGraphLaunch", "cudaEventSynchronize", "cudaMemGetInfo", "cudaDeviceSynchronize"]
    events = [
        {"cat": "cuda_runtime", "name": name, "ts": number, "args": {"correlation": number}}
        for number, name in enumerate(calls)
    ]
    events += [
        {"cat": "gpu_memcpy", "name": name, "args": {"correlation": number, "bytes": size}}
        for number, name, size in [
            (0, "Memcpy HtoD (Pageable -> Device)", 2**20),
            (2, "Memcpy HtoD (Pageable -> Device)", 2**20),
            (3, "Memcpy HtoD (Pageable -> Device)", 8),
            (4, "Memcpy DtoD (Device -> Device)", 16),
        ]
    ]
    found = counts_in_trace([*events, {"cat": "kernel", "name": "ncclDevKernel_AllReduce"}])
    assert found["by name"] == {"Memcpy DtoD": 1, "ncclDevKernel_AllReduce": 1}
    assert (found["waits"], found["graph launches"], found["collectives"]) == (3, 1, 1)
    assert (found["uploaded"], found["downloaded"]) == (2**21 + 8, 0)
