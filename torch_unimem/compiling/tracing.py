"""Has AOTAutograd trace a unimem graph as the engine's own device's, so that it is that device's.

Decompositions, layouts and the passes over the joint graph all choose by the device. The wrappers
that AOTAutograd puts around the compiled graphs do not, and so they run on unimem tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.torch_internals import FakeTensor, is_traceable_wrapper, tree_leaves
from torch_unimem.compiling.retarget import graphs_in, nodes_in, values_in
from torch_unimem.engines.lending import engines_device, made_current, tracing_for


def _names_the_device_indirectly(node: Node) -> bool:
    moves = node.op == "call_method" and node.target == "to" and len(node.args) > 1
    by_index = type(node.args[1] if moves else node.kwargs.get("device")) is int
    is_of_streams = getattr(node.target, "namespace", None) == "streams"
    return by_index or is_of_streams or (node.op == "call_method" and node.target == "unimem")


def _holds_our_tensors(graph: GraphModule) -> bool:
    modules = list(graph.modules())
    plain = (value for module in modules for value in vars(module).values())
    held = [*graph.parameters(), *graph.buffers(), *plain]
    return any(isinstance(x, torch.Tensor) and x.device.type == "unimem" for x in held)


def _would_differ_on_the_cpu(node: Node) -> bool:
    """The CPU's autocast would cast our tensors, and a checkpoint cannot save its random state."""
    name = getattr(node.target, "__name__", "")
    return name == "tag_activation_checkpoint" or ("autocast" in name and "cpu" in node.args)


def device_to_trace_away(graph: GraphModule, inputs: Sequence[Any]) -> torch.device | None:
    """Return the graph's one unimem device, or None if it has to be traced as it is.

    Afterwards its tensors could not be told from others on the engine's device, and a wrapper that
    AOTAutograd builds anew might keep that device.
    """
    native, values = engines_device(), values_in(graph, inputs)
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    ours = [device for device in devices if device.type == "unimem"]
    outputs = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    rebuilt = [*outputs, *(x for x in inputs if getattr(x, "requires_grad", False))]
    stays = (
        len(ours) != 1
        or any(device.type == native.type for device in devices)
        or _C.device_meant_by_autocast() != native.type
        or torch_internals.inductor_config.freezing
        or any(isinstance(x, FakeTensor) for x in tree_leaves(inputs))
        or any(map(is_traceable_wrapper, tree_leaves(rebuilt)))
        or any(
            isinstance(x, torch.Stream | torch.Event) or hasattr(x, "device_mesh") for x in values
        )
        or any(map(_names_the_device_indirectly, nodes_in(graph)))
        or (native.type == "cpu" and any(map(_would_differ_on_the_cpu, nodes_in(graph))))
        or _holds_our_tensors(graph)
    )
    return None if stays else ours[0]


@contextlib.contextmanager
def _naming(native: torch.device, root: GraphModule) -> Iterator[None]:
    """The graph gets its own names back, since it runs uncompiled if the GPU is lost."""

    def renamed(value: Any) -> Any:
        if isinstance(value, torch.device):
            return native if value.type == "unimem" else value
        is_ours = isinstance(value, str) and value.partition(":")[0] == "unimem"
        return native.type if is_ours else value

    def give(arguments: dict[Node, Any]) -> None:
        for node, (args, kwargs) in arguments.items():
            node.args, node.kwargs = args, kwargs
        for module in graphs_in(root):
            module.recompile()

    before = {node: (node.args, node.kwargs) for node in nodes_in(root)}
    after = {node: map_aggregate(given, renamed) for node, given in before.items()}
    changed = [node for node in before if repr(before[node]) != repr(after[node])]
    give({node: after[node] for node in changed})
    try:
        yield
    finally:
        give({node: before[node] for node in changed})


@contextlib.contextmanager
def _autocasting_as_unimem(kind: str) -> Iterator[None]:
    def give(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)

    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    give(torch.is_autocast_enabled("unimem"), torch.get_autocast_dtype("unimem"))
    try:
        yield
    finally:
        give(*before)


def trace_for_the_engine(compile_it: Callable[[], Any], graph: GraphModule) -> Any:
    """Call Inductor, with the engine's device in unimem's place."""
    engine, native = _C.active_engine(), engines_device()
    with contextlib.ExitStack() as stack:
        stack.callback(tracing_for.reset, tracing_for.set(native))
        stack.enter_context(_naming(native, graph))
        stack.enter_context(made_current(engine))
        # It would find the stock device's entry, which has no loan around it.
        stack.enter_context(torch_internals.without_autograd_cache())
        # Only there does the engine's name mean that device under redirection.
        return _C.call_as_lent(engine, _autocasting_as_unimem(native.type)(compile_it))
