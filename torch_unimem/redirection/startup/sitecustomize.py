"""Python runs this at its start, in a redirected process. It redirects when torch is imported.

That is late enough for a script to set its environment first.
"""

import atexit
import contextlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
from collections import Counter
from pathlib import Path
from typing import Any

HERE = os.path.dirname(__file__)


def _load(name: str) -> dict[str, Any]:
    """Load a module of the package by its path, since importing the package would import torch."""
    return runpy.run_path(os.path.join(HERE, os.pardir, os.pardir, f"{name}.py"))


def _print_line(totals: Counter[str], rank: str = "") -> None:
    size = _load("units")["format_bytes"]
    parts = [f"{size(totals['retagged_bytes'])} not copied"]
    parts += [f"{size(totals['copied_bytes'])} copied"]
    if totals["launches"] or totals["fallbacks"]:
        parts += [f"{totals['launches']} ops on the GPU", f"{totals['fallbacks']} ops on the CPU"]
    else:
        parts += [f"{totals['cpu_ops']} ops on the cpu engine"]
    if totals["uploaded_bytes"] or totals["downloaded_bytes"]:
        parts += [f"{size(totals[f'{way}_bytes'])} {way}" for way in ("uploaded", "downloaded")]
    print(f"torch-unimem{rank}: {', '.join(parts)}", file=sys.stderr)


def _sum_up(process: int, reporter: int, file: Path, is_a_rank: bool) -> None:
    """The process that the user started prints the sum of all, and each of its ranks its own."""
    if os.getpid() != process:
        return
    redirection = sys.modules.get("torch_unimem.redirection")
    totals = Counter(redirection.totals() if redirection else {})
    if process == reporter:
        with contextlib.suppress(FileNotFoundError):
            for line in file.read_text().splitlines():
                totals.update(json.loads(line))
            file.unlink()
        _print_line(totals)
    elif totals.total():
        if is_a_rank:
            _print_line(totals, f" (rank {os.environ['RANK']})")
        with contextlib.suppress(OSError):
            os.kill(reporter, 0)  # Once that has ended, nothing would remove the file.
            with file.open("a") as lines:
                lines.write(json.dumps(totals) + "\n")


def _run_the_one_that_this_hides() -> None:
    path = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if os.environ.get("TORCH_UNIMEM_REDIRECT"):
    _load("after_import")["after_import"](
        "torch", lambda _: importlib.import_module("torch_unimem")
    )
    if _reporter := int(os.environ.get("TORCH_UNIMEM_REDIRECT_REPORTER", 0)):
        _file = Path(os.environ["TORCH_UNIMEM_REDIRECT_TOTALS"])
        _is_a_rank = os.getppid() == _reporter and "RANK" in os.environ
        atexit.register(_sum_up, os.getpid(), _reporter, _file, _is_a_rank)
_run_the_one_that_this_hides()
