import inspect

import pytest
import torch
from helpers import U, assert_same, data

from torch_unimem import audit, flags


def test_retags_and_ops_are_not_copies():
    with audit(forbid_copies=True) as report:
        u = data(4).to(U)
        u[0] = 1
        (u.clone() + torch.tensor([1.0], device=U)).double().cpu()
    data(4).to(U)
    assert (report.retags, report.copies, report.copied_bytes) == (3, 0, 0)


@pytest.mark.parametrize(
    ("call", "reason", "nbytes"),
    [
        (lambda x: x.to(U, copy=True), "copy=True", 96),
        (lambda x: x.to(U, torch.float64), "change of dtype", 192),
        (lambda x: x.to(U, memory_format=torch.channels_last), "change of memory format", 96),
        (lambda x: torch.empty(x.shape, device=U).copy_(x), "copy_ between devices", 96),
        (flags(transfer="copy")(lambda x: x.to(U)), 'transfer="copy"', 96),
    ],
)
def test_each_copy_is_counted_with_its_reason(call, reason, nbytes):
    with audit() as report:
        call(data(1, 2, 3, 4))
    assert [(r.reason, r.copies, r.copied_bytes) for r in report.records] == [(reason, 1, nbytes)]


def test_the_table_names_the_users_line():
    with audit() as outer:
        with audit() as inner:
            line = inspect.currentframe().f_lineno + 1
            torch.nn.Linear(256, 1, bias=False).to(U, torch.float64)
        data(1).to(U, copy=True)
    assert (inner.copies, outer.copies) == (1, 2)
    row = str(inner).splitlines()[-1].split()
    assert row == ["1", "2", "KiB", "change", "of", "dtype", f"{__file__}:{line}"]


def test_a_forbidden_copy_raises_before_it_writes():
    u = torch.zeros(4, device=U)
    with pytest.raises(RuntimeError, match="copy_ between devices"), audit(forbid_copies=True):
        u.copy_(data(4))
    assert_same(u, torch.zeros(4))
    assert_same(u.copy_(data(4)), data(4))


def test_a_trace_has_each_op_with_its_line_its_place_and_its_copies():
    big = torch.ones(512, 512).to(U)
    with audit(trace=True) as report, audit() as untraced:
        line = inspect.currentframe().f_lineno
        small = torch.ones(4).to(U)
        for _ in range(3):
            small.cos()
        torch.nn.functional.linear(big, big)
        small.to("cpu", copy=True)
    rows = {r.call_site: (r.op, r.engine, r.reason, r.calls, r.copied_bytes) for r in report.ops}
    assert rows == {
        f"{__file__}:{line + 1}": ("aten::to", "", "retag", 1, 0),
        f"{__file__}:{line + 3}": ("aten::cos", "cpu", "no GPU engine is active", 3, 0),
        f"{__file__}:{line + 4}": ("aten::mm", "cpu", "no GPU engine is active", 1, 0),
        f"{__file__}:{line + 5}": ("aten::to", "cpu", "copy: copy=True", 1, 16),
    }
    seconds = [record.seconds for record in report.ops]
    assert seconds == sorted(seconds, reverse=True)
    assert [row.split()[6] for row in str(report.ops).splitlines()[1:]] == [
        r.op for r in report.ops
    ]
    assert str(report).endswith(str(report.ops))
    assert untraced.ops == []


def test_a_trace_goes_on_after_an_op_that_fails():
    u = torch.ones(4).to(U)
    with audit(trace=True) as report:
        with pytest.raises(RuntimeError, match="size"):
            u + u[:3]
        u.cos()
    assert [record.op for record in report.ops] == ["aten::cos"]
