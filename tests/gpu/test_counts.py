"""A warm step asks no more of the GPU than on the stock device. It needs no values."""

import functools
import json
from pathlib import Path

import pytest
import torch
from helpers import U, run
from torch import nn

from torch_unimem import audit
from torch_unimem.bench.probes.steps import STEPS


@functools.cache
def counts(device):
    done = run(Path(__file__).with_name("counted_steps.py"), device)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "name", [*STEPS, "hugging_face_decode", "hugging_face_training", "cudnn_lstm"]
)
def test_a_step_is_level_with_stock(name):
    stock, ours = counts("cuda")[name], counts("unimem")[name]
    print(f"{name}\n  stock:  {stock}\n  unimem: {ours}")
    assert 0 < 0.9 * stock["kernels"] <= ours["kernels"] <= 1.05 * stock["kernels"]
    assert ours["waits"] <= stock["waits"] + 2
    assert ours["copied bytes"] <= stock["copied bytes"]
    assert ours["on the CPU"] == []


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast(U)]
)
@pytest.mark.filterwarnings("error")  # torch warns of weights that are not in one buffer.
def test_an_rnn_runs_on_cudnn_and_its_weights_are_packed_once(kind, mode):
    model, x = kind(6, 8, 2, dropout=0.5, bidirectional=True).to(U), torch.ones(5, 3, 6, device=U)
    copies = []
    with torch.backends.cudnn.flags(enabled=True), torch.unimem.flags(random="engine"), mode():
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
