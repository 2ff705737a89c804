"""Builds the C++ extension. The package's metadata is in pyproject.toml."""

import os
import shutil
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

ROOT = Path(__file__).resolve().parent
TORCH = torch.__version__.partition("+")[0]
OLDEST_TORCH = (2, 11)  # A newer one than pyproject.toml names is untested, but may be tried.
SANITIZE = os.environ.get("SANITIZE") == "1"
UNITY = os.environ.get("UNITY") != "0"
# The folder that tools/build_binaries.py has filled. The wheel takes those and compiles nothing.
BINARIES = os.environ.get("BINARIES")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
SOURCES = [ROOT / "csrc", ROOT / "third_party"]


# csrc is compiled as two files, so that torch's headers are parsed twice and not fifty times, and
# the path of an op is inlined. These folders make one, and all others the other. UNITY=0 checks
# that each file would compile alone.
FRONT = ("move", "ops", "runtime", "bindings")


def files(pattern: str) -> list[str]:
    """Return the C++ files that match `pattern`, relative to this folder as setuptools wants."""
    return sorted(str(p.relative_to(ROOT)) for folder in SOURCES for p in folder.rglob(pattern))


def compile_flags() -> list[str]:
    """Return the compiler's flags. WERROR=1 makes warnings in our own code errors."""
    flags = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"]
    flags += ["-fvisibility-inlines-hidden"]  # Calls of torch's inline functions are then direct.
    flags += ["-DAT_PER_OPERATOR_HEADERS"]  # Keeps ATen's headers narrow and the build short.
    flags += [f"-isystem{path}" for path in include_paths()]
    flags += [f'-DUNIMEM_BUILT_FOR="{torch.__version__}"']
    # ninja does not watch system headers, and a patched torch keeps its version. A new flag makes
    # it compile again.
    libraries = Path(torch.__file__).parent.glob("lib/*torch_cpu.*")
    flags += [f"-DUNIMEM_TORCH_STAMP={path.stat().st_mtime_ns}" for path in libraries]
    if SANITIZE:
        flags += [*SANITIZERS, "-O1", "-g1", "-fno-omit-frame-pointer", "-DUNIMEM_SANITIZE"]
        flags.append("-fno-inline")  # A flattened function, once instrumented, compiles for long.
    if sys.platform == "linux":
        flags.append("-fno-plt")  # An op makes dozens of calls into torch's libraries.
    if not UNITY:
        flags.append("-O0")
    if torch.distributed.is_available():
        flags.append("-DUSE_DISTRIBUTED")
    if torch.xpu._is_compiled():
        flags += ["-DUSE_XPU"]  # It moves a field of DispatchStub that we write.
    if os.environ.get("WERROR") == "1":
        flags.append("-Werror")
    return flags


def units() -> dict[str, list[Path]]:
    """Return the files of csrc that each translation unit includes."""
    ours = [Path(name).relative_to("csrc") for name in files("*.*") if name.startswith("csrc")]
    sources = [path for path in ours if path.suffix == ".cpp"]
    if UNITY:
        front = [path for path in sources if path.parts[0] in FRONT]
        return {"core": [path for path in sources if path not in front], "front": front}
    # A source file starts with its own header, so only the other headers need a unit.
    alone = [p for p in ours if p.suffix == ".h" and p.with_suffix(".cpp") not in sources]
    return {"-".join(path.parts): [path] for path in sources + alone}


class Build(BuildExtension):
    """Keeps object files between builds, in a folder for each Python and torch."""

    def finalize_options(self) -> None:
        """Point every kind of build, editable ones included, at that folder."""
        super().finalize_options()
        name = f"{sys.implementation.cache_tag}-{torch.__version__}" + "-sanitize" * SANITIZE
        self.build_temp = str(ROOT / "build" / (name if UNITY else f"{name}-apart"))
        self.force = True  # ninja knows better than setuptools what is out of date.

    def run(self) -> None:
        """Compile, or take the binaries that there are."""
        if BINARIES:
            shutil.copytree(BINARIES, Path(self.build_lib, "torch_unimem", "_binaries"))
        else:
            super().run()

    def build_extension(self, extension: Extension) -> None:
        """Replace the sources in csrc by the units that include them."""
        original = extension.sources
        extension.sources = [name for name in original if not name.startswith("csrc")]
        for unit, members in units().items():
            text = "".join(f'#include "{member}"\n' for member in members)
            path = Path(self.build_temp, f"{unit}.cpp")
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            extension.sources.insert(0, os.path.relpath(path))
        super().build_extension(extension)
        extension.sources = original


if tuple(map(int, TORCH.split(".")[:2])) < OLDEST_TORCH:
    oldest = ".".join(map(str, OLDEST_TORCH))
    sys.exit(f"torch {TORCH} is too old for torch_unimem. Run: pip install 'torch>={oldest}'")
os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))
setup(
    install_requires=[
        # A binary works only with the torch that it was built against.
        "torch>=2.11,<2.17" if BINARIES else f"torch=={TORCH}",
        "numpy",
        "nvidia-ml-py; sys_platform == 'linux'",
        "psutil",
        "rich",
        "wrapt",
    ],
    ext_modules=[
        CppExtension(
            "torch_unimem._C",
            sources=files("*.cpp"),
            depends=files("*.h"),
            include_dirs=[str(folder) for folder in SOURCES],
            libraries=["shm"],
            extra_compile_args=compile_flags(),
            extra_link_args=SANITIZERS * SANITIZE,
        )
    ],
    cmdclass={"build_ext": Build},
)
