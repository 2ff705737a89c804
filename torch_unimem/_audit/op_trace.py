"""What `audit(trace=True)` knows of each op."""

import os
from dataclasses import dataclass

from torch_unimem import _C
from torch_unimem._base.units import format_bytes, format_seconds, printable


@dataclass
class OpRecord:
    """The calls of one op that one line of code made, and that ran in one place for one reason.

    `engine` is empty if no kernel ran, as in a retag. `seconds` is the host's time, with its waits.
    """

    op: str
    engine: str
    reason: str
    call_site: str
    calls: int = 0
    seconds: float = 0.0
    copied_bytes: int = 0
    waits: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    def add(self, activity: _C.Activity) -> None:
        """Count one more call."""
        self.calls += 1
        self.seconds += activity.seconds
        self.copied_bytes += activity.copied_bytes
        self.waits += activity.counts.waits
        self.uploaded_bytes += activity.counts.uploaded_bytes
        self.downloaded_bytes += activity.counts.downloaded_bytes


def placement_of(activity: _C.Activity) -> tuple[str, str] | None:
    """Return where a call ran and why, or None if it did nothing."""
    counts, gpu = activity.counts, _C.chosen_engine()
    reasons = [activity.why_on_the_cpu, activity.why_copied and f"copy: {activity.why_copied}"]
    if activity.why_on_the_cpu or (counts.cpu_ops and not counts.launches):
        engine, usual = "cpu", "the host's own work" if gpu else "no GPU engine is active"
    elif counts.launches:
        engine, usual = gpu.device.type if gpu else "gpu", "the active engine"
    elif counts.retags or counts.waits or activity.copied_bytes:
        engine, usual = "", "retag" if counts.retags else "waits for the GPU"
    else:
        return None
    return engine, "; ".join(filter(None, reasons)) or usual


def _short(call_site: str) -> str:
    return call_site.removeprefix(os.getcwd() + os.sep)


class OpTable(list[OpRecord]):
    """A list of `OpRecord`, costliest first, that prints as a table."""

    def table(self, most: int | None = None) -> str:
        """Return a line for each record, or for the `most` costliest."""
        sizes = {"copied": "copied_bytes"}
        if any(record.uploaded_bytes or record.downloaded_bytes for record in self):
            sizes |= {"up": "uploaded_bytes", "down": "downloaded_bytes"}
        rows = [["time", "calls", "waits", *sizes, "op", "on", "call site", "why"]]
        for r in self[:most]:
            figures = [format_seconds(r.seconds), str(r.calls), str(r.waits)]
            figures += [format_bytes(getattr(r, field)) for field in sizes.values()]
            words = r.op, r.engine or "-", _short(r.call_site), r.reason
            rows.append([*figures, *map(printable, words)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = ">" * (3 + len(sizes)) + "<" * 4
        lines = [
            "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, sides, widths, strict=True))
            for row in rows
        ]
        if left_out := len(self) - len(self[:most]):
            lines.append(f"{left_out} cheaper rows are in the report's `ops`.")
        return "\n".join(map(str.rstrip, lines))

    def __repr__(self) -> str:
        return self.table()
