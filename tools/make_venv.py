"""Makes a venv whose Python has a wheel of the wanted torch, and keeps one that already has.

Usage: make_venv.py FOLDER TORCH [PYTHON]. It runs on any Python from 3.7, such as macOS's own.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ASK = (
    "import json, os, platform, sys; print(json.dumps({'version': sys.version_info[:2], "
    "'home': os.path.realpath(sys.base_prefix), 'system': [sys.platform, platform.machine()]}))"
)
HOMEBREW = "/opt/homebrew/bin"  # Not on the PATH until the user has put it there.


def minors_for(torch: str) -> range:
    """Return the minor versions of Python 3 that this release of torch has wheels for."""
    release = tuple(map(int, torch.split(".")[:2]))
    return range(11, 16) if release >= (2, 15) else range(10, 15)


def describe(python: str) -> dict[str, Any] | None:
    """Return what an interpreter says of itself, or None if it does not run."""
    try:
        done = subprocess.run([python, "-c", ASK], capture_output=True, check=True)
        return json.loads(done.stdout)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def flaw(found: dict[str, Any] | None, minors: range) -> str | None:
    """Return why an interpreter will not do, or None."""
    if found is None:
        return "does not run"
    if found["system"] == ["darwin", "x86_64"]:
        return "is built for Intel Macs"
    major, minor = found["version"]
    return None if major == 3 and minor in minors else f"is Python {major}.{minor}"


def choose(torch: str, named: str) -> str:
    """Return the first interpreter that will do, or exit and say how to get one."""
    minors = minors_for(torch)
    path = os.pathsep.join([os.environ.get("PATH", ""), HOMEBREW])
    names = [named] if named else ["python3", *(f"python3.{minor}" for minor in reversed(minors))]
    places = [shutil.which(name, path=path) or name for name in names]
    for python in places:
        if not flaw(describe(python), minors):
            return python
    sys.exit(
        f"torch {torch} needs Python 3.{minors[0]} to 3.{minors[-1]}, and {names[0]} "
        f"{flaw(describe(places[0]), minors)}. Install one, as with `brew install python@3.13` or "
        "`uv python install 3.13`, and run make again. `make PYTHON=/path/to/python` names one."
    )


def is_fit(folder: Path, torch: str, named: str) -> bool:
    """Return whether the venv is whole, and of a Python that will do and was asked for."""
    found = describe(str(folder / "bin" / "python"))
    if not found or flaw(found, minors_for(torch)) or not (folder / "bin" / "pip").exists():
        return False
    return not named or found == describe(choose(torch, named))


def main(folder: Path, torch: str, named: str = "") -> None:
    """Make the venv, unless it is fit."""
    if is_fit(folder, torch, named):
        return
    python = choose(torch, named)
    if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
        sys.exit(f"{folder} is no venv. Move it away, and run make again.")
    print(f"Making {folder} with {python}.", flush=True)
    sys.exit(subprocess.run([python, "-m", "venv", "--clear", str(folder)]).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
