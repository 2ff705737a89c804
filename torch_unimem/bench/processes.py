"""Starts measuring processes and talks to them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_unimem.errors import CommandError

_START = "import sys; sys.path.append({!r}); from probes.server import serve; serve({})"


class OutOfMemory(Exception):
    """A path has no room for a measurement. The others go on."""


class Process:
    """A running probes/server.py."""

    def __init__(self, child: "subprocess.Popen[str]", errors: Any) -> None:
        self._child, self._errors = child, errors
        self.import_seconds: float | None = None

    def ask(self, name: str, *arguments: Any) -> Any:
        """Make a call in the process and return its result."""
        assert self._child.stdin
        assert self._child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([name, arguments]), file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            status = self._child.wait()
            self._errors.seek(0)
            cause = (
                self._errors.read().strip().rpartition("\n")[2] or "it may have run out of memory"
            )
            raise CommandError(f"a measuring process ended with status {status}: {cause}")
        answer = json.loads(line)
        if "out_of_memory" in answer:
            raise OutOfMemory(answer["out_of_memory"])
        return answer["value"]


@contextlib.contextmanager
def measuring_process(
    backend: bool, environment: dict[str, str] | None = None
) -> Iterator[Process]:
    """Run a process with the backend imported, or one that never imports it."""
    command = [sys.executable, "-c", _START.format(str(Path(__file__).parent), backend)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        contextlib.suppress(BrokenPipeError),
        subprocess.Popen(
            command, stderr=errors, env=os.environ | (environment or {}), **pipes
        ) as child,
    ):
        try:
            process = Process(child, errors)
            if backend:
                process.import_seconds = process.ask("load_backend")
            yield process
        finally:
            child.kill()
