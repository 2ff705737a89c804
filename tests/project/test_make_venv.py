"""How `make` finds a Python, among scripts that answer as other Pythons would."""

import json
import sys

import pytest
from helpers import ROOT, run

PYTHON = """#!/bin/sh
if [ "$1" = -c ]; then echo '{answer}'; exit; fi
PATH=/usr/bin:/bin
rm -rf "$4" && mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && touch "$4/bin/pip" "$4/pyvenv.cfg"
"""


@pytest.fixture
def install(tmp_path):
    def add(name, minor, system=("darwin", "arm64")):
        answer = json.dumps({"version": [3, minor], "home": name, "system": system})
        (tmp_path / name).write_text(PYTHON.format(answer=answer))
        (tmp_path / name).chmod(0o755)

    return add


@pytest.fixture
def make(tmp_path):
    def make_venv(torch="2.16.0", named=""):
        tool = ROOT / "tools" / "make_venv.py"
        return run(tool, tmp_path / "venv", torch, named, env={"PATH": str(tmp_path)})

    return make_venv


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it would find Homebrew's")


@pytest.mark.parametrize(
    ("minor", "system", "torch", "words"),
    [
        (9, ("darwin", "arm64"), "2.16.0", "3.11 to 3.15, and python3 is Python 3.9"),
        (15, ("linux", "x86_64"), "2.13.0", "3.10 to 3.14, and python3 is Python 3.15"),
        (12, ("darwin", "x86_64"), "2.16.0", "is built for Intel Macs"),
    ],
)
def test_an_unfit_python_is_named_and_the_next_run_recovers(
    minor, system, torch, words, install, make, tmp_path
):
    install("python3", minor, system)
    done = make(torch)
    assert (done.returncode, (tmp_path / "venv").exists()) == (1, False)
    assert words in done.stderr
    assert "brew install python@3.13" in done.stderr
    install("python3.13", 13)
    assert make(torch).stdout.endswith("python3.13.\n")
    assert make(torch).stdout == ""


def test_a_venv_is_remade_for_another_python_or_if_it_is_incomplete(install, make, tmp_path):
    install("python3", 10)
    install("python3.12", 12)
    assert make("2.13.0").stdout.endswith("python3.\n")
    assert make("2.13.0", "python3.12").stdout.endswith("python3.12.\n")
    assert make("2.13.0").stdout == ""
    (tmp_path / "venv" / "bin" / "pip").unlink()
    assert make("2.13.0").stdout.endswith("python3.\n")
    assert make("2.16.0").stdout.endswith("python3.12.\n")


def test_a_folder_that_is_no_venv_is_left_alone(install, make, tmp_path):
    install("python3", 12)
    (tmp_path / "venv" / "notes").mkdir(parents=True)
    assert "is no venv" in make().stderr
    assert (tmp_path / "venv" / "notes").exists()
