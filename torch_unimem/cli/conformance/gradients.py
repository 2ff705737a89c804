"""Gradients of a trial's results."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_unimem.cli.conformance.compare import is_dense, tensors_in
from torch_unimem.cli.conformance.trial import SEED


def _cotangent(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not is_dense(output):
        return output.detach().clone()
    drawn = torch.complex64 if output.is_complex() else torch.float32
    values = torch.randn(output.shape, dtype=drawn, generator=generator)
    return values.to(output.dtype).to(output.device)


def gradients(result: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """Return the gradient of each input that needs one, for seeded random cotangents."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not outputs or not wanted:
        return []
    generator = torch.Generator().manual_seed(SEED)
    cotangents = [_cotangent(output, generator) for output in outputs]
    return list(torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True))
