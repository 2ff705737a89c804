"""A warm step asks no more of the GPU than on the stock device. It needs no values."""

import functools
import json
from pathlib import Path

import pytest
import simulated_gpu
import torch
from gpu_helpers import (
    ENCODER,
    NOT_CACHED,
    PRETRAINED,
    asked_of_the_gpu,
    assert_the_same_kernels,
    can_load,
    has_own_memory,
)
from helpers import U, run, run_script
from torch import nn

from torch_unimem import audit
from torch_unimem.cli.bench.probes.steps import CUDA_STEPS, STEPS
from torch_unimem.cli.bench.probes.triton_kernels import add

DOWNLOADS = {"pretrained_decode": PRETRAINED, "pretrained_fine_tuning": PRETRAINED}
DOWNLOADS |= {"pretrained_encoder": ENCODER}
EAGER = [*STEPS, "hugging_face_decode", "hugging_face_training", "encoder_off_16_bytes"]
EAGER += ["new_batches", "cudnn_lstm", *DOWNLOADS]
SHOWN = "kernels", "waits", "copied bytes", "registrations", "gpu memory"


def can_run(name):
    return name not in DOWNLOADS or can_load(DOWNLOADS[name])


@functools.cache
def counts(device, names):
    """Return each step's counts, or its error. A new process goes on behind a step that failed."""
    found, script = {}, Path(__file__).with_name("counted_steps.py")
    while left := [name for name in names if name not in found]:
        done = run(script, device, *left)
        for line in done.stdout.splitlines():
            found |= json.loads(line) if line.startswith('{"') else {}
        found |= dict.fromkeys([n for n in left if n not in found][:1], done.stderr)
    return found


@pytest.mark.parametrize("name", [*EAGER, *CUDA_STEPS])
def test_a_step_is_level_with_stock(name, request):
    if not can_run(name):
        pytest.skip(NOT_CACHED)
    chosen = [test for test in request.session.items if test.function is request.function]
    kind = EAGER if name in EAGER else CUDA_STEPS  # The eager counts do not wait for the compiler.
    names = tuple(
        n for test in chosen if (n := test.callspec.params["name"]) in kind and can_run(n)
    )
    stock, ours = sides = [counts(device, names)[name] for device in ("cuda", U)]
    for device, side in zip(("stock", U), sides, strict=True):
        assert isinstance(side, dict), side
        print(f"{name} on {device}:", {key: side.get(key) for key in SHOWN})
    assert_the_same_kernels(ours, stock)
    assert ours["waits"] <= stock["waits"]
    assert ours["registrations"] == 0
    has_own_memory = ours["gpu memory"] is not None
    assert ours["copied bytes"] <= stock["copied bytes"] + 2**16 * has_own_memory
    assert not has_own_memory or ours["gpu memory"] <= 1.05 * stock["gpu memory"]
    assert ours["on the CPU"] == []
    is_graphed = name in ("graphed_decode", "captured_decode")
    assert ours["graph launches"] == stock["graph launches"] >= is_graphed


def test_a_step_that_fails_loses_no_other():
    found = counts("cuda", ("no such step", "prefill"))
    assert "KeyError" in found["no such step"]
    assert found["prefill"]["kernels"] > 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast(U)]
)
@pytest.mark.filterwarnings("error")  # torch warns of weights that are not in one buffer.
def test_an_rnn_runs_on_cudnn_and_its_weights_are_packed_once(kind, mode):
    model, x = kind(6, 8, 2, dropout=0.5, bidirectional=True).to(U), torch.ones(5, 3, 6, device=U)
    copies = []
    with torch.backends.cudnn.flags(enabled=True), mode():
        casts = torch.is_autocast_enabled(U)
        for _ in range(2):
            with audit() as report:
                output = model(x)[0]
            copies.append(report.copies)
            assert report.fallbacks == {}
            if output.requires_grad:
                assert output.grad_fn.name() == "CudnnRnnBackward0"
                output.sum().backward()
    assert output.dtype == (torch.half if casts else torch.float32)
    assert copies == [not casts, 0]
    storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert len(storages) == (16 if casts else 1)


simulated = pytest.mark.skipif(not simulated_gpu.MODE, reason="it describes another machine")


@simulated
@pytest.mark.parametrize(
    ("first", "variables"),
    [
        ("pass", {"LOCAL_RANK": "2"}),
        ("torch.unimem.set_device(2)", {}),
        ("torch.cuda.set_device(2)", {}),
    ],
)
def test_every_kernel_of_a_rank_runs_on_its_gpu(first, variables):
    body = f"""
        import ctypes
        {first}
        model = torch.nn.TransformerEncoderLayer(16, 2, dropout=0).to("unimem")
        model(torch.ones(3, 2, 16, device="unimem")).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        with torch.unimem.lend():
            torch.ones(2, device="cuda")
        print(ctypes.CDLL("libcuda.so.1").simulated_gpu_devices_with_kernels())
    """
    four = {"SIMULATED_GPU_COUNT": "4", "LOCAL_WORLD_SIZE": "4"}
    assert run_script(body, four | variables) == 1 << 2


@simulated
def test_a_composite_that_the_gpu_has_a_kernel_for_takes_it():
    """MPS has such kernels for linear and max_pool2d. Here CUDA is given them."""
    body = """
        called, kernels = [], torch.library.Library("aten", "IMPL")

        def add(name, result):
            kernels.impl(name, lambda *given: called.append(name) or result(*given), "CUDA")

        add("linear", lambda x, *_: x + 0)
        add("linear_backward", lambda x, _, weight, mask: (x + 0, weight + 0, None))
        add("max_pool2d", lambda x, *_: x + 0)
        add("max_pool2d_backward", lambda gradient, *_: gradient + 0)
        import torch_unimem
        x, weight = (torch.ones(n).to("unimem").requires_grad_() for n in ([1, 4, 4], [4, 4]))
        torch.max_pool2d(torch.nn.functional.linear(x, weight), 1).sum().backward()
        print(json.dumps([called, x.grad.device.type]))
    """
    names = ["linear", "max_pool2d", "max_pool2d_backward", "linear_backward"]
    assert run_script(body, backend=False) == [names, U]


def test_a_clone_is_no_wait():
    source = torch.ones(2**16, device=U)
    source.clone()
    with asked_of_the_gpu() as asked:
        source.clone()
    assert asked["waits"] == 0
    assert has_own_memory() or (asked["kernels"], asked["copied bytes"]) == (1, 0)


@simulated
def test_a_view_launches_nothing_though_the_gpu_has_a_kernel_for_it():
    """MPS has one for permute."""
    body = """
        kernels = torch.library.Library("aten", "IMPL")
        kernels.impl("permute", lambda *_: sys.exit("It was launched."), "CUDA")
        import torch_unimem
        print(json.dumps(torch.ones(2, 3, device="unimem").permute(1, 0).stride()))
    """
    assert run_script(body, backend=False) == [1, 3]


def test_a_triton_kernel_leaves_what_it_only_reads_shared():
    kept, total = torch.ones(2**12), torch.ones(2**12, device=U)
    weight = kept.to(U)
    with audit() as report:
        add(weight, total)
    assert (report.copies, report.waits) == (0, 0)
    assert weight.data_ptr() == kept.data_ptr() != total.data_ptr()
    add(total, weight)
    assert weight.data_ptr() != kept.data_ptr()
