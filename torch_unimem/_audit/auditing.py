"""Counts the retags, copies, waits and fallbacks that a block of code causes."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch_unimem import _C
from torch_unimem._audit.op_trace import OpRecord, OpTable, placement_of
from torch_unimem._base.call_site import user_frame
from torch_unimem._base.locks import ProcessLock
from torch_unimem._base.units import format_bytes

_MOST_OPS_SHOWN = 25


@dataclass
class CopyRecord:
    """The copies that one line of code made for one reason."""

    reason: str
    call_site: str
    copies: int = 0
    copied_bytes: int = 0


class AuditReport:
    """What `audit` has seen so far. Printing it gives a table by reason and call site."""

    def __init__(self, forbid_copies: bool, trace: bool = False) -> None:
        self._forbid_copies, self._trace = forbid_copies, trace
        self._ops: dict[tuple[str, ...], OpRecord] = {}
        self._records: dict[tuple[str, str], CopyRecord] = {}
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._at_start = _C.audit_counts()
        self._at_end: _C.Counts | None = None
        self._crossed_at_start = _C.audit_crossings()
        self._crossed_at_end: dict[str, int] | None = None

    def _count(self, name: str) -> int:
        return int(getattr(self._at_end or _C.audit_counts(), name) - getattr(self._at_start, name))

    @property
    def retags(self) -> int:
        """The number of moves that changed only the device tag."""
        return self._count("retags")

    @property
    def retagged_bytes(self) -> int:
        """The bytes that a discrete device would have copied in those moves."""
        return self._count("retagged_bytes")

    @property
    def cpu_ops(self) -> int:
        """The number of ops on the cpu engine. Beside a GPU engine, those are the `fallbacks`."""
        return self._count("cpu_ops") if not self.launches else sum(self.fallbacks.values())

    @property
    def launches(self) -> int:
        """The number of ops that ran on a GPU engine."""
        return self._count("launches")

    @property
    def waits(self) -> int:
        """The number of times that the backend had the host wait for a GPU engine."""
        return self._count("waits")

    @property
    def registrations(self) -> int:
        """The number of ranges of the host's memory that a GPU's driver was asked to map."""
        return self._count("registrations")

    @property
    def uploaded_bytes(self) -> int:
        """The bytes that went to a GPU's own memory."""
        return self._count("uploaded_bytes")

    @property
    def downloaded_bytes(self) -> int:
        """The bytes that came back from there."""
        return self._count("downloaded_bytes")

    @property
    def in_place_bytes(self) -> int:
        """The bytes that such a GPU's kernels read or wrote in the host's memory, over the link."""
        return sum(self.traffic.values()) - self.uploaded_bytes - self.downloaded_bytes

    @property
    def traffic(self) -> dict[str, int]:
        """The bytes that crossed the link to such a GPU, by reason, most first."""
        crossed = Counter(self._crossed_at_end or _C.audit_crossings())
        return dict((crossed - Counter(self._crossed_at_start)).most_common())

    @property
    def fallbacks(self) -> dict[tuple[str, str], int]:
        """How often each op ran on the cpu engine in a GPU engine's place, by (op, reason)."""
        with _lock:
            return dict(self._fallbacks.most_common())

    @property
    def records(self) -> list[CopyRecord]:
        """The copies by reason and call site, most bytes first."""
        with _lock:
            _C.flush_audit()
            return sorted(self._records.values(), key=lambda record: -record.copied_bytes)

    @property
    def ops(self) -> OpTable:
        """Each op by call site and placement, costliest first. It is empty without `trace`."""
        with _lock:
            return OpTable(sorted(self._ops.values(), key=lambda record: -record.seconds))

    @property
    def copies(self) -> int:
        """The number of copies to or from the device."""
        return sum(record.copies for record in self.records)

    @property
    def copied_bytes(self) -> int:
        """The bytes that those copies wrote."""
        return sum(record.copied_bytes for record in self.records)

    def table(self) -> str:
        """Return the totals, and a line for each reason and call site."""
        copied = format_bytes(self.copied_bytes)
        lines = [f"unimem audit: {self.retags} retags, {self.copies} copies ({copied})"]
        if records := self.records:
            width = max(len(record.reason) for record in records)
            lines.append(f"{'copies':>8}  {'bytes':>10}  {'reason':<{width}}  call site")
            lines += [
                f"{r.copies:>8}  {format_bytes(r.copied_bytes):>10}  {r.reason:<{width}}  "
                + r.call_site
                for r in records
            ]
        if (fallbacks := self.fallbacks) or self.launches:
            on_cpu = sum(fallbacks.values())
            ops = f"{self.launches} ops on the GPU engine, {on_cpu} on the cpu engine"
            mapped = f", {self.registrations} registrations" * bool(self.registrations)
            lines.append(f"{ops}, {self.waits} waits{mapped}")
            lines += [f"{count:>8}  {op}: {reason}" for (op, reason), count in fallbacks.items()]
        if traffic := self.traffic:
            up, down = format_bytes(self.uploaded_bytes), format_bytes(self.downloaded_bytes)
            lines.append(f"{up} uploaded, {down} downloaded")
            lines += [f"{format_bytes(nbytes):>10}  {why}" for why, nbytes in traffic.items()]
        if traced := self.ops:
            lines.append(traced.table(_MOST_OPS_SHOWN))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()


