"""Runs cases in child processes, so that a crash or a hang costs only its own case."""

import importlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from torch_unimem.cli.conformance.catalog import all_cases
from torch_unimem.cli.conformance.results import CaseResult, run_case
from torch_unimem.cli.errors import CommandError
from torch_unimem.device.settings import set_flags


@dataclass(frozen=True)
class Setup:
    """What every worker needs to know."""

    flags: dict[str, Any]
    imports: Sequence[str]
    most_samples: int | None
    threads: int
    timeout: float


def _serve(connection: Connection, setup: Setup) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    os.dup2(2, 1)  # Some kernels print, and standard output may be a JSON report.
    try:
        torch.set_num_threads(setup.threads)
        set_flags(**setup.flags)
        for module in setup.imports:
            importlib.import_module(module)
        cases = all_cases()
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
        return
    connection.send(None)
    try:
        while True:
            connection.send(run_case(cases[connection.recv()], setup.most_samples))
    except (EOFError, BrokenPipeError):
        return


class _Worker:
    def __init__(self, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, setup), daemon=True)
        self.process.start()
        theirs.close()
        self.case: str | None = None  # None while it starts up.
        self.deadline = float("inf")

    def begin(self, case: str, timeout: float) -> None:
        self.case, self.deadline = case, time.monotonic() + timeout
        self.connection.send(case)

    def receive(self) -> CaseResult | str | None:
        """Return a result, None for "ready", or why the worker is of no more use."""
        if not self.connection.poll():
            return "it did not end in time; see --timeout"
        try:
            message: CaseResult | str | None = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            status = self.process.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            return f"the process crashed with {cause}"
        return message

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_cases(names: Sequence[str], jobs: int, setup: Setup) -> Iterator[CaseResult]:
    """Yield each named case's result as it comes."""
    waiting = deque(names)
    workers = [_Worker(setup) for _ in range(min(jobs, len(names)))]
    try:
        while workers:
            ready = wait([worker.connection for worker in workers], timeout=1)
            now = time.monotonic()
            for worker in [w for w in workers if w.connection in ready or w.deadline < now]:
                message = worker.receive()
                if isinstance(message, CaseResult):
                    yield message
                elif isinstance(message, str):
                    if worker.case is None:
                        raise CommandError(f"a worker could not start: {message}")
                    lost = CaseResult(worker.case)
                    lost.fail(message)
                    yield lost
                spent = isinstance(message, str) or (message and message.lost_engine)
                if waiting and not spent:
                    worker.begin(waiting.popleft(), setup.timeout)
                    continue
                worker.stop()
                workers.remove(worker)
                if waiting:
                    workers.append(_Worker(setup))
    finally:
        for worker in workers:
            worker.stop()
