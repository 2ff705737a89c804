"""Finds the first difference between a device's result and the CPU's."""

from collections.abc import Iterator
from typing import Any

import torch

from torch_unimem._base.torch_internals import negative_view, storage_id
from torch_unimem.cli.conformance.replica import sparse_parts

# A GPU sums in another order, and its convolutions may use TF32.
GPU_TOLERANCES = {
    torch.float64: 1e-7,
    torch.complex128: 1e-7,
    torch.float32: 1e-3,
    torch.complex64: 1e-3,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield everything inside nested lists, tuples and dicts, each with the way to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(item, f"{path}[{position}]")
    else:
        yield path, value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors inside nested lists, tuples and dicts."""
    return [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is an ordinary strided one."""
    return tensor.layout == torch.strided and not tensor.is_nested


def _facts(tensor: torch.Tensor) -> dict[str, Any]:
    facts = {"dtype": tensor.dtype, "layout": tensor.layout, "nested": tensor.is_nested}
    facts["requires_grad"] = tensor.requires_grad
    if not tensor.is_nested:
        facts["shape"] = tuple(tensor.shape)
    if is_dense(tensor):
        facts |= {"strides": tensor.stride(), "storage offset": tensor.storage_offset()}
        facts |= {"conj bit": tensor.is_conj(), "neg bit": tensor.is_neg()}
    if tensor.is_sparse:
        facts["coalesced"] = tensor.is_coalesced()
    return facts


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if not is_dense(tensor):
        return sparse_parts(tensor)
    # The stored values, since the sign that torch gives a negated complex zero varies by layout.
    return [negative_view(tensor) if tensor.is_neg() else tensor]


def _bits(part: torch.Tensor) -> torch.Tensor:
    packed = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part.cpu())
    return packed.view(-1).view(torch.uint8)


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    tolerance = GPU_TOLERANCES.get(expected.dtype, 1e-1)
    ours, theirs = (t.cpu().to(torch.complex128) for t in (actual, expected))
    return torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def _value_difference(actual: torch.Tensor, expected: torch.Tensor, exact: bool) -> str | None:
    if actual.shape != expected.shape:
        return f"has a part of shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if actual.numel() == 0:
        return None
    ours, theirs = _bits(actual), _bits(expected)
    if torch.equal(ours, theirs) or (not exact and _is_close(actual, expected)):
        return None
    wrong = (ours != theirs).view(-1, actual.element_size()).any(dim=1).nonzero()
    first = int(wrong[0])
    got, wanted = (bits.view(actual.dtype)[first].item() for bits in (ours, theirs))
    return (
        f"differs in {len(wrong)} of {actual.numel()} elements; "
        f"element {first} is {got!r}, not {wanted!r}"
    )


def _tensor_difference(actual: torch.Tensor, expected: torch.Tensor, exact: bool) -> str | None:
    ours, theirs = _facts(actual), _facts(expected)
    for fact, wanted in theirs.items():
        if ours.get(fact) != wanted and (exact or fact not in ("strides", "storage offset")):
            return f"has {fact} {ours.get(fact)}, not {wanted}"
    if expected.is_meta:
        return None
    for part, reference in zip(_dense_parts(actual), _dense_parts(expected), strict=True):
        if found := _value_difference(part, reference, exact):
            return found
    return None


def difference(actual: Any, expected: Any, name: str, exact: bool = True) -> str | None:
    """Return how `actual` first differs from `expected`, or None. Ignores devices.

    The comparison is bit for bit. Without `exact`, it allows a GPU's rounding and strides.
    """
    ours, theirs = dict(leaves(actual, name)), dict(leaves(expected, name))
    if ours.keys() != theirs.keys():
        return f"{name} has the parts {list(ours)}, not {list(theirs)}"
    for path, wanted in theirs.items():
        got = ours[path]
        if isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor):
            if found := _tensor_difference(got, wanted, exact):
                return f"{path} {found}"
        elif repr(got) != repr(wanted):  # Unlike ==, this equates NaNs and tells 1 from 1.0.
            return f"{path} is {got!r}, not {wanted!r}"
    return None


def aliasing(result: Any, inputs: list[torch.Tensor]) -> list[int | None]:
    """Return, for each dense result, the position of the first input whose storage it views."""
    positions: dict[int, int] = {}
    for position, tensor in enumerate(inputs):
        if is_dense(tensor):
            positions.setdefault(storage_id(tensor.untyped_storage()), position)
    return [
        positions.get(storage_id(t.untyped_storage())) for t in tensors_in(result) if is_dense(t)
    ]
