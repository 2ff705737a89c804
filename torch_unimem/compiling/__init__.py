"""torch.compile: Inductor compiles a unimem graph for the engine's own device.

The compiled graph is then one more kernel to lend to. It gets native aliases of its inputs, and its
outputs are retagged, so it runs exactly the code that it would on that device.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import (
    inductor_config,
    inductor_state,
    storage_id,
    tracing_context,
)
from torch_unimem.compiling.call import LentGraph
from torch_unimem.compiling.retarget import retarget, tensors_in
from torch_unimem.engines import choice

NO_AOT = (
    "AOTInductor compiles for unimem only through aoti_compile_and_package(), and with no kernel "
    "of yours for the device. Use that function."
)
has_compiled = False  # A graph with unimem tensors.


def _overridden_in(graph: torch.fx.GraphModule, overridden: set[str]) -> set[str]:
    """Return those of the ops that the graph names. A name of any overload counts."""
    graphs = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    called = {".".join(str(n.target).split(".")[:2]) for g in graphs for n in g.graph.nodes}
    return {name for name in overridden if name.partition(".")[0].replace("::", ".") in called}


def overrides_within_reach(graph: torch.fx.GraphModule) -> set[str]:
    """Return the ops with a user's kernel for the device that the graph may call.

    Which of torch's own ops it will reach shows only after they have been decomposed.
    """
    overridden = _C.overridden_ops()
    return {name for name in overridden if name.startswith("aten::")} | _overridden_in(
        graph, overridden
    )


def uncompiled_if_overridden(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Return the graph itself if it may reach a user's kernel for the device, or else None."""
    reached = overrides_within_reach(graph)
    if not reached or all(t.device.type != "unimem" for t in tensors_in(graph, inputs)):
        return None
    if inductor_state.aot_compilation:
        raise RuntimeError(NO_AOT)
    warnings.warn(
        f"unimem has been given a kernel for {', '.join(sorted(reached))}, which compiled code "
        "would not call. So this function runs uncompiled. Remove the kernel to compile it.",
        stacklevel=1,
    )
    return graph.forward


def _mutated_afterwards(inputs: Sequence[Any], is_backward: bool) -> set[int]:
    """Return the inputs that AOTAutograd writes once the graph has run."""
    context = tracing_context()
    found = context.fw_metadata.input_info if context and context.fw_metadata else []
    if is_backward or len(found) != len(inputs):
        return set()
    return {position for position, info in enumerate(found) if info.mutates_data}


def _donated(is_backward: bool) -> set[int]:
    """Return the inputs whose bytes Inductor may use again."""
    context = tracing_context()
    found = context.fw_metadata if is_backward and context else None
    return set(found.bw_donated_idxs or ()) if found else set()


def _viewed_by_outputs(graph: torch.fx.Graph, outputs: Sequence[Any]) -> set[int]:
    """Return the inputs that the graph may hand back, whole or as views."""

    def storage(value: Any) -> int | None:
        return storage_id(value.untyped_storage()) if isinstance(value, torch.Tensor) else None

    viewed = set(map(storage, outputs))
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    return {position for position, value in enumerate(inputs) if storage(value) in viewed}


def compile_graph(
    stock: Callable[..., Any],
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    """Compile with Inductor's `stock` function. A graph without unimem tensors is left to it."""
    ours = [tensor for tensor in tensors_in(graph, inputs) if tensor.device.type == "unimem"]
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
    if engine and not all(engine.supports(tensor.dtype) for tensor in ours):
        name, engine = "cpu", None
    outputs = [getattr(node, "meta", {}).get("val") for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
    returned = _viewed_by_outputs(graph.graph, outputs)
    cuda_graphs = options.get("cudagraphs")
    if cuda_graphs and not (engine and engine.device.type == "cuda"):
        cuda_graphs.value = False
    native_inputs = retarget(graph, inputs, engine.device if engine else torch.device("cpu"))
    # On Intel's GPUs, Inductor's own launcher refuses host memory. Triton's takes it.
    with inductor_config.patch({"use_static_cuda_launcher": False} if name == "xpu" else {}):
        compiled = stock(graph, native_inputs, **options)
    mutated = set(getattr(compiled, "mutated_input_idxs", ()))
    mutated |= _mutated_afterwards(inputs, options.get("is_backward", False))
    donated = _donated(options.get("is_backward", False))
    return LentGraph(
        compiled,
        bool(cuda_graphs),
        name,
        ours[0].device,
        inputs,
        outputs,
        mutated,
        donated,
        returned,
    )
