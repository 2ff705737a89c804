"""A visit to a GPU may be cut short at any time, and any of its steps may fail or hang."""

import importlib
import json
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from helpers import ROOT, run

SLOW = "import os, time; print(os.getpid()); time.sleep(600)"
KILLED = f"""
import pathlib, sys
from timed_steps import Run, Step

def step(code):
    return Step(lambda turn: dict(ok=turn.run([sys.executable, "-uc", code], dict()) == 0))

folder = pathlib.Path(sys.argv[1])
run = Run(folder / "report.json", folder, 600)
run.take_all(dict(first=step("pass"), second=step({SLOW!r}), third=step("pass")))
"""


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.setattr("timed_steps.GRACE_SECONDS", 0)
    return importlib.import_module("gpu_report")


@pytest.fixture
def step(tools):
    def make(code, **options):
        command = [sys.executable, "-uc", code]
        return tools.Step(lambda turn: {"ok": turn.run(command, {}) == 0}, **options)

    return make


@pytest.fixture
def take(tools, tmp_path):
    def take_all(seconds=600, **steps):
        tools.Run(tmp_path / "report.json", tmp_path, seconds).take_all(steps)
        return json.loads((tmp_path / "report.json").read_text())

    return take_all


def test_a_run_that_is_killed_in_its_second_step_leaves_the_first_and_the_log(tmp_path):
    log = tmp_path / "second.log"
    tool = subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT / "tools")
    while not (log.exists() and log.read_text().endswith("\n")):
        assert tool.poll() is None
        time.sleep(0.02)
    tool.send_signal(signal.SIGKILL)
    tool.wait()
    psutil.Process(int(log.read_text())).kill()
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["ok"], found["not_run"]) == (False, ["second", "third"])
    assert {name: part["ok"] for name, part in found["steps"].items()} == {"first": True}


def test_a_step_that_the_deadline_ends_has_not_run_and_has_not_failed(step, take):
    found = take(4, first=step("pass"), second=step(SLOW), third=step("pass"))
    assert (found["ok"], found["failed"], found["not_run"]) == (False, [], ["second", "third"])
    assert found["steps"]["second"]["timed_out"]
    assert not psutil.pid_exists(int(found["steps"]["second"]["output"].split()[0]))


def test_a_failure_from_before_the_deadline_counts(step, take):
    assert take(3, tests=step(f"print('FAILED test_one'); {SLOW}"))["failed"] == ["tests"]


def test_a_step_that_hangs_fails_or_raises_loses_no_other(tools, step, take):
    found = take(
        hangs=step(SLOW, seconds=0.2),
        fails=step("exit(1)"),
        raises=tools.Step(lambda turn: json.loads("{")),
        last=step("pass"),
    )
    assert (found["failed"], found["not_run"]) == (["hangs", "fails", "raises"], [])
    assert found["steps"]["last"]["ok"]


@pytest.mark.parametrize(("builds", "not_run"), [(True, []), (False, ["after"])])
def test_a_step_runs_beside_the_build_and_the_next_needs_it(builds, not_run, tools, step, take):
    asked = threading.Event()
    build = tools.Step(lambda _: {"ok": asked.wait(60) and builds}, 60, True, required=True)
    beside = tools.Step(lambda _: {"ok": not asked.set()}, beside_others=True)
    found = take(build=build, beside=beside, after=step("pass"))
    assert found["steps"]["build"]["ok"] == builds
    assert (found["steps"]["beside"]["ok"], found["not_run"]) == (True, not_run)


def test_on_hardware_a_script_finds_the_package_that_is_built_in_place(tools, take, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import importlib.util; print(importlib.util.find_spec('torch_unimem').origin)"
    )
    gpu = tools.visit("cuda")["counts"].work.__self__
    # -S hides an installed copy.
    found = take(find=tools.Step(lambda turn: {"ok": gpu.run(turn, "-S", script) == 0}))
    assert found["steps"]["find"]["output"].strip() == str(ROOT / "torch_unimem" / "__init__.py")


def test_after_a_failed_self_check_the_steps_use_the_engine_without_it(tools, take, monkeypatch):
    check = {"step": "index_add_", "failure": "it gave wrong values", "integrated": False}
    report = {"ok": True, "engines": {"cuda": {"usable": False, "self_check": check}}}
    monkeypatch.setattr(gpu := tools.Machine(), "command", lambda *_: report)
    code = "import os; print(*(os.getenv(f'TORCH_UNIMEM_{n}') for n in ('ENGINE', 'SELF_CHECK')))"
    later = tools.Step(lambda turn: {"ok": gpu.run(turn, "-c", code) == 0})
    found = take(info=tools.Step(gpu.info), later=later)
    assert found["failed"] == ["info"]
    assert "index_add_: it gave wrong values" in found["steps"]["info"]["headline"]
    assert found["steps"]["later"]["output"] == "cuda 0\n"


def test_tests_that_are_all_skipped_have_not_run(tools, take, tmp_path):
    (file := tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip()")
    found = take(tests=tools.Step(lambda turn: tools.Machine().tests(turn, file)))
    assert (found["failed"], found["not_run"]) == ([], ["tests"])


def test_a_question_that_crashes_hangs_or_raises_loses_no_other_answer():
    code = """
import json, os, time
from gpu_questions import ask
questions = [(lambda: os._exit(7), 60), (lambda: time.sleep(600), 0.1), (lambda: {}["key"], 60)]
print(json.dumps([ask(*given) for given in [*questions, (lambda: {"waits": True}, 60)]]))
"""
    done = run("-c", code, env={"PYTHONPATH": str(ROOT / "tools")})
    assert json.loads(done.stdout) == [
        {"no answer": "its process ended with status 7"},
        {"no answer": "none in 0 s"},
        {"no answer": "KeyError: 'key'"},
        {"waits": True},
    ]


def test_an_unknown_step_is_refused(tmp_path):
    done = run(ROOT / "tools/gpu_report.py", tmp_path / "report.json", "--only", "counts, haste")
    assert done.returncode == 2
    assert "no step 'haste'" in done.stderr
