"""AOTInductor: a unimem model's package is that of the engine's own device, and is lent to."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from torch_unimem import _C
from torch_unimem._base.torch_internals import tree_leaves
from torch_unimem.compiling import overrides_within_reach
from torch_unimem.compiling.cpu_ops import needs_the_cpu
from torch_unimem.compiling.retarget import nodes_in, tensors_in
from torch_unimem.engines import choice


def _ours_in(values: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(values)
    return [
        leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.device.type == "unimem"
    ]


def for_the_engine(program: Any) -> Any:
    """Return an exported program with the engine's device in unimem's place."""
    if not isinstance(program, torch.export.ExportedProgram):
        return program
    if not (ours := _ours_in(list(tensors_in(program.graph_module, [])))):
        return program
    if overridden := overrides_within_reach(program.graph_module):
        raise RuntimeError(
            f"A package would not call your unimem kernel for {', '.join(sorted(overridden))}. "
            "Remove the kernel first."
        )
    engine = _C.active_engine()
    if engine and any(needs_the_cpu(n, engine.device) for n in nodes_in(program.graph_module)):
        engine = None
    names = {"unimem", *(str(tensor.device) for tensor in ours)}
    native: Any = engine.device if engine else "cpu"
    kept = tree_leaves([program.state_dict, program.constants, program.example_inputs])
    moved = copy.deepcopy(program, {id(tensor): tensor for tensor in kept})
    for node, original in zip(moved.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # The copy renames one that is called "input".
    return move_to_device_pass(moved, dict.fromkeys(names, native))


def call(stock: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """Call a loaded package. It does not say which inputs it writes, so all count as written."""
    if not _ours_in((args, kwargs)):
        return stock(model, *args, **kwargs)
    engine = choice.open_engine(model.get_metadata()["AOTI_DEVICE_KEY"])
    return _C.call_lending_to(engine, "package", functools.partial(stock, model), args, kwargs)
