"""The checks for an OpInfo. Each yields a trial for every sample that it applies to."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from torch_unimem._base.torch_internals import (
    NO_SPARSE_SAMPLES,
    has_unspecified_output,
    negative_view,
    set_deterministic,
    tree_map_only,
)
from torch_unimem.cli.conformance.compare import is_dense, tensors_in
from torch_unimem.cli.conformance.gradients import gradients
from torch_unimem.cli.conformance.replica import Replica
from torch_unimem.cli.conformance.trial import Trial

Trials = Iterator[Trial]
SPARSE_LAYOUTS = ("coo", "csr", "csc", "bsr", "bsc")


@contextlib.contextmanager
def _defined_contents(op: Any) -> Iterator[None]:
    """Have torch fill what `empty` and its kin return, so that their results can be compared."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill = has_unspecified_output(op) or "empty" in op.name or "resize" in op.name
    set_deterministic(before or fill, warn_only=warn_only or fill)
    try:
        yield
    finally:
        set_deterministic(before, warn_only=warn_only)


def _place(op: Any, sample: Any, replica: Replica) -> tuple[list[Any], dict[str, Any]]:
    if op.name == "tensor_split":  # torch wants the split points on the CPU for every device.
        return [replica(sample.input), *copy.deepcopy(sample.args)], replica(sample.kwargs)
    return replica([sample.input, *sample.args]), replica(sample.kwargs)


def _call(op: Any, variant: Callable[..., Any], sample: Any, replica: Replica, **extra: Any) -> Any:
    args, kwargs = _place(op, sample, replica)
    with _defined_contents(op):
        return variant(*args, **kwargs | extra)


def _trial(
    op: Any, sample: Any, variant: Callable[..., Any] | None = None, **options: Any
) -> Trial:
    return Trial(partial(_call, op, variant or op, sample), sample.summary, **options)


def _samples(op: Any, dtype: torch.dtype, requires_grad: bool = False) -> Iterator[Any]:
    yield from op.sample_inputs("cpu", dtype, requires_grad=requires_grad)


def forward(op: Any, dtype: torch.dtype) -> Trials:
    """Values, strides, devices, views of inputs, and the inputs afterwards."""
    return (_trial(op, sample) for sample in _samples(op, dtype))


def noncontiguous(op: Any, dtype: torch.dtype) -> Trials:
    """The same, with gaps between the inputs' elements."""
    for sample in _samples(op, dtype):
        if all(map(is_dense, tensors_in([sample.input, sample.args, sample.kwargs]))):
            yield _trial(op, sample.noncontiguous())


def inplace(op: Any, dtype: torch.dtype) -> Trials:
    """The in-place variant."""
    for sample in _samples(op, dtype):
        if not sample.broadcasts_input:
            yield _trial(op, sample, op.inplace_variant)


def _with_out(op: Any, sample: Any, make: Callable[..., Any], replica: Replica) -> Any:
    with torch.random.fork_rng(devices=[]):
        like = _call(op, op, sample, Replica("cpu"))
    like = tuple(like) if isinstance(like, tuple) else like
    return _call(op, op, sample, replica, out=replica(tree_map_only(torch.Tensor, make, like)))


