"""A visit to a GPU may be cut short at any time."""

import json
import signal
import subprocess
import sys
import time

import psutil
from helpers import ROOT, run

STEPS = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import gpu_report

def step(code):
    return lambda turn: {"ok": turn.run([sys.executable, "-uc", code], {}, turn.log) == 0}

slow = "import os, time; print(os.getpid()); time.sleep(600)"
run = gpu_report.Run(pathlib.Path(sys.argv[2]), float(sys.argv[3]), is_simulated=True)
run.take_all({"first": step("pass"), "second": step(slow), "third": step("pass")})
"""


def test_a_run_that_is_killed_in_its_second_step_leaves_the_first_and_the_log(tmp_path):
    report, log = tmp_path / "report.json", tmp_path / "report-logs" / "second.log"
    tool = subprocess.Popen([sys.executable, "-c", STEPS, ROOT / "tools", report, "inf"])
    while not (log.exists() and log.read_text().endswith("\n")):
        assert tool.poll() is None
        time.sleep(0.02)
    tool.send_signal(signal.SIGKILL)
    tool.wait()
    psutil.Process(int(log.read_text())).kill()
    found = json.loads(report.read_text())
    assert (found["ok"], found["not_run"]) == (False, ["second", "third"])
    assert found["steps"] == {"first": {"ok": True}}


def test_the_deadline_ends_a_step_and_names_those_that_did_not_run(tmp_path):
    done = run("-c", STEPS, ROOT / "tools", tmp_path / "report.json", 5)
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["ok"], found["not_run"]) == (False, ["third"])
    assert found["steps"]["second"]["timed_out"]
    assert not psutil.pid_exists(int(found["steps"]["second"]["output"]))
    assert "The deadline came before: third" in done.stdout


def test_an_unknown_step_is_refused(tmp_path):
    done = run(ROOT / "tools/gpu_report.py", tmp_path / "report.json", "--only", "counts, speed")
    assert done.returncode == 2
    assert "no step 'speed'" in done.stderr
