"""Times a small call of each op in torch's op database, on the cpu engine and on the CPU.

The two take turns in one process, on one thread. A ratio moves by up to a tenth from one
process to the next, so each trial has a new one. docs/benchmarks.md has the figures.
"""

import argparse
import functools
import multiprocessing
import statistics
import timeit
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_unimem  # noqa: F401

DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)
ELEMENTS, ROUNDS, ROUND_SECONDS = 16, 41, 150e-6
Call = Callable[[], object]


def smallest_sample(op: Any) -> Any:
    """Return the sample whose largest tensor is nearest to 16 elements, and none is empty."""

    def sizes(sample: Any) -> list[int]:
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        return [leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)] or [ELEMENTS]

    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    samples = islice(op.sample_inputs("cpu", dtypes[0]), 30) if dtypes else ()
    filled = [sample for sample in samples if min(sizes(sample))]
    return min(filled, key=lambda sample: abs(max(sizes(sample)) - ELEMENTS), default=None)


def bind(function: Any, sample: Any, device: str, out: bool) -> Call:
    """Return a call on copies of the sample's tensors, having made it twice."""
    first, rest, keywords = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.detach().to(device, copy=True),
        (sample.input, sample.args, dict(sample.kwargs)),
    )
    if "device" in keywords:
        keywords["device"] = torch.device(device)
    result = function(first, *rest, **keywords)
    if out:
        keywords["out"] = tuple(result) if isinstance(result, tuple | list) else result
    call = functools.partial(function, first, *rest, **keywords)
    call()
    return call


def calls() -> Iterator[tuple[str, Call, Call]]:
    """Yield each op's plain, in-place and out= calls that the CPU accepts."""
    for op in op_db:
        if op.name.startswith(("jiterator", "tensor_split")):  # For CUDA, or with a CPU operand.
            continue
        sample = smallest_sample(op)
        forms = {"": op.op, ", in place": op.inplace_variant, ", out=": op.supports_out and op.op}
        for form, function in forms.items():
            if sample is None or not function:
                continue
            try:
                stock = bind(function, sample, "cpu", form == ", out=")
            except (RuntimeError, TypeError):  # Not every sample suits every form.
                continue
            yield op.full_name + form, stock, bind(function, sample, "unimem", form == ", out=")


def compare(stock: Call, ours: Call) -> tuple[float, float]:
    """Return our time over the CPU's, and the CPU's in seconds."""
    count = max(2, int(3 * ROUND_SECONDS / timeit.timeit(stock, number=3)))
    timers = timeit.Timer(stock), timeit.Timer(ours)
    rounds = [[timer.timeit(count) for timer in timers] for _ in range(ROUNDS)]
    ratio = statistics.median(second / first for first, second in rounds)
    return ratio, statistics.median(first for first, _ in rounds) / count


def trial() -> list[tuple[float, float, str]]:
    """Return what `compare` does, and the name, for every call."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.unimem.set_flags(engine="cpu")
    return [(*compare(stock, ours), name) for name, stock, ours in calls()]


def main() -> None:
    """Print the calls above a ratio, and the median of all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--above", type=float, default=1.3, help="default: %(default)s")
    parser.add_argument("--trials", type=int, default=1, help="of which each call's median counts")
    options = parser.parse_args()
    above = options.above
    if options.trials < 1:
        parser.error("--trials must be at least 1")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        trials = [pool.apply(trial) for _ in range(options.trials)]
    rows = sorted(map(statistics.median_high, zip(*trials, strict=True)), reverse=True)
    slow = [row for row in rows if row[0] > above]
    median = statistics.median(ratio for ratio, _, _ in rows)
    print(f"{len(rows):,} calls: median {median:.2f}x the CPU's time, {len(slow)} above {above}x.")
    for ratio, seconds, name in slow:
        print(f"{ratio:.2f}x {seconds * 1e6:6.1f} us  {name}")


if __name__ == "__main__":
    main()
