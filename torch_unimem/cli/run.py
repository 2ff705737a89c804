"""Run a script that was written for cuda, mps or xpu on unimem, with no edit."""

import argparse
import os
import shutil
import sys
import tempfile
import uuid
from typing import NoReturn

from torch_unimem.cli.errors import CommandError
from torch_unimem.device import device_count
from torch_unimem.engines.gpus import GPUS
from torch_unimem.redirection import REPORTER, TOTALS, redirect_child_processes

USAGE = "torch-unimem run [--discrete] [--as KIND] (SCRIPT | -m MODULE) [ARGS]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = USAGE
    parser.add_argument(
        "--discrete", action="store_true", help="refuse mixed devices, as CUDA does"
    )
    parser.add_argument(
        "--as",
        dest="kind",
        choices=list(GPUS),
        default="cuda",
        help="the kind of GPU that the script finds (default: cuda)",
    )
    parser.add_argument("-m", nargs=argparse.REMAINDER, dest="module", help="run a module")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a file, or a command like torchrun"
    )


def run(discrete: bool, kind: str, arguments: list[str]) -> NoReturn:
    """Become Python, so that the arguments, the exit status and tracebacks are the script's own."""
    if arguments in ([], ["-m"]):
        raise CommandError(f"name a script or a module: {USAGE}")
    target = arguments[0]
    if not target.startswith("-") and not os.path.exists(target):
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if not (found := shutil.which(target, path=path)):
            raise CommandError(f"there is no file or command {target!r}. For a module, use -m.")
        arguments = [found, *arguments[1:]]
    redirect_child_processes(discrete, kind)
    if (gpus := max(gpu.count() for gpu in GPUS.values())) > device_count():
        os.environ.setdefault("TORCH_UNIMEM_DEVICES", str(gpus))  # One for each rank to come.
    os.environ[REPORTER] = str(os.getpid())
    os.environ[TOTALS] = os.path.join(tempfile.gettempdir(), f"torch-unimem-{uuid.uuid4()}")
    is_python = arguments[0] != target and os.path.basename(target).startswith("python")
    os.execv(sys.executable, [sys.executable, *arguments[is_python:]])
