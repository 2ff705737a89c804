"""Every case: one check of one entry of torch's databases, in one dtype."""

import functools
import importlib.util
import sys
import types
import unittest
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_unimem.cli.conformance import module_checks, op_checks, optimizer_checks
from torch_unimem.cli.conformance.trial import Trial

FOREACH_KINDS = ("unary", "binary", "pointwise", "reduce", "other")


NEGATABLE = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


def dtype_name(dtype: torch.dtype | None) -> str:
    """Return "float32" for torch.float32, and "any" for a check that takes no dtype."""
    return "any" if dtype is None else str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Case:
    """One check of one entry in one dtype."""

    suite: str
    entry: str
    check: str
    dtype: torch.dtype | None
    trials: Callable[[], Iterator[Trial]]

    @property
    def name(self) -> str:
        """The name that `-k` matches, such as "ops/add/forward/float32"."""
        return f"{self.suite}/{self.entry}/{self.check}/{dtype_name(self.dtype)}"


def _ordered(dtypes: Any) -> list[torch.dtype]:
    return sorted(dtypes, key=str)


def op_case(suite: str, op: Any, check: Callable[..., Any], dtype: torch.dtype | None) -> Case:
    """Return the case for one of `op_checks`' functions."""
    return Case(suite, op.full_name, check.__name__, dtype, partial(check, op, dtype))


def _op_cases(suite: str, op: Any) -> Iterator[Case]:
    dtypes = _ordered(op.supported_dtypes("cpu"))
    differentiable = _ordered(op.supported_backward_dtypes("cpu") & set(dtypes))
    plan: dict[Callable[..., Any], list[Any]] = {
        op_checks.forward: dtypes,
        op_checks.noncontiguous: dtypes,
        op_checks.inplace: dtypes if op.inplace_variant else [],
        op_checks.errors: [None] if op.error_inputs_func else [],
        op_checks.backward: differentiable,
    }
    if suite == "ops":
        plan |= {
            op_checks.out: dtypes if op.supports_out else [],
            op_checks.conj_view: [d for d in dtypes if d.is_complex],
            op_checks.neg_view: [d for d in dtypes if d in NEGATABLE],
            op_checks.gradcheck: [d for d in differentiable if d == torch.float64],
            op_checks.autocast: [d for d in dtypes if d in (torch.float32, torch.bfloat16)],
            op_checks.sparse: dtypes if op_checks.sparse_layouts(op) else [],
        }
    for check, wanted in plan.items():
        yield from (op_case(suite, op, check, dtype) for dtype in wanted)


def _module_cases(info: Any) -> Iterator[Case]:
    for check in (module_checks.train, module_checks.inference):
        for dtype in _ordered(info.dtypes):
            yield Case("modules", info.name, check.__name__, dtype, partial(check, info, dtype))


def _optimizer_cases(info: Any) -> Iterator[Case]:
    for name in optimizer_checks.implementations(info):
        dtypes = [torch.float32, torch.float64, torch.bfloat16]
        if info.supports_complex and name != "fused":
            dtypes.append(torch.complex64)
        for dtype in dtypes:
            trials = partial(optimizer_checks.steps, name, info, dtype)
            yield Case("optimizers", info.name, name, dtype, trials)


def do_without_expecttest() -> None:
    """The databases import it only for the base class of torch's TestCase, which we never run."""
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        module = sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(module)["TestCase"] = unittest.TestCase


@functools.cache
def all_cases() -> dict[str, Case]:
    """Return every case by name. Loading torch's databases takes several seconds."""
    do_without_expecttest()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch_unimem._base.torch_internals import module_db, optim_db
        from torch_unimem._base.torch_internals import op_databases as ops

    cases: list[Case] = []
    for op in ops.op_db:
        cases += _op_cases("ops", op)
    for kind in FOREACH_KINDS:
        for op in getattr(ops, f"foreach_{kind}_op_db"):
            cases += _op_cases("foreach", op)
    for module in module_db:
        cases += _module_cases(module)
    for optimizer in optim_db:
        cases += _optimizer_cases(optimizer)
    return {case.name: case for case in cases}
