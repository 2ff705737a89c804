"""Rewrites a graph on unimem as the same graph on another device."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from torch_unimem._base.torch_internals import (
    FakeTensor,
    copy_sign_bits,
    has_kernel,
    tree_leaves,
    tree_map,
    with_meta_kernels,
    without_fake_mode,
)
from torch_unimem.compiling.cpu_ops import needs_the_cpu, run_on_the_cpu
from torch_unimem.stand_ins import STAND_INS, overload_of


def graphs_in(root: GraphModule) -> list[GraphModule]:
    """Return the graph, and those inside it."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


def nodes_in(root: GraphModule) -> list[Node]:
    """Return the nodes of the graph, and of those inside it."""
    return [node for module in graphs_in(root) for node in module.graph.nodes]


def values_in(root: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Return the inputs, and the fake value of every node."""
    values = [node.meta.get("val", node.meta.get("example_value")) for node in nodes_in(root)]
    return list(tree_leaves([*inputs, values]))


def tensors_in(root: GraphModule, inputs: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among those."""
    return (leaf for leaf in values_in(root, inputs) if isinstance(leaf, torch.Tensor))


def _on(ours: set[str], device: torch.device, value: Any) -> Any:
    ours = ours - {device.type}
    if isinstance(value, torch.device):
        return device if value.type in ours else value
    if not isinstance(value, torch.Tensor) or value.device.type not in ours:
        return value
    if not isinstance(value, FakeTensor):
        with without_fake_mode():
            return value.to(device)
    # The storage stays the same, because Inductor tells aliases by it.
    with with_meta_kernels(value.fake_mode):
        meta = torch.empty(0, dtype=value.dtype, device="meta")
        meta.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
    copy_sign_bits(value, meta)
    return FakeTensor(value.fake_mode, meta, device)


def _runnable_on(device: torch.device, target: Any) -> Any:
    name = str(target).removeprefix("aten.").removesuffix(".default")
    if not callable(target) or name not in STAND_INS or has_kernel(target, device.type):
        return target
    return overload_of(torch.ops.unimem, name)


def _retarget_node(ours: set[str], device: torch.device, node: Node) -> None:
    convert = functools.partial(_on, ours, device)
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), convert)
    node.target = _runnable_on(device, node.target)
    if "val" in node.meta:
        node.meta["val"] = tree_map(convert, node.meta["val"])


def retarget(
    root: GraphModule, inputs: Sequence[Any], ours: set[str], device: torch.device
) -> list[Any]:
    """Put `device` in the place of those kinds, and return the graph's example inputs on it."""
    convert = functools.partial(_on, ours, device)
    for module in graphs_in(root):
        for node in [node for node in module.graph.nodes if needs_the_cpu(node, device)]:
            run_on_the_cpu(node, ours, functools.partial(_retarget_node, ours, torch.device("cpu")))
        for node in module.graph.nodes:
            _retarget_node(ours, device, node)
            if node.op == "get_attr":
                path, _, name = node.target.rpartition(".")
                holder = module.get_submodule(path)
                if isinstance(constant := getattr(holder, name), torch.Tensor):
                    delattr(holder, name)
                    holder.register_buffer(name, convert(constant))
        module.recompile()
    return list(map(convert, inputs))