def _strided_out(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros([*like.shape, 2])[..., 1] if is_dense(like) else torch.zeros_like(like)


def _empty_out(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(0) if is_dense(like) else torch.zeros_like(like)


def out(op: Any, dtype: torch.dtype) -> Trials:
    """`out=`, into a strided tensor and into an empty one that has to grow."""
    for sample in _samples(op, dtype):
        for make in (_strided_out, _empty_out):
            yield Trial(partial(_with_out, op, sample, make), sample.summary)


def _lazily(view: Callable[[torch.Tensor], torch.Tensor], op: Any, dtype: torch.dtype) -> Trials:
    for sample in _samples(op, dtype):
        inputs = tensors_in(sample.input)
        if inputs and all(is_dense(tensor) and tensor.dtype == dtype for tensor in inputs):
            lazy = copy.copy(sample)
            lazy.input = tree_map_only(torch.Tensor, view, sample.input)
            yield _trial(op, lazy, equivalent=_trial(op, sample))


def conj_view(op: Any, dtype: torch.dtype) -> Trials:
    """An input whose conjugation is pending."""
    return _lazily(lambda tensor: tensor.conj().clone().conj(), op, dtype)


def neg_view(op: Any, dtype: torch.dtype) -> Trials:
    """An input whose negation is pending."""
    return _lazily(lambda tensor: negative_view(negative_view(tensor).clone()), op, dtype)


def errors(op: Any, dtype: None) -> Trials:
    """Inputs that the CPU refuses must be refused in the same words."""
    for bad in op.error_inputs("cpu"):
        yield _trial(op, bad.sample_input, error_pattern=bad.error_regex)


def _differentiate(op: Any, sample: Any, replica: Replica) -> Any:
    result = _call(op, op, sample, replica)
    return result, gradients(sample.output_process_fn_grad(result), replica.tensors)


def backward(op: Any, dtype: torch.dtype) -> Trials:
    """Results and gradients when the inputs need a gradient."""
    for sample in _samples(op, dtype, requires_grad=True):
        yield Trial(partial(_differentiate, op, sample), sample.summary)


def _gradcheck(op: Any, sample: Any, replica: Replica) -> None:
    args, kwargs = _place(op, sample, replica)
    inputs = [tensor for tensor in replica.tensors if tensor.requires_grad]

    def function(*values: torch.Tensor) -> Any:
        swap = {id(tensor): value for tensor, value in zip(inputs, values, strict=True)}
        a, k = tree_map_only(torch.Tensor, lambda t: swap.get(id(t), t), (args, kwargs))
        result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), *a, **k))
        return tree_map_only(torch.Tensor, lambda t: t if is_dense(t) else t.to_dense(), result)

    torch.autograd.gradcheck(
        function,
        inputs,
        check_forward_ad=op.supports_forward_ad,
        nondet_tol=op.gradcheck_nondet_tol,
        fast_mode=True,
        masked=not all(map(is_dense, inputs)),
    )


def gradcheck(op: Any, dtype: torch.dtype) -> Trials:
    """Backward and forward AD against finite differences."""
    for sample in _samples(op, dtype, requires_grad=True):
        if any(t.requires_grad for t in tensors_in([sample.input, sample.args, sample.kwargs])):
            yield Trial(partial(_gradcheck, op, sample), sample.summary, self_checking=True)


def _under_autocast(op: Any, sample: Any, replica: Replica) -> Any:
    with torch.autocast(replica.device.type, dtype=torch.bfloat16):
        return _call(op, op, sample, replica)


def autocast(op: Any, dtype: torch.dtype) -> Trials:
    """The dtypes and values that the autocast of the engine's device gives."""
    is_an_op = not op.name.startswith("jiterator")  # Those call CUDA past the dispatcher.
    for sample in _samples(op, dtype):
        yield Trial(
            partial(_under_autocast, op, sample), sample.summary, follows_the_engine=is_an_op
        )


def sparse_layouts(op: Any) -> list[torch.layout]:
    """Return the sparse layouts that the OpInfo has samples for."""
    layouts = [getattr(torch, f"sparse_{name}") for name in SPARSE_LAYOUTS]
    return [layout for layout in layouts if op.supports_sparse_layout(layout)]


def sparse(op: Any, dtype: torch.dtype) -> Trials:
    """Sparse inputs, in each layout that the op supports."""
    for layout in sparse_layouts(op):
        name = str(layout).removeprefix("torch.")
        if getattr(op, f"sample_inputs_{name}_func").__name__ != NO_SPARSE_SAMPLES:
            samples = list(getattr(op, f"sample_inputs_{name}")("cpu", dtype))
        else:
            samples = _made_sparse(op, dtype, layout)
        yield from (_trial(op, sample) for sample in samples)


def _made_sparse(op: Any, dtype: torch.dtype, layout: torch.layout) -> list[Any]:
    blocksize = (1, 1) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    samples = []
    for sample in _samples(op, dtype):
        first = sample.input
        if isinstance(first, torch.Tensor) and is_dense(first) and first.dim() == 2:
            sample.input = first.to_sparse(layout=layout, blocksize=blocksize)
            samples.append(sample)
    return samples
