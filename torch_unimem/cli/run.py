"""Run a script that was written for cuda, mps or xpu with moves that copy nothing."""

import argparse
import os
import re
import shutil
import signal
import sys
from typing import NoReturn

from torch_unimem.cli.errors import CommandError
from torch_unimem.device import device_count
from torch_unimem.device.settings import get_flags
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.native import why_not_native
from torch_unimem.redirection import (
    NATIVE_FLAG,
    REPORTER,
    move_natively_in_child_processes,
    redirect_child_processes,
)

USAGE = "torch-unimem run [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]"
_FOR_PYTHON = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_FOR_A_SHELL = (".sh", ".bash")
# How the programs of Linux and of macOS begin.
_BINARIES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = USAGE
    parser.add_argument(
        "--native",
        action=argparse.BooleanOptionalAction,
        help="keep the machine's own GPU, or redirect to unimem (default: keep the GPU if it "
        "computes in the host's memory, and is of the script's kind)",
    )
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
        "script",
        nargs=argparse.REMAINDER,
        help="a Python or shell script, or any command, such as torchrun or bash",
    )


def _locate(name: str) -> str:
    """Return the script or command. A folder called `env`, say, does not hide that command."""
    is_a_package = any(os.path.exists(os.path.join(name, f"__main__.py{c}")) for c in ("", "c"))
    if is_a_package or (os.path.exists(name) and not os.path.isdir(name)):
        return name
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if found := shutil.which(name, path=path):
        return found
    if os.path.isdir(name):
        raise CommandError(f"{name!r} is a folder with no __main__.py. Name a script in it.")
    raise CommandError(f"there is no file or command {name!r}. For a module, use -m.")


def _is_another_python(interpreter: str) -> bool:
    """Whether a `#!` line names the Python of another environment, as conda's own does."""
    ours = os.path.dirname(sys.executable), os.path.join(sys.base_prefix, "bin")
    folder, name = os.path.split(interpreter)
    return name != "env" and folder not in ours and os.path.exists(interpreter)


def _interpreter_of(file: str, is_installed: bool) -> list[str]:
    """Return the words that go before a file to run it. A Python script gets this Python."""
    if file.endswith(_FOR_PYTHON) or not os.path.isfile(file):  # Reading would empty a pipe.
        return [sys.executable]
    with open(file, "rb") as opened:
        line = opened.readline(4096)
    if line.startswith(_BINARIES):
        return []
    if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).strip().split(maxsplit=1)):
        is_python = re.search(rb"[/ !]python[\d.]*\w?(\s|$)", line)
        if not is_python or (is_installed and _is_another_python(words[0])):
            return words
    elif file.endswith(_FOR_A_SHELL):
        return [shutil.which("bash") or "/bin/sh"]
    return [sys.executable]


def _command(arguments: list[str]) -> list[str]:
    name, *rest = arguments
    if name.startswith("-"):
        return [sys.executable, *arguments]
    if name in ("python", "python3") and not os.path.isfile(name):
        return [sys.executable, *rest]
    file = _locate(name)
    return [*_interpreter_of(file, is_installed=file != name), file, *rest]


def _suits_native_moves(kind: str) -> bool:
    flags = get_flags()
    asks_for_the_device = flags["engine"] == "cpu" or flags["transfer"] != "cow"
    is_turned_off = os.environ.get(NATIVE_FLAG, "").strip() and not flags["native_moves"]
    return not (
        is_turned_off or asks_for_the_device or flags["random"] == "cpu" or why_not_native(kind)
    )


def _redirect(discrete: bool, kind: str) -> None:
    os.environ.pop(NATIVE_FLAG, None)
    redirect_child_processes(discrete, kind)
    if (gpus := max(gpu.count() for gpu in GPUS.values())) > device_count():
        os.environ.setdefault("TORCH_UNIMEM_DEVICES", str(gpus))  # One for each rank to come.


def run(native: bool | None, discrete: bool, kind: str, arguments: list[str]) -> NoReturn:
    """Become the command, so that its arguments, signals, status and tracebacks are its own."""
    if arguments in ([], ["-m"]):
        raise CommandError(f"name a script, a module or a command: {USAGE}")
    command = _command(arguments)
    if _suits_native_moves(kind) if native is None else native:
        move_natively_in_child_processes()
    else:
        _redirect(discrete, kind)
    is_python = command[0] == sys.executable
    os.environ[REPORTER] = str(os.getpid()) if is_python else ""
    if not is_python:
        # A shell script's `python` has to be one that has this package.
        folder = os.path.dirname(sys.executable)
        if os.path.dirname(shutil.which("python") or "") != folder:
            os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        remedy = "Make it executable with chmod +x." if isinstance(error, PermissionError) else ""
        words = f"cannot start {command[0]!r}: {error.strerror}. {remedy}"
        raise CommandError(words.strip()) from None
