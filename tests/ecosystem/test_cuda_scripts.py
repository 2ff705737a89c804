"""Whole scripts for "cuda" run with no edit, and give what their copies for "cpu" give."""

import json
from pathlib import Path

import pytest
from helpers import U, run

SCRIPTS = sorted(Path(__file__).with_name("cuda_scripts").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_matches_the_cpu(script, tmp_path, monkeypatch):
    def printed(*command):
        done = run(*command)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_UNIMEM_RANDOM", "cpu")  # So that both draw the same numbers.
    Path("on_cpu.py").write_text(script.read_text().replace("cuda", "cpu"))
    *expected, _ = printed("on_cpu.py")
    assert printed("-m", "torch_unimem", "run", "--discrete", script) == [*expected, U]
