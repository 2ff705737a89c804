"""Errors of the command line."""

from pathlib import Path


class CommandError(Exception):
    """A command cannot go on. The message is shown as one line, without a traceback."""


def check_writable(path: Path) -> None:
    """Fail before a long run, and without touching an earlier report."""
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}. Name another file.") from None
    if not existed:
        path.unlink()
