"""Runs a natively compiled graph on unimem tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import OutputCode
from torch_unimem.engines import choice
from torch_unimem.engines.lending import may_use_cuda_graph, prepare_cpu_writes
from torch_unimem.moves.sharing import shares_memory


def _is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "unimem"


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
    """A compiled graph with the loan around it. Inductor caches only the graph inside."""

    _fx_graph_cache_key = None

    def __init__(
        self,
        compiled: Any,
        has_cuda_graph: bool,
        engine: str,
        device: torch.device,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        mutated: set[int],
        donated: set[int],
        returned: set[int],
    ) -> None:
        self._compiled, self._engine, self._device = compiled, engine, device
        self._mutated = [n for n in mutated if isinstance(inputs[n], torch.Tensor)]
        self._has_cuda_graph = has_cuda_graph
        self._lent = [position for position, value in enumerate(inputs) if _is_ours(value)]
        self._boxed_call = True  # On the instance, where functools.wraps finds it.
        self._returned = {n for n, position in enumerate(self._lent) if position in returned}
        # A backward graph may put its results into the buffers that autograd has given up.
        written = mutated | donated
        self._written = {n for n, position in enumerate(self._lent) if position in written}
        self._written_elsewhere = sorted(written - set(self._lent))
        self._outputs: dict[torch.device, list[int]] = {}
        for position, value in enumerate(outputs):
            if _is_ours(value):
                self._outputs.setdefault(value.device, []).append(position)

    def __call__(self, inputs: Any) -> list[Any]:
        """Run the graph. It empties `inputs`, so that each is freed after its last use."""
        for position in self._mutated:
            if _C.has_sharers(inputs[position]):
                _refuse_shared_bytes(inputs[position], inputs)
        prepare_cpu_writes(inputs[position] for position in self._written_elsewhere)
        loan = _C.Loan(choice.open_engine(self._engine), True)
        try:
            self._lend(loan, inputs)
            results = self._launch(loan, inputs)
            for device, positions in self._outputs.items():
                adopted = loan.take_back([results[position] for position in positions], device)
                for position, result in zip(positions, adopted, strict=True):
                    results[position] = result
        finally:
            loan.finish()
        return results

    def _launch(self, loan: _C.Loan, inputs: list[Any]) -> list[Any]:
        before = may_use_cuda_graph.set(self._has_cuda_graph and loan.try_graphing())
        try:
            run = functools.partial(self._compiled, inputs)
            return list(_C.launch(loan, "compiled graph", self._device, run))
        finally:
            may_use_cuda_graph.reset(before)

    def _lend(self, loan: _C.Loan, inputs: list[Any]) -> None:
        aliases = loan.lend(
            [inputs[position] for position in self._lent], self._written, self._returned
        )
        for position, alias in zip(self._lent, aliases, strict=True):
            inputs[position] = alias

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Pass Inductor's bundle on."""
        self._compiled.set_triton_bundle(triton_bundle)
