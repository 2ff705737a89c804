"""Accelerate takes any accelerator for one with memory of its own, and for a single process."""

import functools
import importlib
import os
from typing import Any

from torch_unimem import _C
from torch_unimem.adapters import choosing_first, rebind, should_choose_unimem
from torch_unimem.device.selection import device_count, resolve, set_device
from torch_unimem.engines import choice


def _choose(module: Any) -> None:
    stock = module.get_torch_accelerator_backend
    rebind(stock, choosing_first(stock))


def _count_the_memory_once(module: Any) -> None:
    stock = module.get_max_memory

    @functools.wraps(stock)
    def get_max_memory(max_memory: Any = None) -> Any:
        is_ours = max_memory is None and (choice.is_meant() or should_choose_unimem())
        found = stock(max_memory)
        if not is_ours:
            return found
        # What does not fit in a GPU's own memory stays in the host's, on the same device.
        has_own = (engine := _C.active_engine()) and engine.holds_results
        host = importlib.import_module("psutil").virtual_memory().available  # Accelerate needs it.
        return {0: max(found[0], host) if has_own else found[0]}

    rebind(stock, get_max_memory)


def _join_ranks_by_gloo(module: Any) -> None:
    state = module.PartialState
    stock_prepare, stock_set = state._prepare_backend, state.set_device

    def is_a_rank(cpu: bool) -> bool:
        return not cpu and "LOCAL_RANK" in os.environ and should_choose_unimem()

    @functools.wraps(stock_prepare)
    def prepare(
        self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: Any = None
    ) -> Any:
        if is_a_rank(cpu):
            return "gloo", module.DistributedType.MULTI_CPU
        return stock_prepare(self, cpu, sagemaker_dp, backend)

    @functools.wraps(stock_set)
    def set_device_of_rank(self: Any) -> None:
        if self.device is None and is_a_rank(self._cpu):
            self.device = resolve(self.local_process_index % device_count())
            set_device(self.device)
        stock_set(self)

    state._prepare_backend, state.set_device = prepare, set_device_of_rank


CHANGES = {
    "accelerate.utils.imports": _choose,
    "accelerate.utils.modeling": _count_the_memory_once,
    "accelerate.state": _join_ranks_by_gloo,
}
