"""Compiles and links the extension for arm64 macOS, with zig, against the real torch wheel.

The result carries zig's C++ runtime, so it is a check and cannot be shipped. An argument
names another release of torch than the installed one.
"""

import os
import subprocess
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

ROOT = Path(__file__).resolve().parent.parent
TORCH = sys.argv[1] if sys.argv[1:] else version("torch").partition("+")[0]
WORK = ROOT / "build" / f"macos-{TORCH}"
ZIG = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0"]
UNRESOLVED = (0, 0xFE)  # The library ordinals of a symbol that no linked library has.


def fetch_torch() -> Path:
    """Return the folder of the unpacked macOS wheel."""
    if not (WORK / "torch").exists():
        options = ["--no-deps", "--only-binary=:all:", "--platform", "macosx_14_0_arm64"]
        download = ["pip", "download", "--quiet", *options, "--dest", WORK, f"torch=={TORCH}"]
        subprocess.run([sys.executable, "-m", *map(str, download)], check=True)
        with zipfile.ZipFile(next(WORK.glob("torch-*.whl"))) as wheel:
            wheel.extractall(WORK)
    return WORK / "torch"


def compile_folder(sources: list[Path], torch: Path) -> Path:
    """Compile sources as one file, as setup.py does, and return the object file."""
    source = WORK / "-".join(sources[0].relative_to(ROOT).parts)
    source.write_text("".join(f'#include "{path}"\n' for path in sources))
    target = source.with_suffix(".o")
    flags = ["-std=c++20", "-O0", "-g0", "-fno-sanitize=undefined", "-fPIC", "-Werror"]
    flags += ["-Wall", "-Wextra", "-Wsign-compare", "-Wunreachable-code"]  # The last are Python's.
    flags += [
        "-DAT_PER_OPERATOR_HEADERS",
        "-DUSE_DISTRIBUTED",
        f"-I{ROOT / 'csrc'}",
        f"-I{ROOT / 'third_party'}",
    ]
    flags += [f'-DUNIMEM_BUILT_FOR="{TORCH}"']
    system = [torch / "include", torch / "include/torch/csrc/api/include"]
    flags += [f"-isystem{path}" for path in (*system, sysconfig.get_path("include"))]
    subprocess.run([*ZIG, *flags, "-c", str(source), "-o", str(target)], check=True)
    return target


def unresolved(module: Path) -> list[str]:
    """Return the symbols left for the loader to find, apart from Python's own."""
    image = MachO(str(module))
    names = [
        n.decode() for s, n in SymbolTable(image).undefsyms if s.n_desc >> 8 & 0xFF in UNRESOLVED
    ]
    assert names, "Python's symbols should be among them"
    return [name for name in names if not name.startswith(("_Py", "__Py"))]


def main() -> None:
    """Exit with an error if a file does not compile or a symbol is missing."""
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(ROOT / "build" / "zig"))
    torch = fetch_torch()
    units = [sorted(folder.rglob("*.cpp")) for folder in ROOT.glob("csrc/*/") if folder.is_dir()]
    units += [[source] for source in ROOT.glob("third_party/*.cpp")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda unit: compile_folder(unit, torch), units))
    module = WORK / "_C.so"
    libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10", "-ltorch_python", "-lshm"]
    link = ["-shared", "-w", *objects, *libraries, "-Wl,-undefined,dynamic_lookup", "-o", module]
    subprocess.run([*ZIG, *map(str, link)], check=True)
    if missing := unresolved(module):
        sys.exit(f"torch {TORCH} for macOS lacks: {', '.join(missing)}")
    print(f"{sum(map(len, units))} files compile and link for arm64 macOS against torch {TORCH}.")


if __name__ == "__main__":
    main()
