"""The ops of a graph that the GPU cannot run. In eager mode the bridge leaves them to the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_unimem._base import torch_internals
from torch_unimem._base.torch_internals import has_composite_kernel, has_kernel, tree_leaves

aten = torch.ops.aten
# A GPU's libraries have these only for floating-point numbers.
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm, aten.mv, aten.addmv}
_PRODUCTS |= {aten.dot, aten.matmul, aten.linear, aten.convolution}


def _operands(node: Node) -> list[torch.Tensor]:
    values = tree_leaves([source.meta.get("val") for source in node.all_input_nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def needs_the_cpu(node: Node, gpu: torch.device) -> bool:
    """Return whether the node calls an op that has a kernel for the CPU, and none for `gpu`."""
    op = torch_internals.op_called_by(node)
    if op is None or gpu.type == "cpu":
        return False
    if op.overloadpacket in _PRODUCTS:
        return not any(x.is_floating_point() or x.is_complex() for x in _operands(node))
    return has_kernel(op, "cpu") and not (has_kernel(op, gpu.type) or has_composite_kernel(op))


def needs_all_on_the_cpu(node: Node, gpu: torch.device) -> bool:
    """Return whether it is such an op, and a copy of its operands would not do.

    The compiler names the parts that an op writes by their places in the operand's storage.
    """
    return (
        needs_the_cpu(node, gpu)
        and node.target is not torch_internals.op_called_by(node)
        and not all(x.is_contiguous() and x.storage_offset() == 0 for x in _operands(node))
    )


def _results(node: Node) -> Iterator[Node]:
    """Yield the node, and those that pick from its tuple of results."""
    yield node
    if isinstance(node.meta.get("val"), tuple | list):
        for user in list(node.users):
            yield from _results(user)


def _copied(node: Node, device: torch.device) -> Node:
    copy = node.graph.call_function(torch.ops.prims.device_put.default, (node, device))
    with node.meta["val"].fake_mode:
        copy.meta["val"] = torch.ops.prims.device_put(node.meta["val"], device)
    return copy


def run_on_the_cpu(node: Node, ours: set[str], for_the_cpu: Callable[[Node], None]) -> None:
    """Put copies to and from the CPU around a node. `for_the_cpu` retargets one node."""

    def is_ours(value: Node) -> bool:
        found = value.meta.get("val")
        return isinstance(found, torch.Tensor) and found.device.type in ours

    def on_the_cpu(source: Node) -> Any:
        return _copied(source, torch.device("cpu")) if is_ours(source) else source

    with node.graph.inserting_before(node):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), on_the_cpu)
    for result in _results(node):
        device = result.meta["val"].device if is_ours(result) else None
        for_the_cpu(result)
        if device and (users := list(result.users)):
            with node.graph.inserting_after(result):
                back = _copied(result, device)
            for user in users:
                user.replace_input_with(result, back)
