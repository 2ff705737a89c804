"""Takes steps under a deadline, and keeps one JSON report of them up to date.

The report is rewritten whenever a step ends, so a run that is killed still leaves one.
"""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]
GRACE_SECONDS = 8  # For a command that is interrupted to say what it has found.
SHOWN_CHARACTERS = 1500  # Of a failure. The report has all of it.
PASSED, SKIPPED, CUT_SHORT = "passed", "skipped", "cut short by the deadline"
FAILED, TIMED_OUT = "FAILED", "FAILED to end within its own limit"


@dataclass
class Turn:
    """Where one step writes its output, and when it has to be done."""

    log: Path
    deadline: float
    stop: threading.Event
    is_late: bool = False

    def run(self, command: list[str], variables: dict[str, str]) -> int:
        """Return a command's exit status. A late one is interrupted, and then killed."""
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )

        def tell_all(number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

        def ends_by(moment: float) -> bool:
            while process.poll() is None and time.monotonic() < moment:
                if self.stop.wait(0.05):
                    break
            return process.poll() is not None

        try:
            if not ends_by(self.deadline):
                self.is_late = True
                tell_all(signal.SIGINT)
                ends_by(time.monotonic() + GRACE_SECONDS)
        finally:
            tell_all(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can hold a killed process.
            return process.wait(1)
        return -signal.SIGKILL

    def output(self) -> str:
        """Return what the step has said so far."""
        return self.log.read_text(errors="replace")


@dataclass(frozen=True)
class Step:
    """Work that returns a report with "ok", and with a "headline" if it has figures to show."""

    work: Callable[[Turn], Report]
    seconds: float = math.inf  # Its own limit, so that a hang leaves time for the later steps.
    in_background: bool = False
    beside_others: bool = False  # It does not wait for the steps in the background.
    required: bool = False  # If it fails, no step that has waited for it runs.


class Run:
    """Takes steps in order, for `seconds`. `stretch` multiplies each step's own limit."""

    def __init__(self, report: Path, logs: Path, seconds: float, stretch: float = 1) -> None:
        self._file, self._logs, self._stretch = report, logs, stretch
        self._deadline = time.monotonic() + seconds - GRACE_SECONDS
        for folder in (report.parent, logs):
            folder.mkdir(parents=True, exist_ok=True)
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._names: list[str] = []
        self.head: Report = {}
        self.parts: dict[str, Report] = {}

    def _with_verdict(self, *verdicts: str | None) -> list[str]:
        return [name for name in self._names if self.parts.get(name, {}).get("verdict") in verdicts]

    @property
    def failed(self) -> list[str]:
        """The steps that found a fault, or hung."""
        return self._with_verdict(FAILED, TIMED_OUT)

    @property
    def not_run(self) -> list[str]:
        """The steps that did not start, did not end, or had nothing to check."""
        return self._with_verdict(None, CUT_SHORT, SKIPPED)

    def _write(self) -> None:
        whole = self.head | {"ok": not self.failed and not self.not_run, "failed": self.failed}
        draft = self._file.with_suffix(".draft")
        whole |= {"not_run": self.not_run, "steps": self.parts}
        draft.write_text(json.dumps(whole, indent=1))
        draft.replace(self._file)

    def _verdict(self, part: Report, turn: Turn) -> str:
        if not turn.is_late:
            return SKIPPED if part.get("skipped") else PASSED if part["ok"] else FAILED
        if re.search(r"^FAILED ", turn.output(), re.M):  # As pytest and conformance say it.
            return FAILED
        return TIMED_OUT if turn.deadline < self._deadline else CUT_SHORT

    def _take(self, name: str, step: Step) -> None:
        start = time.monotonic()
        deadline = min(self._deadline, start + step.seconds * self._stretch)
        turn = Turn(self._logs / f"{name}.log", deadline, self._stop)
        turn.log.write_text("")
        try:
            part = step.work(turn)
        except Exception:
            part = {"ok": False, "output": turn.output() + traceback.format_exc()}
        verdict = self._verdict(part, turn)
        part |= {"ok": verdict == PASSED, "verdict": verdict, "timed_out": turn.is_late}
        part["took_seconds"] = round(time.monotonic() - start, 1)
        part.setdefault("output", turn.output())
        with self._lock:
            self.parts[name] = part
            self._write()
            print(self.summary(name), flush=True)
            if name in self.failed:
                errors = re.findall(r"^(?:E  |FAILED |ERROR ).{,200}", part["output"], re.M)
                print(("\n".join(errors) or part["output"])[-SHOWN_CHARACTERS:], flush=True)

    def summary(self, name: str) -> str:
        """Return a step's verdict and its headline."""
        part = self.parts[name]
        lines = [f"{name}: {part['verdict']} after {part['took_seconds']:.0f} s"]
        return "\n  ".join(lines + list(filter(None, part.get("headline", "").splitlines())))

    def take_all(self, steps: dict[str, Step]) -> None:
        """Take the steps until the deadline. A signal that ends this thread ends them all."""
        self._names = list(steps)
        self._write()
        threads: list[threading.Thread] = []

        def join() -> None:
            for thread in threads:
                thread.join()

        try:
            for name, step in steps.items():
                if not step.beside_others:
                    join()
                    if any(steps[failed].required for failed in self.failed):
                        break
                if time.monotonic() >= self._deadline:
                    break
                if step.in_background:
                    threads.append(threading.Thread(target=self._take, args=(name, step)))
                    threads[-1].start()
                else:
                    self._take(name, step)
            join()
        finally:
            self._stop.set()
            join()
