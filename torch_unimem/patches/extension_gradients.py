"""Calls an extension's function with a loan, and joins what autograd records there to our graph.

The function's ops are recorded on the engine's own tensors. That graph starts at an edge for each
lent tensor, and its backward pass is one more lent call.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.torch_internals import tree_leaves, tree_map


class _WithHistoryOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, shown: list[torch.Tensor]) -> torch.Tensor:
        ctx.device = source.device
        return shown[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.device), None


def _starting_a_graph(alias: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """The history is the owner's of today, which a later write in place does not change."""
    history = _WithHistoryOf.apply(owner, [owner])
    start: Any = _WithHistoryOf.apply(history, [alias])
    start.grad_fn.history = history
    if owner.is_leaf:
        start.grad = alias.grad
    return start  # type: ignore[no-any-return]


def _starts_of(name: str, natives: Iterable[torch.Tensor]) -> list[Any]:
    """They may be an earlier call's, if the extension has kept its tensors."""
    waiting: list[Any] = [native.grad_fn for native in natives]
    seen, starts = set(waiting), []
    while waiting:
        if hasattr(node := waiting.pop(), "history"):
            starts.append(node)
        elif hasattr(node, "variable"):
            raise RuntimeError(
                f"{name}() computes with a tensor that requires grad, and that it was not given "
                "while grad mode was on, so that gradient would be lost. Pass the tensor to it "
                "outside no_grad(), or call it under no_grad()."
            )
        else:
            found = [later for later, _ in node.next_functions if later and later not in seen]
            seen.update(found)
            waiting.extend(found)
    return list(dict.fromkeys(starts))


class _WithTheExtensionsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Any, natives: Any, starts: Any, *_: torch.Tensor) -> Any:
        ctx.graph = list(map(get_gradient_edge, natives)), starts
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if not ctx.graph:
            raise RuntimeError(
                "Trying to backward through an extension's graph a second time. Specify "
                "retain_graph=True."
            )
        (ends, starts), keeps = ctx.graph, torch_internals.keeps_the_graph()
        ctx.graph = ctx.graph if keeps else None

        def backward(given: Any, _in_use: Any) -> Any:
            wanted = [GradientEdge(start, 0) for start in starts]
            return torch.autograd.grad(
                ends, wanted, given, True, torch.is_grad_enabled(), allow_unused=True
            )

        found = call_lending(backward, gradients, [start.history for start in starts])
        homes = (start.history.device for start in starts)
        moved = (x if x is None else x.to(home) for x, home in zip(found, homes, strict=True))
        return None, None, None, *moved


def _as_a_view(result: torch.Tensor, owners: Iterable[torch.Tensor]) -> torch.Tensor | None:
    def kind(x: torch.Tensor) -> Any:
        return x.layout == torch.strided and (id(x.untyped_storage()), x.dtype, x.is_conj())

    base = next((owner for owner in owners if kind(result) and kind(owner) == kind(result)), None)
    if base is None:
        return None
    return base.as_strided(result.shape, result.stride(), result.storage_offset())


def call_lending(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Any tensor counts as written, since the function says nothing of that."""
    name = function.__name__
    if not torch.is_grad_enabled():
        return _C.call_lending(name, function, args, kwargs, None)
    given = tree_leaves((args, kwargs))
    # By the identity of an alias: its owner, what the function gets, and that one's history.
    lent: dict[int, tuple[torch.Tensor, torch.Tensor, Any]] = {}
    returned: list[Any] = []

    def call(*aliases: Any, **named: Any) -> Any:
        for alias, owner in zip(tree_leaves((aliases, named)), given, strict=True):
            if torch.is_tensor(owner) and id(alias) not in lent:
                passed = _starting_a_graph(alias, owner) if owner.requires_grad else alias
                lent[id(alias)] = owner, passed, passed.grad_fn
        if any(history for *_, history in lent.values()):
            aliases, named = tree_map(
                lambda x: lent[id(x)][1] if id(x) in lent else x, (aliases, named)
            )
        made = function(*aliases, **named)
        returned.extend(x if getattr(x, "grad_fn", None) else None for x in tree_leaves(made))
        # An alias that outlives the call would count as kept.
        for key in [key for key, (_, passed, _) in lent.items() if not passed.grad_fn]:
            del lent[key]
        return made

    result = _C.call_lending(name, call, args, kwargs, None)
    owners = {id(passed): owner for owner, passed, _ in lent.values()}
    written = [(new, owner) for owner, new, before in lent.values() if new.grad_fn is not before]
    replaced: dict[int, Any] = {}
    fresh = {}
    for native, plain in zip(returned, tree_leaves(result), strict=True):
        if native is None:
            continue
        if id(native) in owners:
            replaced[id(plain)] = owners[id(native)]
        else:
            fresh[id(plain)] = native, plain
    views = {k: p for k, p in fresh.items() if _as_a_view(p[1], owners.values()) is not None}
    if pairs := written + [pair for key, pair in fresh.items() if key not in views]:
        natives, plain = zip(*pairs, strict=True)
        starts = _starts_of(name, natives)
        joined = _WithTheExtensionsGradient.apply(
            plain, natives, starts, *(start.history for start in starts)
        )
        replaced |= zip(map(id, plain[len(written) :]), joined[len(written) :], strict=True)
        for (_, owner), same in zip(written, joined, strict=False):
            with torch_internals.preserved_version(owner):
                owner.copy_(same)  # It copies nothing, and gives the owner the new history.
    replaced |= {key: _as_a_view(plain, owners.values()) for key, (_, plain) in views.items()}
    return tree_map(lambda leaf: replaced.get(id(leaf), leaf), result) if replaced else result
