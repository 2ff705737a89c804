"""The command line."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from torch_unimem import settings
from torch_unimem.bench import command as bench
from torch_unimem.conformance import command as conformance
from torch_unimem.errors import CommandError
from torch_unimem.info import command as info
from torch_unimem.redirection import command as run
from torch_unimem.reports import check_writable
from torch_unimem.tables import as_markdown, print_blocks

_COMMANDS: dict[str, Any] = {"info": info, "bench": bench, "conformance": conformance}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-unimem", description="Measure and check the unimem device.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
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
    discrete = arguments[:1] == ["--discrete"]
    rest = arguments[discrete:]
    if rest and rest[0].startswith("-") and rest[0] != "-m":
        _parser().parse_args(["run", rest[0]])  # It prints the help or an error.
    try:
        if settings.refused:
            raise CommandError(settings.refused)
        run.run(discrete, rest[rest[:1] == ["--"] :])
    except CommandError as error:
        print(f"torch-unimem run: error: {error}", file=sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return _run_script(arguments[1:])
    options = _parser().parse_args(arguments)
    command = _COMMANDS[options.command]
    try:
        if settings.refused and command is not info:
            raise CommandError(settings.refused)
        if options.json not in (None, "-"):
            check_writable(Path(options.json))
        report = command.run(options)
    except CommandError as error:
        print(f"torch-unimem {options.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if options.json not in (None, "-"):
        Path(options.json).write_text(json.dumps(report, indent=1) + "\n")
    if options.json == "-":
        print(json.dumps(report, indent=1))
    elif options.markdown:
        print(as_markdown(command.blocks(report)))
    else:
        width = None if sys.stdout.isatty() else 140
        print_blocks(command.blocks(report), Console(highlight=False, markup=False, width=width))
    return 0 if report["ok"] else 1
