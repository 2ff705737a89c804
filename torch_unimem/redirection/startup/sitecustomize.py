"""Python runs this at its start, under `torch-unimem run`. It imports us when torch is imported.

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
REPORTER = "TORCH_UNIMEM_REDIRECT_REPORTER"
TOTALS = "TORCH_UNIMEM_REDIRECT_TOTALS"
PREFIX = "torch-unimem-totals-"
_taken: Counter[str] = Counter()


def _print_line(totals: Counter[str], rank: str = "") -> None:
    is_native = os.environ.get("TORCH_UNIMEM_REDIRECT") == "native"
    # By its path, since importing the package would import torch.
    size = runpy.run_path(os.path.join(HERE, "../../_base/units.py"))["format_bytes"]
    parts = [f"{size(totals['retagged_bytes'])} not copied"]
    parts += [f"{size(totals['copied_bytes'])} copied"]
    if totals["launches"] or totals["fallbacks"]:
        parts += [f"{totals['launches']} ops on the GPU", f"{totals['fallbacks']} ops on the CPU"]
    elif totals["cpu_ops"] or not is_native:
        parts += [f"{totals['cpu_ops']} ops on the cpu engine"]
    if totals["uploaded_bytes"] or totals["downloaded_bytes"]:
        parts += [f"{size(totals[f'{way}_bytes'])} {way}" for way in ("uploaded", "downloaded")]
    if totals["in_place_bytes"]:
        parts += [f"{size(totals['in_place_bytes'])} used in the host's memory"]
    label = rank or ("native moves" if is_native else "redirected")
    print(f"torch-unimem ({label}): {', '.join(parts)}", file=sys.stderr)


def _take_totals() -> Counter[str]:
    """Return the counts that have not been taken, here or by the parent before a fork."""
    redirection = sys.modules.get("torch_unimem.redirection")
    totals = Counter(redirection.totals() if redirection else {}) - _taken
    _taken.update(totals)
    return totals


def _open_totals() -> str:
    """Make the file in which descendants leave their counts, and return their path to it.

    Where /proc leads to the file, it keeps no name, so that not even a kill leaves it behind.
    """
    path = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"{PREFIX}{os.urandom(16).hex()}")
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        if os.path.exists(link := f"{os.path.realpath('/proc/self')}/fd/{descriptor}"):
            os.unlink(path)
            return link
        os.close(descriptor)
        os.unlink(path)  # The first descendant that has counts makes it again.
    return path


def _is_ours(file: Path) -> bool:
    """The reporter may have closed the descriptor, and got its number for a file of its own."""
    return (file.readlink() if file.is_symlink() else file).name.startswith(PREFIX)


def _sum_up(reporter: int, file: Path, rank: int | None, even_if_idle: bool) -> None:
    """The topmost Python prints the sum of all, and each of its ranks its own."""
    process, totals = os.getpid(), _take_totals()
    if process == reporter:
        with contextlib.suppress(OSError):
            if _is_ours(file):
                for line in file.read_text().splitlines():
                    totals.update(json.loads(line))
                if not file.is_symlink():
                    file.unlink()
        if even_if_idle or totals.total():
            _print_line(totals)
    elif totals.total():
        if process == rank:
            _print_line(totals, f"rank {os.environ['RANK']}")
        with contextlib.suppress(OSError):
            os.kill(reporter, 0)  # Once that has ended, nothing would remove a file with a name.
            if _is_ours(file):
                with file.open("a") as lines:
                    lines.write(json.dumps(totals) + "\n")


def _sum_up_at_exit() -> None:
    is_below_a_command = not os.environ[REPORTER]  # A shell script may run many small Pythons.
    reporter = int(os.environ[REPORTER] or os.getpid())
    if reporter == os.getpid():
        os.environ[REPORTER], os.environ[TOTALS] = str(reporter), _open_totals()
    file = Path(os.environ.get(TOTALS, ""))
    rank = os.getpid() if os.getppid() == reporter and "RANK" in os.environ else None
    sum_up = functools.partial(_sum_up, reporter, file, rank, not is_below_a_command)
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
    if REPORTER in os.environ:
        _sum_up_at_exit()
_run_the_one_that_this_hides()
