"""Runs a case's trials and tallies their verdicts."""

import contextlib
import random
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import torch

from torch_unimem._audit.auditing import audit
from torch_unimem._base import torch_internals
from torch_unimem.cli.conformance.catalog import Case
from torch_unimem.cli.conformance.trial import SEED, Verdict, judge
from torch_unimem.engines import choice

FAILURES_KEPT = 3


@dataclass
class CaseResult:
    """The verdicts of one case's samples."""

    name: str
    samples: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    skips: Counter[str] = field(default_factory=Counter)
    same_errors: Counter[str] = field(default_factory=Counter)
    launches: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)  # By reason.
    lost_engine: bool = False  # Then the process is of no more use.

    def fail(self, message: str) -> None:
        """Count a failure, and keep the message if it is among the first."""
        self.samples[Verdict.FAILED.value] += 1
        if len(self.failures) < FAILURES_KEPT:
            self.failures.append(message)


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """The databases walk the stack to seed GPUs and to find their test, which is half of a run."""
    with (
        mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed),
        mock.patch.object(
            torch_internals.test_utilities, "extract_test_fn", return_value=None, create=True
        ),
    ):
        yield


@contextlib.contextmanager
def _counting_launches(result: CaseResult) -> Iterator[None]:
    if choice.resolve() == "cpu":
        yield
        return
    with audit() as report:
        yield
    result.launches = report.launches
    for (_, reason), count in report.fallbacks.items():
        result.fallbacks[reason.partition(":")[0]] += count


def run_case(case: Case, most_samples: int | None = None) -> CaseResult:
    """Judge every sample of a case, or a seeded choice of `most_samples` of them."""
    result, engine = CaseResult(case.name), choice.resolve()
    try:
        with _counting_launches(result), warnings.catch_warnings(), _without_stack_traces():
            warnings.simplefilter("ignore")
            torch_internals.test_utilities.set_rng_seed(SEED)
            trials = list(enumerate(case.trials()))
            if most_samples is not None and len(trials) > most_samples:
                trials = random.Random(case.name).sample(trials, most_samples)
            for position, trial in trials:
                if choice.resolve() != engine:
                    break
                verdict, reason = judge(trial)
                if verdict is Verdict.FAILED:
                    result.fail(f"sample {position}: {reason} [{trial.describe()[:300]}]")
                    continue
                result.samples[verdict.value] += 1
                if verdict is Verdict.SKIPPED:
                    result.skips[reason] += 1
                elif verdict is Verdict.SAME_ERROR:
                    result.same_errors[reason] += 1
    except Exception:
        result.fail(f"the check itself raised: {traceback.format_exc(limit=-3)}")
    result.lost_engine = choice.resolve() != engine
    return result
