"""Runs the core tests under ASan and UBSan, and the pool, doors and queue under TSan. Linux."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "sanitize"
COMPILER = os.environ.get("CXX", "c++")
CORE = (
    "move lifetime autograd bridge layouts transfer_modes copy_on_write serialization sources "
    "stress statistics calls exports mapped_checkpoints addresses overwrites"
)
USE_AFTER_FREE = """
import ctypes, torch, torch_unimem
ctypes.memmove(ctypes.create_string_buffer(64), torch.ones(64, device="unimem").data_ptr(), 64)
"""


def build_races() -> Path:
    """Return the program that tests/support/races.cpp and the folders below the tensors make."""
    home = Path(torch.__file__).parent
    folders = [
        ROOT / "csrc" / name
        for name in ("base", "pool", "storage", "ordering", "mapping", "residency")
    ]
    sources = [
        *(path for f in folders for path in sorted(f.glob("*.cpp"))),
        ROOT / "csrc/engines/native_results.cpp",
        ROOT / "csrc/tensor/reach.cpp",
        ROOT / "tests/support/races.cpp",
    ]
    (WORK / "races.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", "-Wno-tsan", f"-I{ROOT / 'csrc'}"]
    flags += ["-DAT_PER_OPERATOR_HEADERS"]
    flags += [f"-isystem{home / 'include'}", f"-isystem{home / 'include/torch/csrc/api/include'}"]
    flags += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10", "-ltorch_cpu", "-lshm"]
    subprocess.run([COMPILER, "races.cpp", *flags, "-o", "races"], cwd=WORK, check=True)
    return WORK / "races"


def build_package() -> dict[str, str]:
    """Build a second copy of the package, and return the environment in which it loads."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "torch_unimem", WORK / "torch_unimem", ignore=ignored)
    environment = os.environ | {"SANITIZE": "1", "WERROR": "0"}
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", str(WORK)]
    subprocess.run(build, cwd=ROOT, env=environment, check=True)
    # ASan must load first, and needs the C++ runtime there to intercept exceptions.
    runtimes = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return environment | {
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONPATH": str(WORK),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=4",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def main() -> None:
    """Exit with an error at the first finding."""
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        races = pool.submit(build_races)
        environment = build_package()
    # TSan's fixed layout does not fit the address randomisation of newer kernels.
    subprocess.run(["setarch", platform.machine(), "-R", races.result()], check=True)

    options = {"cwd": WORK, "env": environment}
    planted = subprocess.run([sys.executable, "-c", USE_AFTER_FREE], capture_output=True, **options)
    if b"use-after-poison" not in planted.stderr:
        sys.exit(f"A read of a freed block went unnoticed.\n{planted.stderr.decode()}")
    tests = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in CORE.split()]
    pytest = [sys.executable, "-m", "pytest", "--numprocesses", "auto", "--capture=sys", "-q"]
    sys.exit(subprocess.run([*pytest, *tests, *sys.argv[1:]], **options).returncode)


if __name__ == "__main__":
    main()
