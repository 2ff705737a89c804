"""The sharing contract as a state machine, against NumPy. test_stress.py runs it in a child."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

import torch_unimem

DEVICES = st.sampled_from(["cpu", "unimem:0", "unimem:1"])
NUMBERS = st.integers(0, 40)


@dataclass(eq=False)
class Storage:
    """Storages that share bytes hold the same array."""

    values: np.ndarray
    fixed: bool = False  # NumPy's memory, or shared memory.
    in_shared_memory: bool = False


@dataclass(eq=False)
class Pair:
    tensor: torch.Tensor
    storage: Storage
    window: range

    @property
    def expected(self):
        return self.storage.values[self.window.start : self.window.stop : self.window.step]

    def __repr__(self):
        return "Pair"


class Contract(RuleBasedStateMachine):
    pairs = Bundle("pairs")

    def __init__(self):
        super().__init__()
        self.live, self.stamp = [], 0
        torch_unimem.set_flags(transfer="share", pages="huge_first")

    def add(self, tensor, storage, window=None):
        self.live.append(Pair(tensor, storage, window or range(len(tensor))))
        return self.live[-1]

    def fresh(self, count):
        self.stamp += count
        return np.arange(self.stamp - count, self.stamp, dtype=np.float32)

    @rule(target=pairs, device=DEVICES, count=NUMBERS, foreign=st.booleans())
    def create(self, device, count, foreign):
        values = self.fresh(count + 1)
        tensor = torch.from_numpy(values.copy())
        return self.add(
            tensor if foreign else tensor.to(device, copy=True), Storage(values, foreign)
        )

    @rule(target=pairs, pair=pairs, device=DEVICES, copy=st.booleans())
    def move(self, pair, device, copy):
        moved, source = pair.tensor.to(device, copy=copy), pair.storage
        if moved is pair.tensor:
            return multiple()
        if not copy and torch_unimem.get_flags()["transfer"] == "share":
            return self.add(moved, Storage(**vars(source)), pair.window)
        return self.add(moved, Storage(pair.expected.copy()))

    @rule(target=pairs, pair=pairs, start=NUMBERS, step=st.integers(1, 3))
    def view(self, pair, start, step):
        part = slice(start % len(pair.window), None, step)
        return self.add(pair.tensor[part], pair.storage, pair.window[part])

    @rule(pair=pairs, how=st.sampled_from(["add_", "copy_", "out", "index"]))
    def write(self, pair, how):
        values = self.fresh(len(pair.window))
        operand = torch.tensor(values, device=pair.tensor.device)
        if how == "add_":
            pair.tensor.add_(operand)
            values += pair.expected
        elif how == "copy_":
            pair.tensor.copy_(torch.tensor(values))
        elif how == "out":
            torch.mul(operand, 1, out=pair.tensor)
        else:
            pair.tensor[torch.arange(len(values))] = operand
        pair.expected[:] = values

    @rule(pair=pairs, more=NUMBERS)
    def resize(self, pair, more):
        if pair.storage.fixed:
            if pair.tensor.is_unimem:  # torch damages a CPU tensor, or crashes.
                with pytest.raises(RuntimeError, match="not resizable"):
                    pair.tensor.resize_(len(pair.storage.values) + more + 1)
            return
        old, start = pair.storage.values, pair.window.start
        pair.storage.values = np.concatenate([old, self.fresh(more + 1)])
        pair.window = range(start, len(pair.storage.values))
        pair.tensor.resize_(len(pair.window))[len(old) - start :] = torch.tensor(
            pair.storage.values[len(old) :]
        )

    @rule(pair=pairs, other=pairs)
    def set_(self, pair, other):
        if pair.tensor.device == other.tensor.device:
            pair.tensor.set_(other.tensor)
            pair.storage, pair.window = other.storage, other.window

    @rule(pair=pairs)
    def share_memory(self, pair):
        pair.tensor.share_memory_()
        if not pair.storage.in_shared_memory:
            pair.storage.values = pair.storage.values.copy()
            pair.storage.fixed = pair.storage.in_shared_memory = True

    @rule(transfer=st.sampled_from(["share", "cow", "copy"]), normal=st.booleans())
    def change_flags(self, transfer, normal):
        torch_unimem.set_flags(transfer=transfer, pages="normal_only" if normal else "huge_first")

    @rule(pair=consumes(pairs), empty=st.booleans())
    def delete(self, pair, empty):
        self.live.remove(pair)
        pair.tensor = None
        if empty:
            torch.unimem.empty_cache()

    @invariant()
    def every_tensor_has_the_models_values(self):
        for pair in self.live:
            assert (pair.tensor * 1).tolist() == pair.expected.tolist()
            assert pair.tensor.is_shared() == pair.storage.in_shared_memory


run_state_machine_as_test(
    Contract,
    settings=settings(
        max_examples=250,
        stateful_step_count=50,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    ),
)
