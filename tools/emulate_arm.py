"""Cross-builds the extension for Arm, and runs the core tests under qemu at each page size.

It needs Debian or Ubuntu on x86-64. Arguments go to pytest. Emulation shows faults of the build and
of page sizes, but not those of Arm's weaker memory order.
"""

import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = version("torch").partition("+")[0]
WORK = ROOT / "build" / f"arm-{TORCH}"
SYSTEM, SITE, PACKAGE = WORK / "system", WORK / "site", WORK / "package"
QEMU, COMPILER = "qemu-aarch64-static", "aarch64-linux-gnu-g++"
PAGES = (4096, 16384, 65536)
CORE = "move pool pages transfer_modes copy_on_write"
# qemu drops madvise, and page faults are those of the host's 4 KiB pages.
LEFT_OUT = "transparent_huge or policy_that_it_satisfies or faults_nothing"
# torch's cpuinfo reads these, and qemu looks for a file in SYSTEM first. This is a Neoverse N1.
PROCESSOR = (
    "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    "CPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n"
)
MIDR = "0x00000000413fd0c1\n"


def run(*command: object, cwd: Path = WORK) -> None:
    """Run a command, and exit if it fails."""
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def write(path: Path, text: str) -> None:
    """Write a file, and make its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fetch_system() -> None:
    """Unpack the distribution's Python for arm64, with all that it needs."""
    write(WORK / "apt/status", "")
    for folder in ("lists", "archives"):
        (WORK / "apt" / folder / "partial").mkdir(parents=True, exist_ok=True)
    apt = ["apt-get", "-qq", "-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    apt += [f"-oDir::State={WORK}/apt", f"-oDir::State::status={WORK}/apt/status"]
    apt += [f"-oDir::Cache={WORK}/apt", "-oDebug::NoLocking=1"]
    run(*apt, "update")
    packages = ["python3", "libpython3-dev", "libstdc++6"]
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    for package in (WORK / "apt/archives").glob("*.deb"):
        run("dpkg", "--extract", package, SYSTEM)
    for number in range(os.cpu_count() or 1):
        write(SYSTEM / f"sys/devices/system/cpu/cpu{number}/regs/identification/midr_el1", MIDR)
    write(SYSTEM / "proc/cpuinfo", "".join(map(PROCESSOR.format, range(os.cpu_count() or 1))))


def fetch_wheels(python: str) -> None:
    """Install torch for Arm, and what the tests import."""
    tags = ["manylinux2014_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 36))]
    options = ["--quiet", "--upgrade", "--only-binary=:all:", "--target", SITE]
    options += ["--python-version", python, *(f"--platform={tag}" for tag in tags)]
    wanted = [f"torch=={TORCH}", "hypothesis", "numpy", "psutil", "pytest", "rich", "wrapt"]
    run(sys.executable, "-m", "pip", "install", *options, *wanted)


def build(python: str) -> None:
    """Make a copy of the package, with the extension for Arm."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.rmtree(PACKAGE, ignore_errors=True)
    shutil.copytree(ROOT / "torch_unimem", PACKAGE / "torch_unimem", ignore=ignored)
    torch = SITE / "torch"
    folders = [torch / "include", torch / "include/torch/csrc/api/include"]
    flags = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror"]
    flags += ["-DAT_PER_OPERATOR_HEADERS", "-DUSE_DISTRIBUTED", f'-DUNIMEM_BUILT_FOR="{TORCH}"']
    flags += [f"-isystem{folder}" for folder in (*folders, SYSTEM / f"usr/include/python{python}")]
    flags += [f"-idirafter{SYSTEM}/usr/include", f"-I{ROOT}/csrc", f"-I{ROOT}/third_party"]
    sources = sorted(ROOT.glob("csrc/**/*.cpp"))
    units = [WORK / "first.cpp", WORK / "second.cpp"]
    for unit, part in zip(units, (sources[::2], sources[1::2]), strict=True):
        write(unit, "".join(f'#include "{source}"\n' for source in part))
    units += [*ROOT.glob("third_party/*.cpp"), ROOT / "tests/support/doubles/qemu_mincore.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda unit: run(COMPILER, *flags, "-c", unit), units))
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python", "-lshm"]
    objects = [f"{unit.stem}.o" for unit in units]
    run(
        COMPILER,
        "-shared",
        "-Wl,--wrap=mincore",
        *objects,
        *libraries,
        "-o",
        PACKAGE / "torch_unimem/_C.so",
    )


def passes(page: int) -> bool:
    """Run the tests with a script for `sys.executable`, so that their children are emulated too."""
    script = WORK / f"python-{page}"
    qemu = [QEMU, "-L", SYSTEM, "-cpu", "neoverse-n1", "-p", page, "-0", script]
    variables = f"PYTHONDONTWRITEBYTECODE= PYTHONHOME={shlex.quote(f'{SYSTEM}/usr')} "
    variables += f"PYTHONPATH={shlex.quote(f'{PACKAGE}:{SITE}')}"
    command = shlex.join(map(str, [*qemu, SYSTEM / "usr/bin/python3"]))
    write(script, f'#!/bin/sh\n{variables} exec {command} "$@"\n')
    script.chmod(0o755)
    run(script, "-c", f"import mmap; assert mmap.PAGESIZE == {page}")
    tests = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in CORE.split()]
    pytest = [script, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    pytest += ["-k", f"not ({LEFT_OUT})", *sys.argv[1:]]
    done = subprocess.run(pytest, cwd=WORK, capture_output=True, text=True)
    print(f"Pages of {page // 1024} KiB:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> None:
    """Exit with an error unless the tests pass at every page size."""
    if not all(map(shutil.which, (QEMU, COMPILER, "apt-get"))):
        sys.exit("First run: sudo apt-get install qemu-user-static g++-aarch64-linux-gnu")
    if not (SYSTEM / "proc/cpuinfo").exists():
        fetch_system()
    python = (SYSTEM / "usr/bin/python3").readlink().name.removeprefix("python")
    if not (SITE / "torch").exists():
        fetch_wheels(python)
    build(python)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(passes, PAGES))))


if __name__ == "__main__":
    main()
