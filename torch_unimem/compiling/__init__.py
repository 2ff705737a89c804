"""torch.compile: Inductor compiles a unimem graph for the engine's own device.

The compiled graph is then one more kernel to lend to. It gets native aliases of its inputs, and its
outputs are retagged, so it runs exactly the code that it would on that device.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.torch_internals import inductor_config, inductor_state, storage_id
from torch_unimem.compiling.call import LentGraph
from torch_unimem.compiling.cpu_ops import needs_all_on_the_cpu
from torch_unimem.compiling.retarget import nodes_in, retarget, tensors_in
from torch_unimem.compiling.tracing import device_to_trace_away, trace_for_the_engine
from torch_unimem.engines import choice
from torch_unimem.engines.lending import engines_device, tracing_for

NO_AOT = (
    "AOTInductor compiles for unimem only through aoti_compile_and_package(), and with no kernel "
    "of yours for the device. Use that function."
)
has_compiled = False  # A graph with unimem tensors.


def _overridden_in(graph: torch.fx.GraphModule, overridden: set[str]) -> set[str]:
    """Return those of the ops that the graph names. A name of any overload counts."""
    called = {".".join(str(node.target).split(".")[:2]) for node in nodes_in(graph)}
    return {name for name in overridden if name.partition(".")[0].replace("::", ".") in called}


def overrides_within_reach(graph: torch.fx.GraphModule) -> set[str]:
    """Return the ops with a user's kernel for the device that the graph may call.

    Which of torch's own ops it will reach shows only after they have been decomposed.
    """
    overridden = _C.overridden_ops()
    return {name for name in overridden if name.startswith("aten::")} | _overridden_in(
        graph, overridden
    )


def compile_function(stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Return what runs a graph that has not yet been decomposed. `stock` is Inductor's entry."""
    graph, inputs, *_ = arguments.values()
    # It calls itself, to apply its options.
    if tracing_for.get() or all(t.device.type != "unimem" for t in tensors_in(graph, inputs)):
        return stock(**arguments)
    if inductor_state.aot_compilation:
        raise RuntimeError(NO_AOT)
    if reached := overrides_within_reach(graph):
        warnings.warn(
            f"unimem has been given a kernel for {', '.join(sorted(reached))}, which compiled code "
            "would not call. So this function runs uncompiled. Remove the kernel to compile it.",
            stacklevel=1,
        )
        return graph.forward
    if device := device_to_trace_away(graph, inputs):
        inner, native = (
            arguments.get("inner_compile", torch_internals.default_inner),
            engines_device(),
        )

        def compile_inner(traced: torch.fx.GraphModule, given: Any, **options: Any) -> Any:
            return compile_graph(inner, traced, given, options, {native.type: device})

        lending = arguments | {"inner_compile": compile_inner}
        compiled = trace_for_the_engine(functools.partial(stock, **lending), graph)
    else:
        compiled = stock(**arguments)
    if not (engine := choice.open_engine(choice.resolve())):
        return compiled

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        return graph.forward(*args) if engine.lost else compiled(*args)

    return run


def _viewed_by_outputs(
    graph: torch.fx.Graph, inputs: Sequence[Any], outputs: Sequence[Any]
) -> set[int]:
    """Return the inputs that the graph may hand back, whole or as views."""

    def storage(value: Any) -> int | None:
        return storage_id(value.untyped_storage()) if isinstance(value, torch.Tensor) else None

    viewed = set(map(storage, outputs))
    nodes = graph.find_nodes(op="placeholder")
    return {
        position
        for position, (node, value) in enumerate(zip(nodes, inputs, strict=True))
        if isinstance(value, torch.Tensor) and storage(torch_internals.traced_value(node)) in viewed
    }


def _can_run(engine: _C.Engine, graph: torch.fx.GraphModule, ours: Sequence[torch.Tensor]) -> bool:
    return all(engine.supports(tensor.dtype) for tensor in ours) and not any(
        needs_all_on_the_cpu(node, engine.device) for node in nodes_in(graph)
    )


def compile_graph(
    stock: Callable[..., Any],
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    stand_ins: dict[str, torch.device] | None = None,
) -> Any:
    """Compile with Inductor's `stock` function. A graph without unimem tensors is left to it.

    `stand_ins` has the kind of device that the graph was traced for, and the one that it means.
    """

    def device_of(value: Any) -> torch.device | None:
        if not isinstance(value, torch.Tensor):
            return None
        return (
            value.device
            if value.device.type == "unimem"
            else (stand_ins or {}).get(value.device.type)
        )

    ours = [tensor for tensor in tensors_in(graph, inputs) if device_of(tensor)]
    if not ours:
        return stock(graph, inputs, **options)
    if inductor_state.aot_compilation:
        raise RuntimeError(NO_AOT)
    if passed_by := _overridden_in(graph, _C.overridden_ops()):
        raise RuntimeError(
            f"Compiled code would not call your unimem kernel for {', '.join(sorted(passed_by))}. "
            "Run this part under torch.compiler.disable, or remove the kernel."
        )
    global has_compiled
    has_compiled = True
    name = choice.resolve()
    engine = choice.open_engine(name)
    if engine and not _can_run(engine, graph, ours):
        name, engine = "cpu", None
    outputs = list(map(torch_internals.traced_value, graph.graph.output_node().args[0]))  # type: ignore[arg-type]
    returned = _viewed_by_outputs(graph.graph, inputs, outputs)
    on_cuda = engine is not None and engine.device.type == "cuda"
    cuda_graphs = torch_internals.keep_cuda_graphs(options, allowed=on_cuda)
    places, native = list(map(device_of, outputs)), engine.device if engine else torch.device("cpu")
    device = device_of(ours[0])
    assert device
    native_inputs = retarget(graph, inputs, {"unimem", *(stand_ins or ())}, native)
    # On Intel's GPUs, Inductor's own launcher refuses host memory. Triton's takes it.
    with inductor_config.patch({"use_static_cuda_launcher": False} if name == "xpu" else {}):
        compiled = stock(graph, native_inputs, **options)
    written = torch_internals.mutated_inputs(compiled, graph.graph)
    written |= torch_internals.mutated_after_the_graph(inputs, options)
    # A backward graph may put its results into the buffers that autograd has given up.
    written |= torch_internals.donated_inputs(options)
    return LentGraph(compiled, cuda_graphs, name, device, len(inputs), places, written, returned)
