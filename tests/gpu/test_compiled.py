"""Inductor gets the stock device's graph, and its own kernels give the CPU's values."""

import copy
import functools
import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
from gpu_helpers import assert_close, needs_cuda
from helpers import U, data, run
from torch import nn
from traced_graphs import MODELS

from torch_unimem.cli.bench.probes.networks import Gpt
from torch_unimem.cli.bench.probes.transformers_and_unet import Llama

pytestmark = needs_cuda


@functools.cache
def graphs(device, names):
    done = run(Path(__file__).with_name("traced_graphs.py"), device, *names, timeout=1800)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    return {name: found for line in lines for name, found in line.items()}, done.stderr


@pytest.mark.xdist_group("traced")
@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_the_stock_devices_with_its_strides(name, request):
    chosen = [test for test in request.session.items if test.function is request.function]
    names = tuple(test.callspec.params["name"] for test in chosen)
    (stock, stocks_errors), (ours, our_errors) = (graphs(device, names) for device in ("cuda", U))
    assert name in stock, stocks_errors
    assert name in ours, our_errors
    assert [len(found) for found in stock[name]] == [1, 2]
    assert ours[name] == stock[name]
    assert "padded" not in name or "constant_pad_nd" in str(ours[name])


def twins(model):
    return copy.deepcopy(model).to(U), model


def test_inductors_kernels_decode_as_the_cpu_does():
    torch.manual_seed(0)
    models, token = twins(Llama(1, 192, 50).eval().requires_grad_(False)), torch.tensor([[1, 2, 3]])
    steps, caches = (torch.compile(models[0], fullgraph=True), models[1]), ([[]], [[]])
    for _ in range(3):
        ours, right = (
            step(token.to(device), cache)
            for step, device, cache in zip(steps, (U, "cpu"), caches, strict=True)
        )
        assert_close(ours, right)
        token = right.reshape(-1, 50)[-1:].argmax(-1, keepdim=True)


def test_inductors_kernels_train_as_the_cpu_does():
    torch.manual_seed(0)
    models, text = twins(Gpt(1, 64, 50)), torch.randint(50, (2, 5))

    def loss_of(model, tokens):
        return nn.functional.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )

    compiled = torch.compile(loss_of, fullgraph=True)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    for _ in range(3):
        ours, right = compiled(models[0], text.to(U)), loss_of(models[1], text)
        assert_close(ours.detach(), right.detach())
        for loss, optimizer in zip((ours, right), optimizers, strict=True):
            optimizer.zero_grad(), loss.backward(), optimizer.step()
    for ours, right in zip(*(model.parameters() for model in models), strict=True):
        assert_close(ours.grad, right.grad, 1e-2)


def test_an_input_that_recurs_may_be_written_moved_replaced_and_freed():
    step = torch.compile(lambda weight, total: (total.add_(weight) * 2, weight[1:]))
    source, right = data(300), torch.zeros(300)
    weight, total = source.to(U), torch.zeros(300, device=U)
    changes = [
        lambda: source.zero_(),
        lambda: weight.mul_(2),
        lambda: (weight.numpy().__imul__(3), total.cpu()),
        lambda: setattr(weight, "data", data(600, seed=1).to(U)[300:]),
        lambda: torch.utils.swap_tensors(total, total.clone()),
        torch.unimem.empty_cache,
    ]
    for change in changes:
        for _ in range(3):
            now = weight.cpu().clone()
            doubled, rest = step(weight, total)
            assert_close(doubled, right.add_(now) * 2)
            assert_close(rest, now[1:])
        del rest
        change()
    storage = weakref.ref(total.untyped_storage())
    before, total = torch.unimem.memory_allocated(), None
    gc.collect()
    assert storage() is None
    assert torch.unimem.memory_allocated() < before


def test_an_alias_that_a_kernel_keeps_outlives_its_input():
    kept = []

    @torch.library.custom_op("gpu_compiled::keep", mutates_args=(), device_types="cuda")
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return x + 1

    keep.register_fake(torch.empty_like)
    step, weight = torch.compile(keep, fullgraph=True), data(300).to(U) + 0
    for _ in range(3):
        step(weight)
    del weight, kept[:2]
    torch.ones(300, device=U).sum().item()
    assert torch.equal(kept[0].cpu(), data(300))
