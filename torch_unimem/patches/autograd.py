"""Backward passes."""

from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import replace


class _Engine:
    """torch's autograd engine, with each pass set up as csrc/runtime/backward.h describes."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def run_backward(self, tensors: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        def run(needs_two_roots: bool) -> Any:
            roots, gradients = tensors, grad_tensors
            if needs_two_roots:
                spare = torch.zeros((), device="cpu", requires_grad=True)
                roots, gradients = (*roots, spare), (*gradients, spare.detach())
            return self._engine.run_backward(roots, gradients, *args, **kwargs)

        return _C.call_as_backward(_tensors_in(tensors), _tensors_in(grad_tensors), run)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def apply() -> None:
    """Apply these."""
    replace("autograd_engine", _Engine)
