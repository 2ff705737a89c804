"""Python runs this at its start, in a redirected process. It redirects when torch is imported.

That is late enough for a script to set its environment first.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

HERE = os.path.dirname(__file__)
_taken: Counter[str] = Counter()


def _print_line(totals: Counter[str], rank: str = "") -> None:
    # By its path, since importing the package would import torch.
    size = runpy.run_path(os.path.join(HERE, "../../_base/units.py"))["format_bytes"]
    parts = [f"{size(totals['retagged_bytes'])} not copied"]
    parts += [f"{size(totals['copied_bytes'])} copied"]
    if totals["launches"] or totals["fallbacks"]:
        parts += [f"{totals['launches']} ops on the GPU", f"{totals['fallbacks']} ops on the CPU"]
    else:
        parts += [f"{totals['cpu_ops']} ops on the cpu engine"]
    if totals["uploaded_bytes"] or totals["downloaded_bytes"]:
        parts += [f"{size(totals[f'{way}_bytes'])} {way}" for way in ("uploaded", "downloaded")]
    print(f"torch-unimem{rank}: {', '.join(parts)}", file=sys.stderr)


def _take_totals() -> Counter[str]:
    """Return the counts that have not been taken, here or by the parent before a fork."""
    redirection = sys.modules.get("torch_unimem.redirection")
    totals = Counter(redirection.totals() if redirection else {}) - _taken
    _taken.update(totals)
    return totals


def _sum_up(reporter: int, file: Path, rank: int | None) -> None:
    """The process that the user started prints the sum of all, and each of its ranks its own."""
    process, totals = os.getpid(), _take_totals()
    if process == reporter:
        with contextlib.suppress(FileNotFoundError):
            for line in file.read_text().splitlines():
                totals.update(json.loads(line))
            file.unlink()
        _print_line(totals)
    elif totals.total():
        if process == rank:
            _print_line(totals, f" (rank {os.environ['RANK']})")
        with contextlib.suppress(OSError):
            os.kill(reporter, 0)  # Once that has ended, nothing would remove the file.
            with file.open("a") as lines:
                lines.write(json.dumps(totals) + "\n")


def _sum_up_at_exit(reporter: int, file: Path) -> None:
    is_a_rank = os.getppid() == reporter and "RANK" in os.environ
    sum_up = functools.partial(_sum_up, reporter, file, os.getpid() if is_a_rank else None)
    atexit.register(sum_up)
    os.register_at_fork(after_in_child=_take_totals)

    def in_forked_workers(util: ModuleType) -> None:
        """They leave through os._exit, and run only multiprocessing's own finalizers."""
        util.register_after_fork(util, lambda _: util.Finalize(None, sum_up, exitpriority=0))

    _after_import(in_forked_workers, "multiprocessing.util")


def _after_import(hook: Callable[[ModuleType], object], name: str) -> None:
    importlib.import_module("wrapt").register_post_import_hook(hook, name)


def _run_the_one_that_this_hides() -> None:
    path = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


# A child may be the Python of another environment.
if os.environ.get("TORCH_UNIMEM_REDIRECT") and importlib.util.find_spec("wrapt"):
    _after_import(lambda _: importlib.import_module("torch_unimem"), "torch")
    if _reporter := int(os.environ.get("TORCH_UNIMEM_REDIRECT_REPORTER", 0)):
        _sum_up_at_exit(_reporter, Path(os.environ["TORCH_UNIMEM_REDIRECT_TOTALS"]))
_run_the_one_that_this_hides()
