"""Runs other people's programs on the CPU, on the cpu engine and on the simulated GPU."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
REDIRECTED = ["-m", "torch_unimem", "run"]
LAUNCHERS = {
    "cpu": [],
    "cpu engine": REDIRECTED,
    "simulated GPU": ["-m", "simulated_gpu", "computing", "discrete", *REDIRECTED],
    "stock GPU": ["-m", "simulated_gpu", "computing", "coherent"],
    "native moves": ["-m", "simulated_gpu", "computing", "coherent", *REDIRECTED],
}
LAST_LINES = {
    "cpu engine": r"\(redirected\).*, [1-9]\d* ops on the cpu engine",
    "simulated GPU": r"\(redirected\).* ops on the GPU",
    "native moves": r"\(native moves\).* copied$",
}


class Launcher:
    def __init__(self, where, folder, mode="computing"):
        self.where, self.folder, self.on_cpu = where, folder, where == "cpu"
        self.is_simulated = "simulated_gpu" in LAUNCHERS[where]
        self.words = [mode if word == "computing" else word for word in LAUNCHERS[where]]

    def kernels(self):
        """A native move's deferred copy is a kernel, as is a memcpy within the GPU beside one."""
        lines = (self.folder / "kernels.jsonl").read_text().splitlines()
        launches = sum((Counter(json.loads(line)) for line in lines), Counter())
        return {n: count for n, count in launches.items() if not re.search("Memcpy|direct_copy", n)}

    def __call__(self, program, *arguments, uses_the_device=True, **variables):
        """Run a script or an installed command, and return all that it printed."""
        command = (
            Path(sys.executable).with_name(str(program)) if "." not in str(program) else program
        )
        done = subprocess.run(
            [sys.executable, *self.words, command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ
            | {"PYTHONPATH": str(TESTS / "support"), "TORCH_UNIMEM_ENGINE": "cpu"}
            | {"USE_HUB_KERNELS": "0"}
            # Only a cold compiler launches kernels to tune them.
            | {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": str(int(self.is_simulated))}
            | {"SIMULATED_GPU_KERNEL_LOG": str(self.folder / "kernels.jsonl")}
            | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        (self.folder / "output.txt").write_text(done.stdout)
        assert done.returncode == 0, done.stdout[-4000:]
        if uses_the_device and self.where in LAST_LINES:
            line = re.findall(r"^torch-unimem \((?!rank).+", done.stdout, re.M)[-1]
            print(line)
            assert re.search(LAST_LINES[self.where], line)
        return done.stdout


@pytest.fixture(scope="session")
def references():
    return {}


@pytest.fixture(scope="session")
def self_checked(tmp_path_factory):
    """The self-check runs once after a build, and its kernels would count as a program's."""
    folder = tmp_path_factory.mktemp("first")
    (folder / "move.py").write_text("import torch; torch.ones(2**20).cuda()")
    Launcher("native moves", folder)("move.py")


@pytest.fixture
def launcher(tmp_path_factory):
    return lambda where, *mode: Launcher(where, tmp_path_factory.mktemp("program"), *mode)


@pytest.fixture(params=["cpu engine", "simulated GPU", "native moves"])
def both(request, references, launcher):
    """Return a function that gives what a driver finds on the device, and its reference."""

    def run(driver, *arguments, gpu_mode="computing"):
        def on(where, *mode):
            made = launcher(where, *mode)
            return driver(made, *arguments), made

        if request.param == "native moves":
            request.getfixturevalue("self_checked")
            (found, ours), (expected, stock) = (
                on(where, gpu_mode) for where in ("native moves", "stock GPU")
            )
            assert ours.kernels() == stock.kernels() != {}
            return found, expected
        if (key := (driver, arguments)) not in references:
            references[key] = on("cpu")[0]
        found = on(request.param, gpu_mode)[0]
        print(found, references[key])
        return found, references[key]

    return run
