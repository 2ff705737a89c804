"""Each way of installing, into a venv outside the checkout: `make test-install`."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import ROOT

TORCH = torch.__version__.partition("+")[0]


class Venv:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        # Without this, an isolated build takes the newest torch and its gigabytes of CUDA.
        (folder / "torch.txt").write_text(f"torch=={TORCH}")
        self.environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
        self.pip("install", "pip>=25.3")
        self.environment["PIP_BUILD_CONSTRAINT"] = str(folder / "torch.txt")

    def run(self, *command, check=True):
        options = {"cwd": self.folder, "env": self.environment, "capture_output": True}
        done = subprocess.run(list(map(str, command)), text=True, **options)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)

    def assert_runs_the_main_job(self):
        report = json.loads(self.run("torch-unimem", "bench", "--sizes", "1M", "--json").stdout)
        moves = report["suites"]["transfer"]["moves"]
        assert [move["same_pointer"] for move in moves if move["path"] == "unimem"] == [True, True]
        assert report["machine"]["torch"].partition("+")[0] == TORCH


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("with_torch"))
    venv.pip("install", f"torch=={TORCH}", "setuptools>=77", "ninja", "build")
    del venv.environment["PIP_BUILD_CONSTRAINT"]
    return venv


def test_from_a_git_url_into_an_empty_venv(clone, tmp_path):
    venv = Venv(tmp_path)
    venv.pip("install", f"git+file://{clone}")
    venv.assert_runs_the_main_job()


def test_beside_a_torch_that_stays_as_it_is_and_the_remedy_for_another(clone, with_torch):
    (record,) = with_torch.folder.glob("lib/*/site-packages/torch-*/RECORD")
    before = record.stat()
    with_torch.pip("install", "--no-build-isolation", clone)
    with_torch.assert_runs_the_main_job()

    (module,) = with_torch.folder.glob("lib/*/site-packages/torch_unimem/_C*.so")
    module.write_bytes(b"Built for torch==2.0.0;")
    error = with_torch.run("python", "-c", "import torch_unimem", check=False).stderr
    with_torch.run(
        "sh", "-c", next(line for line in error.splitlines() if "--force-reinstall" in line)
    )
    with_torch.assert_runs_the_main_job()
    assert record.stat().st_mtime_ns == before.st_mtime_ns


def test_a_wheel_built_from_the_sdist(clone, with_torch, tmp_path):
    with_torch.run("python", "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = next(name for name in archive.namelist() if name.endswith("METADATA"))
        assert f"Requires-Dist: torch=={TORCH}\n" in archive.read(metadata).decode()
        assert {"torch_unimem/py.typed", "torch_unimem/_C.pyi"} <= set(archive.namelist())
    venv = Venv(tmp_path / "venv")
    venv.pip("install", wheel)
    venv.assert_runs_the_main_job()

    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    with_torch.pip("install", "--no-build-isolation", "--force-reinstall", "--no-deps", sdist)
    with_torch.pip("install", "--no-build-isolation", "numpy", "psutil", "rich", "wrapt")
    with_torch.assert_runs_the_main_job()


def test_the_wheel_needs_no_compiler_and_follows_a_change_of_torch(clone, tmp_path):
    """WHEEL names one that `make wheel` has built, which saves building it here."""
    other = "2.11.0" if TORCH != "2.11.0" else "2.13.0"
    if not (wheel := os.environ.get("WHEEL")):
        subprocess.run(["make", "wheel", f"RELEASES={TORCH} {other}"], cwd=clone, check=True)
        (wheel,) = clone.glob("dist/*.whl")
    venv = Venv(tmp_path)
    with_a_compiler, venv.environment["PATH"] = venv.environment["PATH"], str(tmp_path / "bin")
    venv.pip("install", wheel, f"torch=={other}")
    first_program = re.search(r"```python\n(.+?)```", (ROOT / "README.md").read_text(), re.S)[1]
    venv.run("python", "-c", first_program)
    venv.pip("install", f"torch=={TORCH}")
    venv.run("python", "-c", first_program)

    (binary,) = tmp_path.glob(f"lib/*/site-packages/torch_unimem/_binaries/{TORCH}")
    binary.rename(binary.with_name("2.0.0"))
    error = venv.run("python", "-c", "import torch_unimem", check=False).stderr
    assert f"and not for {TORCH}." in error
    venv.environment["PATH"] = with_a_compiler
    del venv.environment["PIP_BUILD_CONSTRAINT"]
    venv.run("sh", "-c", error.splitlines()[-1])
    venv.assert_runs_the_main_job()
