"""The lock that keeps other workers' launches out of a timing."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Admits any number of sharing holders, or one exclusive holder. Those who wait for exclusive use go first.

    It lives in the parent process, which holds it on a worker's behalf, so a worker that dies cannot keep it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders = 0
        self._exclusive = 0  # holding or waiting

    @contextmanager
    def hold(self, exclusive: bool) -> Iterator[None]:
        admitted = False
        try:
            with self._changed:
                self._exclusive += exclusive
                self._changed.wait_for(lambda: not (self._holders if exclusive else self._exclusive))
                self._holders += 1
                admitted = True
            yield
        finally:
            with self._changed:
                self._holders -= admitted
                self._exclusive -= exclusive
                self._changed.notify_all()
