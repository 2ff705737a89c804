"""Compiles the tests' C++ into shared libraries, which are kept until a source changes."""

import hashlib
import os
import subprocess
from pathlib import Path

import filelock
import torch

ROOT = Path(__file__).resolve().parent.parent
DOUBLES = ROOT / "tests" / "doubles"


def torch_flags():
    home = Path(torch.__file__).parent
    libraries = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home / 'lib'}"]
    return [f"-isystem{home / 'include'}", *libraries]


def library(name, sources, flags=(), headers=()):
    contents = [Path(path).read_text() for path in (*sources, *sorted(headers))]
    key = hashlib.sha256(repr([contents, flags, torch.__version__]).encode()).hexdigest()[:12]
    path = ROOT / "build" / "tests" / f"{name}-{key}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-Wall"]
            includes = [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'third_party'}"]
            subprocess.run([*compiler, *includes, *sources, *flags, "-o", path], check=True)
    return path


def other_machine(folder, files):
    """Return the variables under which the extension reads these files of /proc and /sys."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    preload = library("other-machine", [DOUBLES / "other_machine.cpp"], ["-ldl"])
    earlier = os.environ.get("LD_PRELOAD", "")
    return {"LD_PRELOAD": f"{earlier} {preload}".strip(), "OTHER_MACHINE": str(folder)}
