"""Python runs this at its start, in a redirected process. It redirects when torch is imported.

That is late enough for a script to set its environment first.
"""

import atexit
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys

HERE = os.path.dirname(__file__)


def _report_if_torch_is_absent(process: int) -> None:
    if "torch_unimem" not in sys.modules and os.getpid() == process:
        print("torch-unimem: 0 B not copied, 0 B copied, 0 ops on the CPU", file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    path = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if os.environ.get("TORCH_UNIMEM_REDIRECT"):
    # By its path, since importing the package would import torch.
    _hooks = runpy.run_path(os.path.join(HERE, os.pardir, os.pardir, "after_import.py"))
    _hooks["after_import"]("torch", lambda _: importlib.import_module("torch_unimem"))
    if os.environ.get("TORCH_UNIMEM_REDIRECT_REPORTER") == str(os.getpid()):
        atexit.register(_report_if_torch_is_absent, os.getpid())
_run_the_one_that_this_hides()
