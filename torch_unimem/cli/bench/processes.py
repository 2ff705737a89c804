"""Starts measuring processes and talks to them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_START = "import sys; sys.path.append({!r}); from probes.server import serve; serve({})"


class RowFailed(Exception):
    """One measurement cannot be made. The others go on."""


class OutOfMemory(RowFailed):
    """A path has no room for a measurement."""


class Interrupted(RowFailed):
    """The user pressed Ctrl-C."""


_running: "weakref.WeakSet[subprocess.Popen[str]]" = weakref.WeakSet()
interrupted = threading.Event()


@contextlib.contextmanager
def ending_at_ctrl_c() -> Iterator[None]:
    """In the block, Ctrl-C ends every process and fails every later row, so finished ones stay."""

    def interrupt(*_: object) -> None:
        interrupted.set()
        for child in list(_running):
            child.kill()

    interrupted.clear()
    outer = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, outer)


class Process:
    """A running probes/server.py. After a failure, the next call gets a new one."""

    def __init__(self, backend: bool, environment: dict[str, str]) -> None:
        self._backend, self._environment = backend, os.environ | environment
        self._resources = contextlib.ExitStack()
        self._child: subprocess.Popen[str] | None = None
        self.import_seconds: float | None = None

    def start(self) -> "subprocess.Popen[str]":
        """Return the process, which is started if there is none."""
        if self._child is None:
            command = [
                sys.executable,
                "-c",
                _START.format(str(Path(__file__).parent), self._backend),
            ]
            enter = self._resources.enter_context
            self._errors = enter(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            enter(contextlib.suppress(BrokenPipeError))
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            child = subprocess.Popen(command, stderr=self._errors, env=self._environment, **pipes)
            self._child = enter(child)
            _running.add(child)
            self._resources.callback(child.kill)
            self._loaded = not self._backend
        return self._child

    def stop(self) -> None:
        """End the process."""
        self._child = None
        self._resources.close()

    def ask(self, name: str, *arguments: Any) -> Any:
        """Make a call in the process and return its result."""
        if interrupted.is_set():
            raise Interrupted
        child = self.start()
        if not self._loaded:
            self._loaded = True
            self.import_seconds = self.ask("load_backend")
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([name, arguments]), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            status = child.wait()
            self._errors.seek(0)
            cause = self._errors.read().strip().rpartition("\n")[2] or "it may be out of memory"
            self.stop()
            raise RowFailed(f"its process ended with status {status}: {cause}")
        answer = json.loads(line)
        if "out_of_memory" in answer:
            raise OutOfMemory(answer["out_of_memory"])
        if "error" in answer:
            self.stop()  # A GPU's driver may be past recovery.
            raise RowFailed(answer["error"])
        return answer["value"]


@contextlib.contextmanager
def measuring_process(
    backend: bool, environment: dict[str, str] | None = None
) -> Iterator[Process]:
    """Run a process with the backend imported, or one that never imports it."""
    process = Process(backend, environment or {})
    try:
        process.start()
        yield process
    finally:
        process.stop()


@contextlib.contextmanager
def row(result: dict[str, Any], name: str, ours: bool) -> Iterator[None]:
    """Turn a failure in the block into a note. One of `ours`, unless of memory, fails the run."""
    try:
        yield
    except RowFailed as failure:
        if interrupted.is_set():
            return
        result["notes"].append(f"Left out {name}: {failure}")
        if ours and not isinstance(failure, OutOfMemory):
            result["ok"] = False
