"""Sets two saved reports side by side."""

from collections.abc import Iterator
from typing import Any

from torch_unimem._base.units import format_bytes, format_seconds
from torch_unimem.cli.bench import saved
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import FORMAT_VERSION, describe_machine
from torch_unimem.cli.tables import Block, Table


def _times(report: dict[str, Any]) -> Iterator[tuple[tuple[str, str], dict[str, float]]]:
    for suite, result in report["suites"].items():
        for move in result.get("moves", ()):
            work = f"{format_bytes(move['bytes'])} {move['direction']}"
            yield (work, move["path"]), move["seconds"]
            yield (f"{work} + use", move["path"]), move["with_use_seconds"]
        for work, times in result.get("seconds", {}).items():
            yield from (((f"{suite}: {work}", path), seconds) for path, seconds in times.items())


def _load(path: str) -> tuple[str, dict[tuple[str, str], dict[str, float]]]:
    report = saved.load(path)
    with saved.reading(path):
        times = {
            key: {q: float(found[q]) for q in ("median", "q1", "q3")}
            for key, found in _times(report)
        }
        if not all(found["median"] > 0 for found in times.values()):
            raise ValueError("a time is not positive")
        return describe_machine(report), times


def run(files: list[str]) -> dict[str, Any]:
    """Return the measurements that both reports have."""
    if len(files) != 2:
        raise CommandError("compare takes two files: bench compare A.json B.json")
    (first, a), (second, b) = map(_load, files)
    rows = [{"work": key[0], "path": key[1], "a": a[key], "b": b[key]} for key in a if key in b]
    if not rows:
        raise CommandError("the two reports have no measurement in common. Run the same suite.")
    found = {"machines": [first, second], "rows": rows, "unmatched": len(a.keys() ^ b.keys())}
    return {"kind": "comparison", "version": FORMAT_VERSION, "ok": True, "files": files} | found


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield what to show."""
    for letter, file, machine in zip("AB", report["files"], report["machines"], strict=True):
        yield f"{letter}: {file} ({machine})"
    rows = []
    for row in report["rows"]:
        a, b = row["a"], row["b"]
        change = (
            "faster"
            if b["q3"] < a["q1"]
            else "slower"
            if b["q1"] > a["q3"]
            else "within the spread"
        )
        times = map(format_seconds, (a["median"], b["median"]))
        rows.append((row["work"], row["path"], *times, f"{b['median'] / a['median']:.2f}", change))
    yield Table("Medians", ("work", "path", "A", "B", "B / A", "B is"), rows, labels=2)
    if report["unmatched"]:
        yield f"{report['unmatched']} measurements are in only one report."
