"""Compiles the extension against each release of torch, for a wheel that needs no compiler.

It installs each release in turn beside the Python that runs it, so give it one of its own.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A patch release may change torch's classes too.
RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")


def python(*arguments: object) -> None:
    """Run this Python in the checkout, or exit with its status."""
    if status := subprocess.call([sys.executable, *map(str, arguments)], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    """Fill the folder that setup.py takes as BINARIES."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("releases", nargs="*", default=RELEASES)
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    python("-m", "pip", "install", "--quiet", "setuptools>=77", "build", "ninja", "numpy")
    for release in options.releases:
        print(f"Compiling for torch {release}", flush=True)
        python("-m", "pip", "install", "--quiet", f"torch=={release}")
        with tempfile.TemporaryDirectory() as built:
            python("setup.py", "--quiet", "build_ext", "--build-lib", built)
            shutil.move(Path(built, "torch_unimem"), options.folder / release)
    # For any other torch, the wheel has its own source.
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", options.folder)


if __name__ == "__main__":
    main()
