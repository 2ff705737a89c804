"""Opens a report that `bench --json FILE` saved."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from torch_unimem.errors import CommandError
from torch_unimem.reports import FORMAT_VERSION

MOST_BYTES = 2**24  # A report of every suite has a few hundred KiB.
_NOT_OURS = "{} is not a report from `bench --json FILE`: {}"


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn what a report's wrong shape causes in the block into one line."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise CommandError(_NOT_OURS.format(path, f"it lacks the key {error}")) from None
    except RecursionError:
        raise CommandError(_NOT_OURS.format(path, "it is nested too deeply")) from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise CommandError(_NOT_OURS.format(path, error)) from None


def load(path: str) -> dict[str, Any]:
    """Return the report, of which only the kind and the version have been checked."""
    with reading(path), open(path, "rb") as file:
        if len(contents := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        if not isinstance(report := json.loads(contents), dict):
            raise TypeError("it is no JSON object")
        if report["kind"] != "bench":
            raise ValueError(f"its kind is {report['kind']!r}")
        if (version := report["version"]) > FORMAT_VERSION:
            raise CommandError(f"{path} has format version {version}. Upgrade torch_unimem.")
        return report
