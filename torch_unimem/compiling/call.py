"""Runs a natively compiled graph on unimem tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import OutputCode
from torch_unimem.engines import choice
from torch_unimem.moves.sharing import shares_memory


def _refuse_shared_bytes(written: torch.Tensor, inputs: Sequence[Any]) -> None:
    """The compiler knows inputs as aliases only if they have one storage, and a move makes two."""
    storage = written.untyped_storage()
    for other in inputs:
        if (
            isinstance(other, torch.Tensor)
            and other.untyped_storage() is not storage
            and shares_memory(written, other)
        ):
            raise RuntimeError(
                "This compiled function writes an input that shares its bytes with another input "
                "through a sharing move, which the compiler cannot see. Pass views of one tensor, "
                "or move one of them with copy=True."
            )


class LentGraph(OutputCode):  # type: ignore[misc]
    """A compiled graph with the loan around it. Inductor caches only the graph inside.

    `outputs` has, for each result, its unimem device or None.
    """

    _fx_graph_cache_key = None

    def __init__(
        self,
        compiled: Any,
        has_cuda_graph: bool,
        engine: str,
        device: torch.device,
        inputs: int,
        outputs: Sequence[torch.device | None],
        written: set[int],
        returned: set[int],
    ) -> None:
        self._compiled, self._name, self._engine = compiled, engine, choice.open_engine(engine)
        self._boxed_call = True  # On the instance, where functools.wraps finds it.
        places = [
            (place, [position for position, found in enumerate(outputs) if found == place])
            for place in set(outputs)
            if place
        ]
        self._run = _C.LentGraph(
            self._engine,
            device,
            inputs,
            written,
            returned,
            places,
            has_cuda_graph,
            _refuse_shared_bytes,
        ).run

    def __call__(self, inputs: Any) -> list[Any]:
        """Run the graph. It empties `inputs`, so that each is freed after its last use."""
        if self._engine is not _C.chosen_engine():
            choice.open_engine(self._name)  # It may be lost, or the process forked.
        return self._run(self._compiled, inputs)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Pass Inductor's bundle on."""
        self._compiled.set_triton_bundle(triton_bundle)
