"""A worker process as its parent sees it: pickled messages over pipes, a deadline, and a log in place of a terminal."""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rewriter.errors import without_folders
from rewriter.files import cache_folder

ENGINES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}  # with their modules, in order of preference
LOG = "worker.log"
START_SECONDS = 120.0


class WorkerLostError(Exception):
    """The worker crashed, hung or gave up."""


class WorkerTimeoutError(WorkerLostError):
    """The worker was ended because its time was up."""


def installed_engines() -> list[str]:
    return [engine for engine, module in ENGINES.items() if importlib.util.find_spec(module)]


def engines_for(target: str) -> list[str]:
    """The installed ones, and first the target's own."""
    return sorted(installed_engines(), key=lambda engine: engine != target)


def for_a_worker(libraries: Iterable[str]) -> tuple[str, ...]:
    """A worker has a folder of its own, so it needs full paths. A bare name is left to the system's search path."""
    return tuple(str(Path(name).absolute()) if os.path.exists(name) else name for name in libraries)


def _environment(engine: str, folder: str) -> dict[str, str]:
    environment = dict(
        os.environ,
        PYTHONPATH=os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        PYTHONUNBUFFERED="1",
        TMPDIR=folder,
        XDG_CACHE_HOME=str(cache_folder().parent),  # a relative one would point into `folder`
        OPENBLAS_NUM_THREADS="1",
        ORT_DISABLE_TELEMETRY="1",
        POLYGRAPHY_AUTOINSTALL_DEPS="0",
    )
    environment.pop("POLYGRAPHY_USE_TENSORRT_RTX", None)
    return environment | ({"POLYGRAPHY_USE_TENSORRT_RTX": "1"} if engine == "tensorrt-rtx" else {})


class Worker:
    """Runs `python -m module engine` in a folder of its own. Every message is a pair of a kind and a value."""

    def __init__(self, module: str, engine: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, LOG)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, engine],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder.name,
                env=_environment(engine, self._folder.name),
            )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, kind: str, value: object = None) -> None:
        """Send a message. If the worker is dead, the next `receive` says why."""
        with suppress(OSError, ValueError):
            self._requests.write(pickle.dumps((kind, value)))
            self._requests.flush()

    def receive(self, seconds: float) -> tuple[str, Any]:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        deadline = threading.Timer(seconds, expire)
        deadline.daemon = True
        deadline.start()
        try:
            kind, value = pickle.load(self._replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            if expired.is_set():
                raise WorkerTimeoutError(f"TensorRT did not answer within {seconds:g} seconds") from error
            raise WorkerLostError(self._last_words()) from error
        finally:
            deadline.cancel()
        if kind == "fatal":
            raise WorkerLostError(without_folders(value))
        return kind, value

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        status = self._process.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        lines: list[str] = []
        with suppress(OSError):
            lines = self._log.read_text(errors="replace").strip().splitlines()
        return ": ".join([f"TensorRT's process ended ({cause})", *(without_folders(line)[:300] for line in lines[-1:])])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend the process, where the system can."""
        if sys.platform == "win32":
            yield
            return
        try:
            self._process.send_signal(signal.SIGSTOP)
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()
        self._folder.cleanup()
