"""Absent engines, lend(), and the rest of the tests again on an engine that is late."""

import json
import sys

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run

from torch_unimem import get_flags, lend, set_flags, shares_memory
from torch_unimem.engines.gpus import GPUS

TESTS = ROOT / "tests"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")


@pytest.mark.parametrize("name", [name for name, gpu in GPUS.items() if gpu.missing()])
def test_naming_an_absent_engine_says_what_is_missing_and_changes_nothing(name):
    before = get_flags()
    with pytest.raises(RuntimeError, match=f"{name} engine is absent: .*{GPUS[name].toolkit}"):
        set_flags(transfer="copy", engine=name)
    assert get_flags() == before


def test_lend_gives_cpu_aliases_on_the_cpu_engine():
    u = data(4, 4).to(U).requires_grad_()
    with lend(u.t(), u[1], engine="cpu") as (a, b):
        assert (a.device.type, a.stride(), a.requires_grad) == ("cpu", (1, 4), False)
        assert shares_memory(a, b)
        a.mul_(2)
    assert_same(u, data(4, 4) * 2)


@pytest.mark.parametrize(
    ("tensor", "engine", "error", "message"),
    [
        (torch.ones(2), None, TypeError, "takes unimem tensors"),
        ([torch.ones(2)], None, TypeError, "not list"),
        (torch.ones(2).to_sparse().to(U), None, TypeError, "dense"),
        (torch.ones(2, device=U), "gpu", ValueError, "'auto', 'cpu', 'mps'"),
    ],
)
def test_lend_refuses_bad_input(tensor, engine, error, message):
    with pytest.raises(error, match=message), lend(tensor, engine=engine):
        pass


def on_late_engine(*arguments, **environment):
    return run(
        "-m",
        *arguments,
        env={"PYTHONPATH": str(TESTS / "support"), "TORCH_UNIMEM_ENGINE": ""} | environment,
    )


def pytest_on_late_engine(*arguments, **environment):
    options = ["-q", "-p", "late_engine", "-p", "no:cacheprovider"]
    return on_late_engine("pytest", *options, *arguments, **environment)


def conformance_on_late_engine(*arguments, **environment):
    options = ["--import", "late_engine", "--jobs", "1", "--most-samples", "3", "--json"]
    done = on_late_engine("torch_unimem", "conformance", *arguments, *options, **environment)
    return json.loads(done.stdout)


@linux_only
@pytest.mark.parametrize("kind", ["buffers", "refusing"])
@pytest.mark.slow
def test_ordering_lifetimes_and_autograd_hold_on_a_late_engine(kind):
    files = [
        "gpu/test_ordering.py",
        "engines/staging_on_late_engine.py",
        "moves/test_lifetime.py",
        "moves/test_autograd.py",
    ]
    files = files[:2] if kind == "refusing" else files
    # No GPU's tensor can be retagged, as this engine's can. The simulated GPU runs that test.
    chosen = ["-k", "not (keeps_or_moves and unimem])"]
    done = pytest_on_late_engine(*(TESTS / name for name in files), *chosen, LATE_ENGINE=kind)
    assert done.returncode == 0, done.stdout + done.stderr


@linux_only
@pytest.mark.slow
def test_the_conformance_sample_passes_on_a_late_engine():
    report = conformance_on_late_engine("--sample", "800")
    assert (report["failures"], report["ok"]) == ({}, True)
    assert report["total"]["passed"] > 1500
