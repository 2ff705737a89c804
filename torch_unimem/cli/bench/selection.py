"""Checks the rows that an option picks from a suite."""

from collections.abc import Sequence

from torch_unimem.cli.errors import CommandError


def check_names(kind: str, picked: Sequence[str] | None, known: Sequence[str]) -> None:
    """Refuse a name that this machine's suite does not have."""
    for name in picked or ():
        if name not in known:
            raise CommandError(f"there is no {kind} {name!r}. The {kind}s are: {', '.join(known)}.")
