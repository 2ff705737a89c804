"""Compiles the tests' C++ into shared libraries, which are kept until a source changes."""

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock
import torch

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parents[1]
DOUBLES = SUPPORT / "doubles"
INCLUDES = ROOT / "csrc", ROOT / "third_party"


def torch_headers():
    include = Path(torch.__file__).parent / "include"
    return [f"-isystem{include}", f"-isystem{include / 'torch/csrc/api/include'}"]


def torch_flags():
    home = Path(torch.__file__).parent
    libraries = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home / 'lib'}"]
    return [*torch_headers(), *libraries]


def with_includes(paths, found):
    """Return the text of these files, and of every header of ours that they reach."""
    for path in map(Path, paths):
        if path not in found:
            found[path] = path.read_text()
            names = re.findall(r'^#include "(.+)"', found[path], re.M)
            places = (folder / name for name in names for folder in (path.parent, *INCLUDES))
            with_includes(filter(Path.exists, places), found)
    return list(found.values())


def library(name, sources, flags=()):
    contents = with_includes(sources, {})
    key = hashlib.sha256(repr([contents, flags, torch.__version__]).encode()).hexdigest()[:12]
    path = ROOT / "build" / "tests" / f"{name}-{key}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-Wall"]
            includes = [f"-I{folder}" for folder in INCLUDES]
            subprocess.run([*compiler, *includes, *sources, *flags, "-o", path], check=True)
    return path


def preloading(double):
    """Return the variable that puts this double in front of a process's libraries."""
    preload = library(double, [DOUBLES / f"{double}.cpp"], ["-ldl"])
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {preload}".strip()}


def other_machine(folder, files):
    """Return the variables under which the extension reads these files of /proc and /sys."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return preloading("other_machine") | {"OTHER_MACHINE": str(folder)}


@functools.cache
def extension(name):
    """Return one of the doubles, built and imported as a compiled extension of torch."""
    flags = [*torch_flags(), "-ltorch_python", f"-isystem{sysconfig.get_path('include')}"]
    flags += ["-fvisibility=hidden", "-DAT_PER_OPERATOR_HEADERS"]
    flags += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    path = library(f"{name}-{sys.implementation.cache_tag}", [DOUBLES / f"{name}.cpp"], flags)
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
