"""A seeded sample of the conformance cases, and proof that the harness can fail."""

import copy
import json

import pytest
import torch
from helpers import data, run

from torch_unimem import shares_memory
from torch_unimem.cli.conformance import op_checks, trial
from torch_unimem.cli.conformance.catalog import all_cases, op_case
from torch_unimem.cli.conformance.compare import difference
from torch_unimem.cli.conformance.replica import Replica
from torch_unimem.cli.conformance.results import run_case
from torch_unimem.cli.conformance.selection import select
from torch_unimem.cli.conformance.trial import CPU_DISAGREES, GPU_DISAGREES, Trial, Verdict, judge
from torch_unimem.cli.errors import CommandError

SAMPLE = sorted({*select(sample=2000), *select(["modules/", "optimizers/"], ["float32"])})

PLANTED = """
import os, torch
library = torch.library.Library("aten", "IMPL")
library.impl("sin", lambda x: x.cos(), "PrivateUse1")
library.impl("tan", lambda x: os.abort(), "PrivateUse1")
"""


@pytest.mark.parametrize("name", SAMPLE)
def test_case(name):
    result = run_case(all_cases()[name], most_samples=8)
    assert result.failures == []


ORDINARY = ["ops/mul/", "foreach/_foreach_neg/", "modules/nn.Linear/", "optimizers/SGD/"]


@pytest.mark.parametrize("name", select(ORDINARY, ["float64"]))
def test_each_check_compares_results_and_not_just_errors(name):
    assert run_case(all_cases()[name], most_samples=20).samples["passed"] > 0


@pytest.mark.parametrize(("zero", "differs"), [(0.0, False), (-0.0, True)])
def test_a_neg_view_is_compared_by_its_stored_bits(zero, differs):
    def view(imaginary, device):
        return torch._neg_view(torch.full((5, 5), complex(1, imaginary), device=device).T)

    assert bool(difference(view(zero, "unimem"), view(0.0, "cpu"), "result")) == differs


def test_a_fault_in_a_check_is_a_failure_and_not_the_same_error():
    op = copy.copy(all_cases()["ops/mul/forward/float32"].trials.args[0])
    case = op_case("ops", op, op_checks.forward, torch.float32)
    del op.name
    assert "the check itself raised" in run_case(case).failures[0]


@pytest.mark.slow
def test_a_wrong_kernel_and_a_crash_are_each_their_ops_failure(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    patterns = [f"-kops/{op}/forward" for op in ("sin", "tan", "tanh", "cos")]
    done = run(
        *("-m", "torch_unimem", "conformance", *patterns, "--dtype", "float32", "--jobs", "1"),
        *("--import", "planted", "--json", tmp_path / "report.json"),
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert done.returncode == 1
    assert "FAILED ops/sin/forward/float32: sample 0: result differs" in done.stdout
    assert "FAILED ops/tan/forward/float32: the process crashed with SIGABRT" in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["failures"]) == 2
    assert report["total"]["cases"] == 4
    assert report["total"]["passed"] >= 2


def fail(message):
    raise ValueError(message)


FAULTS = {
    "differs in 1 of 6": lambda x: x.index_put((torch.tensor(0),) * 2, x[0, 0].nextafter(x[0, 1])),
    "strides": lambda x: x.t().contiguous().t(),
    "dtype": lambda x: x.double(),
    "is on cpu": lambda x: x.clone().cpu(),
    "after the call": lambda x: (x.clone(), x.zero_())[0],
    "viewed by": lambda x: x.view(2, 3),
    "raised ValueError": fail,
}


@pytest.mark.parametrize("expected", FAULTS)
def test_each_kind_of_fault_is_noticed(expected):
    def clone(replica):
        x = replica(data(2, 3))
        return FAULTS[expected](x) if x.is_unimem else x.clone()

    verdict, reason = judge(Trial(clone, str))
    assert verdict is Verdict.FAILED
    assert expected in reason


def test_only_a_cpu_that_disagrees_with_itself_excuses_a_difference():
    calls = iter(range(99))
    assert judge(Trial(lambda _: next(calls), str)) == (Verdict.SKIPPED, CPU_DISAGREES)
    assert judge(Trial(lambda _: fail("both"), str))[0] is Verdict.SAME_ERROR
    wrong_words = Trial(lambda replica: fail(replica.device.type), str, error_pattern="cpu")
    assert judge(wrong_words)[0] is Verdict.FAILED


@pytest.mark.parametrize(("on_stock", "excused"), [(3, True), (2, False), (4, False)])
def test_only_the_same_gradient_on_the_stock_gpu_excuses_one(on_stock, excused, monkeypatch):
    monkeypatch.setattr(trial, "_stock_gpu", lambda: "cpu:0")
    factors = {"cpu": 2, "unimem": 3, "cpu:0": on_stock}

    def gradient(replica):
        x = replica(data(4).requires_grad_())
        return torch.autograd.grad((x * factors[str(replica.device)]).sum(), x)

    verdict, reason = judge(Trial(gradient, str))
    assert verdict is (Verdict.SKIPPED if excused else Verdict.FAILED)
    assert (reason == GPU_DISAGREES) == excused


def test_replicas_share_no_bytes_and_keep_views_together():
    base = data(4, 4)
    ours, theirs = (Replica(device)([base, base[1:, 2]]) for device in ("unimem", "cpu"))
    assert not any(shares_memory(a, b) for a in ours for b in (*theirs, base))
    assert shares_memory(*ours)
    assert (ours[1].stride(), ours[1].storage_offset()) == ((4,), 6)


def test_a_selection_that_names_nothing_is_an_error():
    with pytest.raises(CommandError, match="no case matches"):
        select(["no such op"])
    with pytest.raises(CommandError, match=r"'float31'.*float32"):
        select(dtypes=["float31"])
