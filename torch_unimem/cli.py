"""The command line."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console

from torch_unimem.bench import command as bench
from torch_unimem.conformance import command as conformance
from torch_unimem.errors import CommandError

_COMMANDS: dict[str, Any] = {"bench": bench, "conformance": conformance}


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
    return parser


def _check_writable(path: Path) -> None:
    """Fail before a long run, and without touching an earlier report."""
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}. Name another file.") from None
    if not existed:
        path.unlink()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options = _parser().parse_args(argv)
    command = _COMMANDS[options.command]
    try:
        if options.json not in (None, "-"):
            _check_writable(Path(options.json))
        report = command.run(options)
    except CommandError as error:
        print(f"torch-unimem {options.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if options.json == "-":
        print(json.dumps(report, indent=1))
    else:
        if options.json:
            Path(options.json).write_text(json.dumps(report, indent=1) + "\n")
        width = None if sys.stdout.isatty() else 110
        command.show(report, Console(highlight=False, markup=False, width=width))
    return 0 if report["ok"] else 1
