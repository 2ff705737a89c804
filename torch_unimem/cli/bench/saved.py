"""Opens a report that `bench --json FILE` saved."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import FORMAT_VERSION

MOST_BYTES = 2**24  # A report of every suite has a few hundred KiB.
_NOT_OURS = "{} is not a report from `bench --json FILE`: {}"
_NUMBERS = r"bytes|.+_bytes|(.+_)?bytes_per_second|median|q[13]|rounds|over_stock|cold_.*seconds"
_NUMBERS += "|version|cores|launches|waits|ops_on_the_cpu|token"
# What a field holds, by its name.
_FIELDS: dict[str, tuple[str, Any]] = {
    _NUMBERS: ("a number", int | float),
    "kind|engine|system|processor|torch|path|direction|work|from|to|gpu|name|model": ("text", str),
    "ok|interrupted|shared|same_pointer|same_values": ("true or false", bool),
    "notes|moves|matrix|gpus|loads|trials": ("a list", list),
    "machine|flags|suites|steps|paths|(.+_)?seconds": ("an object", dict),
}
_MAY_BE_NULL = ("cold_seconds", "bytes_per_second", "model", "engine")
# The keys of these are the names of suites, workloads or paths.
_OF_OBJECTS = ("suites", "steps", "paths", "moves", "matrix", "gpus", "loads", "trials")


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


def _check_types(value: Any, place: str = "", name: str = "", parent: str = "") -> None:
    wanted = next((kind for names, kind in _FIELDS.items() if re.fullmatch(names, name)), None)
    if parent in _OF_OBJECTS or (parent == "seconds" and not re.fullmatch(_NUMBERS, name)):
        wanted = "an object", dict
    elif parent == "notes":
        wanted = "text", str
    if (
        wanted
        and not isinstance(value, wanted[1])
        and (value is not None or name not in _MAY_BE_NULL)
    ):
        raise TypeError(f"its field {place[1:]} must be {wanted[0]}, and is {reprlib.repr(value)}")
    if isinstance(value, dict):
        for key, part in value.items():
            _check_types(part, f"{place}.{key}", key, name)
    for position, part in enumerate(value if isinstance(value, list) else ()):
        _check_types(part, f"{place}[{position}]", parent=name)


def load(path: str) -> dict[str, Any]:
    """Return the report, whose fields have the right types. It may lack some."""
    with reading(path), open(path, "rb") as file:
        if len(contents := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        if not isinstance(report := json.loads(contents), dict):
            raise TypeError("it is no JSON object")
        if report["kind"] != "bench":
            raise ValueError(f"its kind is {report['kind']!r}")
        _check_types(version := report["version"], ".version", "version")
        if version > FORMAT_VERSION:
            raise CommandError(f"{path} has format version {version}. Upgrade torch_unimem.")
        _check_types({name: part for name, part in report.items() if name != "info"})
        return report
