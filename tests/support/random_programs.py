"""Seeded random programs, for any device. DIFFERENTIAL_SEEDS says how many a test plays."""

import contextlib
import itertools
import os
import random
import sys
import warnings

import numpy as np
import pytest
import random_steps as steps
import torch
import torch.distributed as dist
from torch.utils.weak import WeakTensorKeyDictionary

ROWS, LENGTH = 8, 25
BASIC = [*[steps.MOVES] * 3, steps.VIEWS, *[steps.WRITES] * 2, steps.OTHERS, "drop", "array", "new"]
WIDE = [*BASIC, steps.RETYPED, steps.RETYPING, *[steps.OVERLAPPING] * 3, "finish"]
WITH_CUDA = [*WIDE, steps.WITH_CUDA, steps.WITH_CUDA]
NATIVE = [*WITH_CUDA, *[steps.PAST_THE_DISPATCHER] * 2, *[steps.TO_THE_GPU] * 4]
MAKE_NEW_BYTES = (steps.TO_THE_GPU, steps.MOVES, steps.RETYPED, steps.OVERLAPPING, steps.WITH_CUDA)


def seeds(by_default):
    return range(int(os.environ.get("DIFFERENTIAL_SEEDS", by_default)))


@contextlib.contextmanager
def groups_of_one(*backends):
    """Yield a process group for each backend, by its name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield {name: dist.new_group(backend=name) for name in backends}
        finally:
            dist.destroy_process_group()


class Program:
    """`seen` gets what the program observes, and `log` the steps that it took.

    Values that may have bytes in common are a family. While work on one of them is unfinished, the
    program leaves the whole family alone.
    """

    def __init__(self, seed, device, kinds, groups=None, width=4):
        self.rng, self.device, self.module = random.Random(seed), device, getattr(torch, device)
        self.kinds, self.groups, self.width = kinds, groups, width
        self.meets_cuda = kinds in (WITH_CUDA, NATIVE)
        self.live, self.seen, self.log, self.graphs, self.unfinished = [], [], [], [], []
        self.numbers, self.counter = WeakTensorKeyDictionary(), itertools.count()
        self.merged, self.exports = {}, set()

    def across(self, t, **options):
        return t.to(self.device if t.is_cpu else "cpu", **options)

    def beside(self, t, other):
        """The simulated GPU's kernels do not refuse a CPU operand, as a real one's do."""
        return other.to(t.device) if self.meets_cuda else other

    @staticmethod
    def bytes_of(t):
        return t.detach().to("cpu", copy=True).resolve_conj().resolve_neg().numpy().tobytes()

    def family(self, value):
        if isinstance(value, np.ndarray):
            number = next(number for array, number in self.live if array is value)
        else:
            number = self.numbers.setdefault(value, next(self.counter))
        while number in self.merged:
            number = self.merged[number]
        return number

    def relate(self, *tensors):
        first, *others = sorted(set(map(self.family, tensors)))
        self.merged |= dict.fromkeys(others, first)
        if self.exports & {*others}:
            self.exports.add(first)

    def exported(self, t):
        self.exports.add(self.family(t))
        return t

    def is_exported(self, t):
        return self.family(t) in self.exports

    def until(self, finish, *tensors):
        """Leave the tensors alone until `finish` has been called. The program may drop them."""
        self.unfinished.append((finish, set(map(self.family, tensors))))

    def finish_all(self):
        while self.unfinished:
            self.unfinished.pop(0)[0]()

    def idle(self, kind=(torch.Tensor, np.ndarray)):
        busy = {number for _, numbers in self.unfinished for number in numbers}
        return [v for v, _ in self.live if isinstance(v, kind) and self.family(v) not in busy]

    def keep(self, value, relative=None):
        if isinstance(value, np.ndarray):
            self.live.append((value, self.family(relative)))
        elif isinstance(value, torch.Tensor) and all(value is not v for v, _ in self.live):
            self.relate(value, value if relative is None else relative)
            self.live.append((value, None))

    def add_fresh(self):
        dtype, kind = self.rng.choice([np.float64, np.complex64]), self.rng.randrange(4)
        values = (np.arange(ROWS * self.width, dtype=dtype) + self.rng.random()).reshape(ROWS, -1)
        if kind < 2:
            return self.keep(torch.tensor(values, device=("cpu", self.device)[kind]))
        self.keep(borrower := torch.from_numpy(values))
        return self.keep(values, borrower) if kind == 3 else None

    def take_step(self):
        tensors, kind = self.idle(torch.Tensor), self.rng.choice(self.kinds)
        if kind == "new" or not tensors:
            self.log.append("new")
            self.add_fresh()
        elif kind == "drop":
            self.log.append(f"drop {(position := self.rng.randrange(len(self.live)))}")
            self.live.pop(position)
        elif kind == "array":
            self.log.append(kind)
            for array in self.idle(np.ndarray)[-1:]:
                array += 1
        elif kind == "finish":
            self.log.append(kind)
            self.finish_all()
        else:
            self.call(kind, tensors)

    def call(self, kind, tensors):
        step, t = self.rng.choice(kind), self.rng.choice(tensors)
        if self.meets_cuda:  # On a GPU, operands that overlap are a race.
            tensors = [t, *(other for other in tensors if self.family(other) != self.family(t))]
        other, values = self.rng.choice(tensors), [id(value) for value, _ in self.live]
        line, operands = step.__code__.co_firstlineno, [values.index(id(x)) for x in (t, other)]
        self.log.append(f"random_steps.py:{line} on {operands} of {len(values)}")
        result = step(self, t, other)
        is_apart = kind in MAKE_NEW_BYTES and not (step is steps.pinned and t.is_cpu)
        self.keep(result, None if is_apart else t)

    def describe(self, value, by_a_kernel=False):
        if isinstance(value, np.ndarray):
            return value.tobytes()
        gradient = value.grad if value.is_leaf else None
        return (
            self.bytes_of(value.detach().flip(()) if by_a_kernel else value),
            (value.is_cpu, value.dtype, value.shape, value.stride(), value.storage_offset()),
            (value.untyped_storage().nbytes(), value.is_conj(), value.is_inference()),
            (value.is_inference() or value._version, value.requires_grad, value._is_view()),
            value.is_pinned(),
            gradient is None or self.describe(gradient),
        )

    def look(self):
        """Looking waits for the device, which would hide a missing wait. So some steps skip it."""
        if self.kinds is not BASIC and self.rng.random() < 0.7:
            return None
        by_a_kernel = self.rng.random() < 0.5
        return [self.describe(value, by_a_kernel) for value in self.idle()]

    def play(self, observe=look):
        """Take the steps. Note each error, and what `observe` makes of the program after each."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(LENGTH):
                try:
                    self.take_step()
                except (RuntimeError, IndexError, BufferError, TypeError) as error:
                    # Two devices have their own words for one error.
                    words = type(error), str(error).partition("\n")[0]
                    self.seen.append("an error" if self.meets_cuda else words)
                    self.log[-1] += f" raised {words[1]}"
                self.seen.append(observe(self))
            self.finish_all()
            if observe is Program.look:
                self.seen.append([self.describe(value) for value in self.idle()])
        self.live.clear(), self.graphs.clear()
        return self


def assert_alike(ours, reference, seed):
    """If they differ, the message has the steps that each took."""
    assert ours.seen == reference.seen, "\n".join([f"seed {seed}", *ours.log, "", *reference.log])
