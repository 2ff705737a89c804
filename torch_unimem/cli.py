"""The command line."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from torch_unimem import __version__, settings
from torch_unimem.bench import command as bench
from torch_unimem.bench import whole_report
from torch_unimem.conformance import command as conformance
from torch_unimem.engines.choice import NAMES
from torch_unimem.errors import CommandError
from torch_unimem.info import command as info
from torch_unimem.redirection import command as run
from torch_unimem.reports import check_writable
from torch_unimem.tables import as_markdown, print_blocks
from torch_unimem.units import printable

_COMMANDS: dict[str, Any] = {
    "info": info,
    "bench": bench,
    "report": whole_report,
    "conformance": conformance,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-unimem", description="Measure and check the unimem device.")
    parser.add_argument("--version", action="version", version=f"torch_unimem {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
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


def _run_script(arguments: list[str]) -> int:
    """Everything from the script's name on is its own, which argparse would not leave alone."""
    ours = 0
    while ours < len(arguments) and (word := arguments[ours]).startswith("-"):
        if word in ("-m", "--"):
            break
        ours += 2 if word == "--as" else 1
    options, rest = _parser().parse_args(["run", *arguments[:ours]]), arguments[ours:]
    try:
        if settings.refused:
            raise CommandError(settings.refused)
        run.run(options.discrete, options.kind, rest[rest[:1] == ["--"] :])
    except CommandError as error:
        print(f"torch-unimem run: error: {error}", file=sys.stderr)
        return 2


def _use_engine(name: str) -> None:
    try:
        settings.set_flags(engine=name)
    except RuntimeError as error:
        raise CommandError(str(error)) from None
    os.environ["TORCH_UNIMEM_ENGINE"] = name  # For measuring processes.


def _show(command: Any, report: dict[str, Any], options: argparse.Namespace) -> None:
    detail = [options.detail] if command is bench else []
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if options.json == "-":
            print(json.dumps(report, indent=1))
        elif options.markdown:
            print(as_markdown(command.blocks(report, *detail)))
        else:
            width = None if sys.stdout.isatty() else 140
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
    options = _parser().parse_args(arguments)
    command = _COMMANDS[options.command]
    file = None if options.json in (None, "-") else Path(options.json)
    try:
        if settings.refused and command is not info:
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
    except CommandError as error:
        print(f"torch-unimem {options.command}: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if command is bench and options.suites[:1] == ["show"]:
        return 0
    return 130 if report.get("interrupted") else 0 if report["ok"] else 1
