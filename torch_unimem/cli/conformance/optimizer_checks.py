"""The check for an OptimizerInfo."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from torch_unimem._base.torch_internals import tree_map_only
from torch_unimem.cli.conformance.replica import Replica
from torch_unimem.cli.conformance.trial import Trial

STEPS = 4


def implementations(info: Any) -> dict[str, dict[str, bool]]:
    """Return the arguments that select each implementation which the CPU has."""
    found = {"for_loop": {"foreach": False} if "foreach" in info.supported_impls else {}}
    if "foreach" in info.supported_impls:
        found["foreach"] = {"foreach": True}
    if "cpu" in info.supports_fused_on:
        found["fused"] = {"fused": True}
    return found


def _run(info: Any, options: dict[str, Any], dtype: torch.dtype, replica: Replica) -> Any:
    params = replica([torch.randn(s, dtype=dtype, requires_grad=True) for s in ((5, 7), (3, 1))])
    optimizer = info.optim_cls(params, **replica(options))

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.stack([(param - 1).abs().square().sum() for param in params]).sum()
        loss.backward()
        if info.only_supports_sparse_grads:
            for param in params:
                param.grad = param.grad.to_sparse()
        return loss

    losses = [optimizer.step(closure) for _ in range(STEPS)]
    # Step counters live on the CPU or on the device, as the implementation chooses.
    state = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.item() if tensor.dim() == 0 else tensor,
        optimizer.state_dict()["state"],
    )
    return {"losses": losses, "state": state}


def steps(implementation: str, info: Any, dtype: torch.dtype) -> Iterator[Trial]:
    """Losses, parameters and state after a few steps."""
    for sample in info.optim_inputs_func(device="cpu", dtype=dtype):
        options = sample.kwargs | implementations(info)[implementation]
        yield Trial(partial(_run, info, options, dtype), partial(str, sample.desc))
