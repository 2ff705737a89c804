"""Runs one sample on the CPU and on the device, and judges the two outcomes."""

import contextlib
import ctypes
import enum
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_unimem.cli.conformance.compare import aliasing, difference, leaves, tensors_in
from torch_unimem.cli.conformance.replica import Replica
from torch_unimem.device import init, manual_seed
from torch_unimem.device.settings import flags
from torch_unimem.engines import choice

SEED = 1234
CPU_DISAGREES = "the CPU disagrees with itself"
GPU_DISAGREES = "the stock GPU differs from the CPU in the same way"
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class Trial:
    """A computation that must end alike on the CPU and on the device."""

    run: Callable[[Replica], Any]  # Takes its inputs through the replica.
    describe: Callable[[], str]
    error_pattern: str | None = None  # If the CPU's error matches, the device's must too.
    self_checking: bool = False  # It raises when wrong, so the CPU is only asked after a failure.
    equivalent: "Trial | None" = None  # The same computation on the same values, held differently.
    follows_the_engine: bool = False  # On a GPU engine, the stock GPU gives the reference.


class Verdict(enum.Enum):
    """How a trial ended."""

    PASSED = "passed"
    SAME_ERROR = "same_error"  # Both sides refuse the sample, with one type of error.
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass
class _Outcome:
    replica: Replica
    result: Any = None
    error: Exception | None = None


def _is_our_bug(error: Exception) -> bool:
    """A name that this torch lacks would fail both sides alike, and so hide the whole check."""
    if not isinstance(error, AttributeError | NameError | ImportError):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    asker = next(frame for frame in reversed(frames) if not frame.name.startswith("__getattr"))
    return Path(asker.filename).parent == _PACKAGE


def _attempt(trial: Trial, device: str) -> _Outcome:
    outcome = _Outcome(Replica(device))
    torch.default_generator.manual_seed(SEED)
    manual_seed(SEED)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            outcome.result = trial.run(outcome.replica)
            if outcome.replica.device.type != "cpu":
                torch.get_device_module(outcome.replica.device).synchronize()  # For late errors.
        except Exception as error:
            if _is_our_bug(error):
                raise
            outcome.error = error
    return outcome


def _describe(error: Exception | None) -> str:
    if error is None:
        return "no error"
    return f"{type(error).__name__} ({str(error).strip().partition(chr(10))[0][:300]})"


def _stock_gpu() -> str | None:
    """Return the device whose kernels the engine runs, if those differ from the CPU's."""
    engine = choice.open_engine(choice.resolve())
    return str(engine.device) if engine and engine.has_own_routes else None


def _mismatch(trial: Trial, actual: _Outcome, expected: _Outcome) -> str | None:
    exact = not _stock_gpu()
    if actual.error or expected.error:
        pattern = trial.error_pattern or ""
        matches = [bool(re.search(pattern, str(side.error))) for side in (actual, expected)]
        if type(actual.error) is type(expected.error) and matches != [False, True]:
            return None
        return f"raised {_describe(actual.error)} where the CPU raised {_describe(expected.error)}"
    ours, theirs = actual.replica.tensors, expected.replica.tensors
    return (
        difference(actual.result, expected.result, "result", exact)
        or difference(ours, theirs, "after the call, input", exact)
        or difference(
            aliasing(actual.result, ours), aliasing(expected.result, theirs), "the input viewed by "
        )
    )


def _misplaced(outcome: _Outcome) -> str | None:
    wanted = outcome.replica.device.type if outcome.replica.uses_device else "cpu"
    for path, leaf in leaves(outcome.result, "result"):
        if isinstance(leaf, torch.Tensor) and leaf.device.type not in (wanted, "meta"):
            return f"{path} is on {leaf.device}, not on {wanted}"
    return None


@contextlib.contextmanager
def _malloc_filling(byte: int) -> Iterator[None]:
    """Have glibc fill new memory, so that a result which is partly uninitialised shows it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    m_perturb = -6
    mallopt(m_perturb, byte)
    try:
        yield
    finally:
        mallopt(m_perturb, 0)


def _cpu_disagrees_with_itself(trial: Trial, actual: _Outcome, first: _Outcome) -> bool:
    if trial.equivalent and not (actual.error or first.error):
        # The device agrees with the CPU's other answer to the same question.
        other = _attempt(trial.equivalent, "cpu").result
        if difference(first.result, other, "") and not difference(actual.result, other, ""):
            return not any(t.is_neg() or t.is_conj() for t in tensors_in(first.result))
    for byte in (0xFF, 0x55, 0xAA, 0x01):  # New memory gets the complement, so 0xFF gives zeros.
        with _malloc_filling(byte):
            again = _attempt(trial, "cpu")
        if _mismatch(trial, again, first):
            return True
    return False


def judge(trial: Trial, device: str = "unimem") -> tuple[Verdict, str]:
    """Return the trial's verdict, with the reason for anything but a plain pass."""
    init()  # torch's samples save the accelerator's random state, so it must not change under them.
    with flags(random="engine" if trial.follows_the_engine and _stock_gpu() else "cpu"):
        return _judge(trial, device)


def _judge(trial: Trial, device: str) -> tuple[Verdict, str]:
    engine, gpu = choice.resolve(), _stock_gpu()
    actual = _attempt(trial, device)
    if trial.self_checking and not actual.error:
        return Verdict.PASSED, ""
    if choice.resolve() != engine:  # A GPU refuses a bad index by an assertion, which is its end.
        if error := _attempt(trial, "cpu").error:
            return Verdict.SAME_ERROR, _describe(error)
        return Verdict.FAILED, f"raised {_describe(actual.error)} where the CPU raised no error"
    expected = _attempt(trial, gpu if gpu and trial.follows_the_engine else "cpu")
    if problem := _misplaced(actual):
        return Verdict.FAILED, problem
    if problem := _mismatch(trial, actual, expected):
        if gpu and trial.follows_the_engine:  # The CPU takes over what the stock GPU refuses.
            on_cpu = _attempt(trial, "cpu")
            if expected.error and not _mismatch(trial, actual, on_cpu):
                return Verdict.PASSED, ""
        elif _cpu_disagrees_with_itself(trial, actual, expected):
            return Verdict.SKIPPED, CPU_DISAGREES
        elif gpu and not _mismatch(trial, actual, _attempt(trial, gpu)):
            return Verdict.SKIPPED, GPU_DISAGREES
        return Verdict.FAILED, problem
    if expected.error and trial.error_pattern is None:
        return Verdict.SAME_ERROR, _describe(expected.error)
    return Verdict.PASSED, ""
