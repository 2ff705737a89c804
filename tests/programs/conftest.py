"""Runs other people's programs on the CPU, on the cpu engine and on the simulated GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
REDIRECTED = ["-m", "torch_unimem", "run"]
LAUNCHERS = {
    "cpu": [],
    "cpu engine": REDIRECTED,
    "simulated GPU": ["-m", "simulated_gpu", "computing", "discrete", *REDIRECTED],
    "native moves": ["-m", "simulated_gpu", "computing", "coherent", *REDIRECTED],
}
LAST_LINES = {
    "cpu engine": r"\(redirected\).*, [1-9]\d* ops on the cpu engine",
    "simulated GPU": r"\(redirected\).* ops on the GPU",
    "native moves": r"\(native moves\).* copied$",
}


class Launcher:
    def __init__(self, where, folder):
        self.where, self.folder, self.on_cpu = where, folder, where == "cpu"

    def __call__(self, program, *arguments, uses_the_device=True, **variables):
        """Run a script or an installed command, and return all that it printed."""
        command = (
            Path(sys.executable).with_name(str(program)) if "." not in str(program) else program
        )
        done = subprocess.run(
            [sys.executable, *LAUNCHERS[self.where], command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ
            | {"PYTHONPATH": str(TESTS / "support"), "TORCH_UNIMEM_ENGINE": "cpu"}
            | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        (self.folder / "output.txt").write_text(done.stdout)
        assert done.returncode == 0, done.stdout[-4000:]
        if uses_the_device and not self.on_cpu:
            line = re.findall(r"^torch-unimem \((?!rank).+", done.stdout, re.M)[-1]
            print(line)
            assert re.search(LAST_LINES[self.where], line)
        return done.stdout


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture(params=["cpu engine", "simulated GPU", "native moves"])
def both(request, references, tmp_path_factory):
    """Return a function that gives what a driver finds on the device, and on the CPU."""

    def run(driver, *arguments):
        def on(where):
            return driver(Launcher(where, tmp_path_factory.mktemp("program")), *arguments)

        if (key := (driver, arguments)) not in references:
            references[key] = on("cpu")
        found = on(request.param)
        print(found, references[key])
        return found, references[key]

    return run
