"""Locks that survive a fork."""

import os
import threading


class ProcessLock:
    """A reentrant lock that a forked child finds free, whichever thread held it in the parent."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
