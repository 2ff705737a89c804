"""The command line."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from torch_unimem._base import VERSION
from torch_unimem._base.units import printable
from torch_unimem.cli import run
from torch_unimem.cli.errors import CommandError, check_writable
from torch_unimem.cli.tables import as_markdown, print_blocks
from torch_unimem.device import settings
from torch_unimem.engines.choice import NAMES

# Each has a module, which is loaded only for its own command.
_COMMANDS = {
    "info": ("info.command", "Say what this machine is, and which engine it uses and why."),
    "bench": ("bench.command", "Measure unimem beside the stock paths, or show saved reports."),
    "report": ("report", "Describe and measure this machine, in one Markdown report to post."),
    "conformance": ("conformance.command", "Run torch's own test databases on the device."),
}


def _module_of(command: str) -> Any:
    return importlib.import_module(f"{__name__}.{_COMMANDS[command][0]}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-unimem", description="Measure and check the unimem device.")
    parser.add_argument("--version", action="version", version=f"torch_unimem {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            _module_of(name).add_arguments(command)
        command.add_argument("--engine", choices=NAMES, help="in place of the engine flag")
        command.add_argument(
            "--json",
            nargs="?",
            const="-",
            metavar="FILE",
            help="write the report as JSON: to FILE, or in place of the table",
        )
        command.add_argument(
            "--markdown", action="store_true", help="print text to paste into a forum"
        )
    command = commands.add_parser("run", help=run.__doc__, description=run.__doc__)
    run.add_arguments(command)
    return parser


def _fail(command: str, error: Exception) -> int:
    has_path = isinstance(error, OSError) and error.filename is not None
    words = f"{error.filename}: {error.strerror}" if has_path else str(error)  # type: ignore[attr-defined]
    print(f"torch-unimem {command}: error: {printable(words)}", file=sys.stderr)
    return 2


def _run_script(arguments: list[str]) -> int:
    """Everything from the script's name on is its own, which argparse would not leave alone."""
    ours = 0
    while ours < len(arguments) and (word := arguments[ours]).startswith("-"):
        if word in ("-m", "--"):
            break
        ours += 2 if word == "--as" else 1
    options, rest = _parser("run").parse_args(["run", *arguments[:ours]]), arguments[ours:]
    try:
        if settings.refused:
            raise CommandError(settings.refused)
        run.run(options.native, options.discrete, options.kind, rest[rest[:1] == ["--"] :])
    except (CommandError, OSError) as error:
        return _fail("run", error)


def _use_engine(name: str) -> None:
    try:
        settings.set_flags(engine=name)
    except RuntimeError as error:
        raise CommandError(str(error)) from None
    os.environ["TORCH_UNIMEM_ENGINE"] = name  # For measuring processes.


def _show(command: Any, report: dict[str, Any], options: argparse.Namespace) -> None:
    detail = [options.detail] if options.command == "bench" else []
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if options.json == "-":
            print(json.dumps(report, indent=1))
        elif options.markdown:
            print(as_markdown(command.blocks(report, *detail)))
        else:
            width = None if sys.stdout.isatty() else 80 if options.command == "info" else 140
            console = Console(highlight=False, markup=False, emoji=False, width=width)
            print_blocks(command.blocks(report, *detail), console)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        if not isinstance(error, BrokenPipeError):
            raise CommandError(f"cannot write the output: {error.strerror}") from None


def _save(report: dict[str, Any], path: Path) -> None:
    try:
        path.write_text(json.dumps(report, indent=1) + "\n")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}. Name another file.") from None


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return _run_script(arguments[1:])
    options = _parser(arguments[0] if arguments else "").parse_args(arguments)
    command = _module_of(options.command)
    file = None if options.json in (None, "-") else Path(options.json)
    try:
        if settings.refused and options.command != "info":
            raise CommandError(settings.refused)
        if file:
            check_writable(file)
        if options.engine:
            _use_engine(options.engine)
        report = command.run(options)
        try:
            _show(command, report, options)
        finally:  # If one place fails, the other still gets the result.
            if file:
                _save(report, file)
    except (CommandError, OSError) as error:
        return _fail(options.command, error)
    except KeyboardInterrupt:
        return 130
    if options.command == "bench" and options.suites[:1] == ["show"]:
        return 0
    return 130 if report.get("interrupted") else 0 if report["ok"] else 1
