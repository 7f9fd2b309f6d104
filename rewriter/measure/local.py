"""The backend for this machine's GPU: a pool of worker processes, which may crash or hang without harm."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from rewriter.config.choices import is_strongly_typed
from rewriter.errors import MeasureError, restated, without_folders
from rewriter.measure.gate import Gate
from rewriter.measure.jobs import Backend, Job, Timing
from rewriter.measure.process import (
    START_SECONDS,
    Worker,
    WorkerLostError,
    WorkerTimeoutError,
    for_a_worker,
    installed_engines,
)
from rewriter.measure.progress import counting

_MAX_WORKERS = 12
_SILENCE_SECONDS = {"tensorrt": 3600.0, "tensorrt-rtx": 300.0}  # for one step, such as building one engine


@dataclass
class _Progress:
    """What is known of a job if its worker is lost."""

    model: int | None = None  # the one being worked on, if it is only one
    timings: list[Timing] | None = None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalBackend(Backend):
    """Starts one worker at once, to learn whether the GPU is usable, and the others when they are needed.

    Classic TensorRT's builder times kernels on the GPU, so it gets one worker. More, through `workers`, finish sooner
    but disturb one another's choice of kernels, and the timing cache keeps those choices.
    """

    def __init__(
        self,
        module: str = "rewriter.measure.worker",
        silence: float | None = None,
        *,
        workers: int | None = None,
    ) -> None:
        engines = installed_engines()
        if not engines:
            raise MeasureError(
                "TensorRT is not installed; install trt-rewriter[tensorrt] or trt-rewriter[tensorrt-rtx], "
                "or measure through --trtexec"
            )
        self._module, self._engine = module, engines[0]
        self._silence = silence or _SILENCE_SECONDS[self._engine]
        self._compiles_on_cpu = self._engine == "tensorrt-rtx"
        self.workers = workers or (max(1, min(_MAX_WORKERS, _cores() - 1)) if self._compiles_on_cpu else 1)
        self.identity: dict[str, str] = {}
        self._gate, self._slots, self._lock = Gate(), threading.Semaphore(self.workers), threading.Lock()
        self._all: set[Worker] = set()
        self._closed = False
        self._idle = [self._start()]

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
            workers, idle, self._idle = list(self._all), self._idle, []
        for worker in workers:
            worker.kill()
        for worker in idle:  # a busy one is closed by the thread that uses it
            worker.close()

    def run(self, job: Job) -> list[Timing]:
        """If a model takes its worker down, that is its error, and the job starts again without it."""
        job = replace(
            job,
            shapes=job.shapes or ({},),
            inputs=job.inputs and job.inputs.absolute(),
            plugins=for_a_worker(job.plugins),
        )
        results: dict[int, Timing] = {}
        parallel = self._compiles_on_cpu and len(job.models) > 1
        while pending := [i for i in range(len(job.models)) if i not in results]:
            if not job.seconds_left(self._silence):
                results |= dict.fromkeys(pending, Timing(error="the time was up", timed_out=True))
                break
            progress = _Progress()
            try:
                with self._worker() as worker:
                    models = tuple(job.models[i].absolute() for i in pending)
                    timings = self._converse(worker, replace(job, models=models), parallel, progress)
            except WorkerLostError as error:
                if progress.timings is None:
                    failure = Timing(error=str(error), timed_out=isinstance(error, WorkerTimeoutError))
                    if progress.model is not None:
                        results[pending[progress.model]] = failure
                    elif not parallel:
                        results.update(dict.fromkeys(pending, failure))
                    if 0 in results and results[0].timed_out:  # the others would take as long, with no baseline
                        skipped = Timing(error="not built, as the first model ran out of time", timed_out=True)
                        results = dict.fromkeys(pending, skipped) | results
                    parallel = False
                    continue
                note = (f"profiling failed: {error}",) if job.profile else ()
                timings = [t if t.layers or t.error else replace(t, notes=t.notes + note) for t in progress.timings]
            for index, timing in zip(pending, timings, strict=True):
                results[index] = timing if pending[0] == 0 else replace(timing, mismatch=None)
        return [self._finished(results[i], job) for i in range(len(job.models))]

    def _finished(self, timing: Timing, job: Job) -> Timing:
        """A worker knows neither the user's folder nor our temporary one, so its messages lose them here."""
        major = int(self.identity["version"].split(".")[0])
        return replace(
            timing,
            error=timing.error and without_folders(timing.error),
            notes=tuple(map(without_folders, timing.notes)),
            is_halved=job.precision == "fp16" and is_strongly_typed(self._engine, major),
        )

    def _converse(self, worker: Worker, job: Job, parallel: bool, progress: _Progress) -> list[Timing]:
        worker.send("job", (job, parallel))
        limit = job.build_seconds or self._silence
        with counting("building engines", len(job.models), job.progress) as bar, ExitStack() as held:
            while True:
                try:
                    kind, value = worker.receive(job.seconds_left(limit))
                except BaseException:
                    worker.kill()  # before the GPU goes to another
                    raise
                if kind == "acquire":
                    held.enter_context(self._gate.hold(exclusive=value))
                    if value:
                        self._pause_others(worker, held)
                    worker.send("granted")
                elif kind == "release":
                    held.close()
                elif kind == "model":
                    progress.model = value
                elif kind == "built":
                    bar.update(value - bar.n)
                elif kind == "timed":
                    progress.timings = value
                else:
                    return list(value)

    def _pause_others(self, worker: Worker, until: ExitStack) -> None:
        """A build loads kernels and weights onto the GPU, which moves a timing beside it by up to a tenth."""
        with self._lock:
            others = self._all - {worker}
        for other in others:
            until.enter_context(other.paused())

    def _start(self) -> Worker:
        with self._gate.hold(exclusive=False), self._lock:  # a timing pauses only the workers that exist as it begins
            if self._closed:
                raise MeasureError("the measurement was stopped")
            with restated(OSError, "cannot start a process for TensorRT", MeasureError):
                worker = Worker(self._module, self._engine)
            self._all.add(worker)
        try:
            self.identity = worker.receive(START_SECONDS)[1]
        except BaseException as error:
            self._discard(worker)
            if isinstance(error, WorkerLostError):
                raise MeasureError(str(error)) from error
            raise
        return worker

    def _discard(self, worker: Worker) -> None:
        with self._lock:
            self._all.discard(worker)
        worker.close()

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        with self._slots:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is not None and not worker.alive:
                self._discard(worker)
                worker = None
            worker = worker or self._start()
            try:
                yield worker
            except BaseException as error:
                self._discard(worker)
                if self._closed and isinstance(error, WorkerLostError):
                    raise MeasureError("the measurement was stopped") from error
                raise
            with self._lock:
                self._idle.append(worker)
