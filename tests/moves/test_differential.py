"""Seeded random programs give the same under the default as under transfer="copy"."""

import ctypes
import gc
import io
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import U

from torch_unimem import audit, flags

ROWS = 8


def across(t, **options):
    return t.to(U if t.is_cpu else "cpu", **options)


def in_inference_mode(t):
    with torch.inference_mode():
        return across(t)


def saved_and_loaded(t):
    file = io.BytesIO()
    torch.save(t, file)
    file.seek(0)
    return torch.load(file)


def backward(t):
    (t * t).real.sum().backward()


# Each takes two of the program's tensors. What it returns becomes one more.
MOVES = [
    lambda t, _: across(t),
    lambda t, _: across(t, non_blocking=t.is_cpu),
    lambda t, _: across(t, memory_format=torch.contiguous_format),
    lambda t, other: t.to(other.device),
    lambda t, _: across(across(t)),
    lambda t, _: across(t[1:2]),
    lambda t, _: in_inference_mode(t),
]
VIEWS = [
    lambda t, _: t.transpose(0, -1),
    lambda t, _: t[2:4],
    lambda t, _: t[..., 1::2],
    lambda t, _: t[0].expand(2, *t.shape[1:]),
    lambda t, _: t.view(-1),
    lambda t, _: t.conj(),
    lambda t, _: t.detach(),
    lambda t, _: t.as_strided((2,), (1,), 0),
]
WRITES = [
    lambda t, _: t.add_(1),
    lambda t, _: t.zero_(),
    lambda t, _: t[-1].fill_(3),
    lambda t, other: t.copy_(other),
    lambda t, other: t.copy_(across(other).flip(0)),
    lambda t, other: t.sub_(other),
    lambda t, other: torch.neg(other, out=t) if t.shape == other.shape else None,
    lambda t, _: torch._foreach_mul_([t], 2),
    lambda t, _: t.untyped_storage().fill_(0),
    lambda t, _: t.transpose_(0, -1),
]
OTHERS = [
    lambda t, _: t * 2,
    lambda t, _: t.numpy(),
    lambda t, _: torch.from_dlpack(t),
    lambda t, _: t._lazy_clone() if t.is_unimem else None,
    lambda t, _: saved_and_loaded(t),
    lambda t, other: t.set_(other) if t.device == other.device else None,
    lambda t, _: t.requires_grad_(),
    lambda t, _: backward(t),
]


def describe(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    plain = value.detach().to("cpu", copy=True).resolve_conj()
    gradient = value.grad if value.is_leaf else None
    return (
        plain.numpy().tobytes(),
        (value.device, value.shape, value.stride(), value.storage_offset()),
        (value.untyped_storage().nbytes(), value.is_conj(), value.is_inference()),
        (value.is_inference() or value._version, value.requires_grad, value._is_view()),
        gradient is None or describe(gradient),
    )


def fresh(rng, width):
    values = np.arange(ROWS * width, dtype=rng.choice([np.float64, np.complex64])) + rng.random()
    values = values.reshape(ROWS, width)
    kind = rng.randrange(4)
    if kind < 2:
        return [torch.tensor(values, device=("cpu", U)[kind])]
    return [torch.from_numpy(values), values][: kind - 1]


def take_step(rng, live, width):
    tensors = [value for value in live if isinstance(value, torch.Tensor)]
    arrays = [value for value in live if isinstance(value, np.ndarray)]
    kind = rng.choice([MOVES, MOVES, MOVES, VIEWS, WRITES, WRITES, OTHERS, "drop", "array", "new"])
    if kind == "new" or not tensors:
        live += fresh(rng, width)
    elif kind == "drop":
        live.pop(rng.randrange(len(live)))
    elif kind == "array":
        for array in arrays[-1:]:
            array += 1
    else:
        result = rng.choice(kind)(rng.choice(tensors), rng.choice(tensors))
        if isinstance(result, torch.Tensor | np.ndarray) and all(
            result is not value for value in live
        ):
            live.append(result)


def play(seed, observe, width):
    """Return what `observe` makes of the program's values after each step, and each error."""
    rng, live, seen = random.Random(seed), [], []
    for _ in range(25):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                take_step(rng, live, width)
        except (RuntimeError, IndexError, BufferError, TypeError) as error:
            seen.append((type(error), str(error).partition("\n")[0]))
        seen.append(observe(live))
    return seen


def under(transfer, *arguments):
    with flags(transfer=transfer), audit() as report:
        return play(*arguments), report


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_values_metadata_and_errors_are_a_copys(first):
    retags = 0
    for seed in range(first, first + 250):
        lazy, report = under("cow", seed, lambda live: list(map(describe, live)), 4)
        eager, _ = under("copy", seed, lambda live: list(map(describe, live)), 4)
        assert lazy == eager, seed
        retags += report.retags
    assert retags > 500


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def bytes_in_use(_):
    """Those of malloc, and of the pool whoever holds them."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    blocks = (block for segment in torch.unimem.memory_snapshot() for block in segment["blocks"])
    pool = sum(block["requested_size"] for block in blocks)
    return info.field4 + info.field7 + pool - torch.unimem.memory_adopted()


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc's malloc")
def test_no_program_copies_more_or_has_a_higher_peak():
    width = 2**13
    row = width * 8

    def cost(transfer, seed):
        gc.collect(0)
        start = bytes_in_use(None)
        seen, report = under(transfer, seed, bytes_in_use, width)
        return max(n for n in seen if isinstance(n, int)) - start, report.copied_bytes

    cost("cow", 0), cost("copy", 0)
    saved = 0
    for seed in range(150):
        (peak, copied), (eager_peak, eager_copied) = cost("cow", seed), cost("copy", seed)
        assert peak <= eager_peak + row, seed
        assert copied <= eager_copied, seed
        saved += eager_peak - peak
    assert saved > 150 * ROWS * row
