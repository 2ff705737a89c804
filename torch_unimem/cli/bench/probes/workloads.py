"""The work that the ops, memory and models suites time. Each builder returns a call."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .networks import Gpt, resnet
from .small_ops import small_op as small_op

Call = Callable[[], torch.Tensor]
MIB = 2**20


def _random(device: str, *shape: int) -> torch.Tensor:
    """The same values on every device, in memory that the device allocated."""
    return torch.rand(shape).to(device, copy=True)


def elementwise(device: str, nbytes: int) -> Call:
    """A large add."""
    x = _random(device, nbytes // 4)
    return lambda: x + x


def matmul(device: str, size: int, chunks: int) -> Call:
    """A square product, whole or by blocks of rows."""
    a, b = _random(device, size, size), _random(device, size, size)
    return lambda: a @ b if chunks == 1 else torch.cat([rows @ b for rows in a.chunk(chunks)])


def small_matmuls(device: str, count: int, batched: bool) -> Call:
    """Many 16 x 16 products, in a loop or in one call."""
    a, b = _random(device, count, 16, 16), _random(device, count, 16, 16)
    pairs = list(zip(a, b, strict=True))
    return lambda: torch.bmm(a, b) if batched else torch.stack([x @ y for x, y in pairs])


def allocate(device: str, nbytes: int, live: int) -> Call:
    """Allocate so many tensors, touch none, and free them."""
    target, mark = torch.device(device), torch.ones(1)

    def call() -> torch.Tensor:
        held = [torch.empty(nbytes, dtype=torch.uint8, device=target) for _ in range(live)]
        return mark if held[-1].numel() == nbytes else -mark

    return call


def touch(device: str, nbytes: int, fresh: bool) -> Call:
    """Allocate and fill. With `fresh`, the allocator's cache is emptied first."""
    release: Any = getattr(ctypes.CDLL(None), "MallocExtension_ReleaseFreeMemory", lambda: None)
    release = getattr(torch.get_device_module(device), "empty_cache", release)

    def call() -> torch.Tensor:
        if fresh:
            release()
        return torch.ones(nbytes // 4, device=device)

    return call


def stream(device: str, nbytes: int) -> Call:
    """Read and write every element in order."""
    x = _random(device, nbytes // 4)
    return lambda: x.mul_(1)


def gather(device: str, nbytes: int) -> Call:
    """Read one element in 64, at random."""
    x = _random(device, nbytes // 4)
    index = torch.randint(len(x), (len(x) // 64,)).to(device, copy=True)
    out = x[: len(index)].clone()
    return lambda: torch.gather(x, 0, index, out=out)


def _training_step(model: torch.nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def image_model(device: str, training: bool, tiny: bool) -> Call:
    """ResNet-50 on 8 images."""
    model = (resnet((1, 1)) if tiny else resnet()).to(device).train(training)
    images = torch.rand(8, 3, *[32 if tiny else 224] * 2).to(device)
    if training:
        return _training_step(model, images, torch.randint(1000, (8,)).to(device))
    return torch.no_grad()(lambda: model(images))


def language_model(device: str, training: bool, tiny: bool) -> Call:
    """distilgpt2, generating 24 tokens or training on 4 x 128."""
    model = (Gpt(2, 64, 1000) if tiny else Gpt()).to(device).train(training)
    tokens = torch.randint(1000, (4, 129)).to(device)
    if training:
        return _training_step(model, tokens[:, :-1], tokens[:, 1:])
    return lambda: model.generate(tokens[:1, :8], 24)


def compiled_model(device: str, language: bool, training: bool, tiny: bool) -> Call:
    """Either model under torch.compile, on 8 images or on 4 x 128 tokens."""
    if language:
        model: Any = Gpt(2, 64, 1000) if tiny else Gpt()
        inputs, labels = torch.randint(1000, (2, 4, 128)).to(device)
    else:
        model = resnet((1, 1)) if tiny else resnet()
        inputs = torch.rand(8, 3, *[32 if tiny else 224] * 2).to(device)
        labels = torch.randint(1000, (8,)).to(device)
    model = torch.compile(model.to(device).train(training), fullgraph=True)
    return (
        _training_step(model, inputs, labels)
        if training
        else torch.no_grad()(lambda: model(inputs))
    )