_open_reports: list[AuditReport] = []
_lock = ProcessLock()


def _forbidden(reason: str, nbytes: int, call_site: str) -> RuntimeError:
    return RuntimeError(
        f"audit(forbid_copies=True) forbids a copy of {format_bytes(nbytes)} at {call_site}. "
        f"Its reason: {reason}. Avoid that, or make the copy outside the audit."
    )


def _on_copy(reason: str, nbytes: int, stoppable: bool) -> None:
    frame, _ = user_frame()
    site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    with _lock:
        if stoppable and any(report._forbid_copies for report in _open_reports):
            raise _forbidden(reason, nbytes, site)
        for report in _open_reports:
            record = report._records.setdefault((reason, site), CopyRecord(reason, site))
            record.copies += 1
            record.copied_bytes += nbytes


def _on_fallback(op: str, reason: str) -> None:
    with _lock:
        for report in _open_reports:
            report._fallbacks[op, reason] += 1


def _on_op(activity: _C.Activity) -> None:
    if not (placement := placement_of(activity)):
        return
    frame, _ = user_frame(past_libraries=True)
    key = activity.name, *placement, f"{frame.f_code.co_filename}:{frame.f_lineno}"
    with _lock:
        for report in _open_reports:
            if report._trace:
                report._ops.setdefault(key, OpRecord(*key)).add(activity)


def _listen() -> None:
    traces = any(report._trace for report in _open_reports)
    forbids = any(report._forbid_copies for report in _open_reports)
    _C.set_auditing(bool(_open_reports), traces, forbids)


_C.set_audit_listeners(_on_copy, _on_fallback, _on_op)


@contextlib.contextmanager
def audit(forbid_copies: bool = False, trace: bool = False) -> Iterator[AuditReport]:
    """Count the retags and the copies to or from the device, in every thread.

    With `forbid_copies`, a copy is a RuntimeError before it is made. The copy at the first write
    to copy-on-write bytes cannot be stopped, so its error comes when the block ends.
    With `trace`, the report's `ops` says where each op ran and what it cost.
    """
    report = AuditReport(forbid_copies, trace)
    with _lock:
        _C.flush_audit()
        _open_reports.append(report)
        _listen()
    try:
        yield report
    finally:
        with _lock:
            _C.flush_audit()
            _open_reports.remove(report)
            _listen()
            report._at_end, report._crossed_at_end = _C.audit_counts(), _C.audit_crossings()
    if forbid_copies and (records := report.records):
        raise _forbidden(records[0].reason, records[0].copied_bytes, records[0].call_site)
