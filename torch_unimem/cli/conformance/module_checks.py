"""The check for a ModuleInfo."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_unimem.cli.conformance.gradients import gradients
from torch_unimem.cli.conformance.replica import Replica
from torch_unimem.cli.conformance.trial import Trial


def _without_batch_sizes(output: Any) -> Any:
    """A packed sequence keeps its batch sizes on the CPU for every device."""
    if isinstance(output, tuple) and isinstance(output[0], PackedSequence):
        return output[0].data, output[0].batch_sizes.tolist(), *output[1:]
    return output


def _run(info: Any, sample: Any, dtype: torch.dtype, training: bool, replica: Replica) -> Any:
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = info.module_cls(*args, **kwargs).to(dtype).to(replica.device).train(training)
    args, kwargs = replica(sample.forward_input.args), replica(sample.forward_input.kwargs)
    # Without gradients, attention and transformer layers take their fused inference route.
    with torch.set_grad_enabled(training):
        output = _without_batch_sizes(module(*args, **kwargs))
    grads = gradients(output, [*replica.tensors, *module.parameters()]) if training else []
    return {"output": output, "gradients": grads, "state": dict(module.state_dict())}


def _trials(training: bool, info: Any, dtype: torch.dtype) -> Iterator[Trial]:
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=training, training=training
    )
    for sample in samples:
        if sample.forward_input is not None:
            yield Trial(partial(_run, info, sample, dtype, training), partial(str, sample.desc))


def train(info: Any, dtype: torch.dtype) -> Iterator[Trial]:
    """Outputs, gradients and buffers of a moved module in training mode."""
    return _trials(True, info, dtype)


def inference(info: Any, dtype: torch.dtype) -> Iterator[Trial]:
    """Outputs of a moved module in evaluation mode, without gradients."""
    return _trials(False, info, dtype)
