"""Choosing an engine, lend(), and the rest of the tests again on an engine that is late."""

import json
import sys

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run, run_script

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
    return run("-m", *arguments, env={"PYTHONPATH": str(TESTS), **environment})


def pytest_on_late_engine(*arguments, **environment):
    options = ["-q", "-p", "late_engine", "-p", "no:cacheprovider"]
    return on_late_engine("pytest", *options, *arguments, **environment)


def conformance_on_late_engine(*arguments, **environment):
    options = ["--import", "late_engine", "--jobs", "1", "--most-samples", "3", "--json"]
    done = on_late_engine("torch_unimem", "conformance", *arguments, *options, **environment)
    return json.loads(done.stdout)


@linux_only
@pytest.mark.parametrize("kind", ["buffers", "refusing"])
def test_ordering_lifetimes_and_autograd_hold_on_a_late_engine(kind):
    files = [
        "gpu/test_ordering.py",
        "on_late_engine/staging.py",
        "test_lifetime.py",
        "test_autograd.py",
    ]
    files = files[:2] if kind == "refusing" else files
    done = pytest_on_late_engine(*(TESTS / name for name in files), LATE_ENGINE=kind)
    assert done.returncode == 0, done.stdout + done.stderr


@linux_only
def test_the_conformance_sample_passes_on_a_late_engine():
    report = conformance_on_late_engine("--sample", "800")
    assert (report["failures"], report["ok"]) == ({}, True)
    assert report["total"]["passed"] > 1500


CHOOSE = """
    from torch_unimem.engines import choice, verdicts
    checks, ask = [], verdicts._ask_child
    verdicts._ask_child = lambda name: checks.append(name) or ask(name)
    torch.unimem.set_flags(engine="auto")
    assert not checks
    with torch.unimem.audit() as report:
        torch.ones(2**20, device="unimem").sum().item()
    try:
        forced = torch.unimem.set_flags(engine="cuda")
    except RuntimeError as error:
        forced = str(error)
    print(json.dumps([report.launches > 0, len(checks), choice.why_not_automatic("cuda"), forced]))
"""


@pytest.fixture
def choose(tmp_path):
    """Run CHOOSE in a process tree in which the late engine is the GPU."""
    (tmp_path / "sitecustomize.py").write_text("import late_engine")
    common = {"PYTHONPATH": f"{tmp_path}:{TESTS}", "XDG_CACHE_HOME": str(tmp_path)}
    return lambda **more: run_script(CHOOSE, common | {"TORCH_UNIMEM_ENGINE": "cpu"} | more)


@linux_only
def test_auto_takes_a_unified_gpu_and_checks_it_once_for_each_driver(choose):
    assert choose() == [True, 1, None, None]
    assert choose() == [True, 0, None, None]
    assert choose(LATE_ENGINE_DRIVER="2") == [True, 1, None, None]


@linux_only
def test_auto_passes_over_a_discrete_gpu_which_can_still_be_named(choose):
    used, _, why, forced = choose(LATE_ENGINE_DISCRETE="1")
    assert (used, forced) == (False, None)
    assert "no coherent link" in why


@linux_only
def test_a_gpu_that_loses_atomic_adds_is_never_used(choose):
    used, _, why, forced = choose(LATE_ENGINE_LOSES="aten::index_add_")
    assert not used
    assert "index_add_ gave wrong values" in why
    assert "failed its self-check" in forced
