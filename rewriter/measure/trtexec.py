"""The backend that measures through a trtexec command of the user's."""

from __future__ import annotations

import re
import shutil
import statistics
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rewriter.errors import RewriterError
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.save import save, to_proto
from rewriter.graph.tensors import Array, Info, Shape
from rewriter.measure import trtexec_flags
from rewriter.measure.exports import read_profile, read_times
from rewriter.measure.feeds import feeds_of
from rewriter.measure.jobs import FIRST_WITH_LEVELS, Backend, Job, LayerTime, Timing
from rewriter.measure.orders import Recipe
from rewriter.measure.progress import counting
from rewriter.measure.timing_cache import CacheFile
from rewriter.measure.trtexec_flags import dynamic
from rewriter.measure.trtexec_program import MOST_SECONDS, ONCE, Trtexec, TrtexecTimeoutError

_CACHE = "timing.cache"
_LEVEL = "--builderOptimizationLevel"
_MAX_RUNS = 5  # each starts a process and loads the engine
_TIMED = ("--warmUp=200", "--duration=0", "--iterations=50")
_PLAIN = "trtexec could not run an engine as a CUDA graph, so its time includes launch overhead"
_NO_GRAPH = re.compile(r"CUDA graph capture.*failed|cannot be captured", re.IGNORECASE)


@dataclass
class _Subject:
    """One model of a job, its files, and what has been measured of it."""

    folder: Path
    inputs: dict[str, Info] = field(default_factory=dict)
    samples: list[list[float]] = field(default_factory=list)
    layers: tuple[LayerTime, ...] = ()
    notes: dict[str, None] = field(default_factory=dict)
    error: RewriterError | None = None
    is_halved: bool = False

    def timing(self) -> Timing:
        if self.error is not None:
            return Timing(error=str(self.error), timed_out=isinstance(self.error, TrtexecTimeoutError))
        return Timing(
            tuple(map(tuple, self.samples)), layers=self.layers, notes=tuple(self.notes), is_halved=self.is_halved
        )


class TrtexecBackend(Backend):
    workers = 1

    def __init__(self, command: Sequence[str]) -> None:
        program = self._program = Trtexec(command)
        self._command, self._lock = program.command, threading.Lock()
        self._strongly_typed = program.is_always_strong or self._command.has("--stronglyTyped")
        on_a_dla = [word for word in self._command.words if word.startswith("--") and "DLA" in word]
        self.identity = {
            "gpu": program.gpu,
            "engine": "trtexec",
            "version": " ".join([program.version, *on_a_dla]),
            "driver": "unknown",
        }

    def _level(self, job: Job) -> int | None:
        """The user's own level counts. And their own timing cache must not get the kernels of a cheap build."""
        has_levels = self._program.engine == "tensorrt" and self._program.release >= FIRST_WITH_LEVELS
        return job.level if has_levels and not self._command.has(_LEVEL, "--timingCacheFile") else None

    def _cache(self, job: Job) -> CacheFile | None:
        if self._program.engine == "tensorrt-rtx" or self._command.has("--timingCacheFile", "--noBuilderCache"):
            return None
        return CacheFile(self.identity["gpu"], self.identity["version"], self._level(job), job.timing_cache)

    def _build(self, subject: _Subject, path: Path, job: Job, feed: Mapping[str, Array]) -> None:
        model = load(path)
        subject.inputs = real_inputs(model)
        subject.is_halved = self._strongly_typed and job.precision == "fp16"
        subject.folder.mkdir()
        engine, kept = subject.folder / "model.engine", job.kept_engine(path)
        if kept and kept.exists():
            shutil.copyfile(kept, engine)
            return
        quantized = any(node.op == "DequantizeLinear" for scope in model.scopes() for node in scope.nodes)
        flags = trtexec_flags.of_recipe(Recipe(fp16=job.precision == "fp16", int8=quantized), self._strongly_typed)
        if subject.is_halved:
            from rewriter.convert.fp16 import to_fp16

            model = load(to_fp16(to_proto(model)))
        if self._cache(job):
            flags.append(f"--timingCacheFile={subject.folder.with_name(_CACHE)}")
        if (level := self._level(job)) is not None:
            flags.append(f"{_LEVEL}={level}")
        save(model, subject.folder / "model.onnx")
        self._program.call(
            f"--onnx={subject.folder / 'model.onnx'}",
            f"--saveEngine={engine}",
            "--profilingVerbosity=detailed",
            *trtexec_flags.profile([dynamic(subject.inputs, each) for each in job.shapes]),
            *self._program.data(subject.inputs, feed, subject.folder),
            *flags,
            *trtexec_flags.plugins(job.plugins, self._program.major),
            *ONCE,
            seconds=job.seconds_left(MOST_SECONDS),
        )
        if kept:
            shutil.copyfile(engine, kept)

    def _build_all(self, subjects: Sequence[_Subject], job: Job, feed: Mapping[str, Array], cache: Path) -> None:
        """The command may not see the user's cache folder, so it works on a copy of the timing cache."""
        file = self._cache(job)
        if file and (stored := file.read()):
            cache.write_bytes(stored)
        with counting("building engines", len(subjects), job.progress) as bar:
            for subject, path in zip(subjects, job.models, strict=True):
                try:
                    self._build(subject, path, job, feed)
                except RewriterError as error:
                    subject.error = error
                else:
                    if file:
                        file.update(lambda _: cache.read_bytes())
                bar.update()

    def _loading(
        self, subject: _Subject, job: Job, shapes: Mapping[str, Shape], feed: Mapping[str, Array]
    ) -> list[str]:
        return [
            f"--loadEngine={subject.folder / 'model.engine'}",
            *trtexec_flags.sizes("--shapes", dynamic(subject.inputs, shapes)),
            *self._program.data(subject.inputs, feed, subject.folder),
            *trtexec_flags.plugins(job.plugins, self._program.major),
            *_TIMED,
        ]

    def _launching(self) -> list[str]:
        """As a CUDA graph, which is TensorRT 11's default, but which does not work with a DLA."""
        is_on_a_dla = self._command.has("--useDLACore")
        if self._program.major >= 11:
            return ["--noCudaGraph"] if is_on_a_dla else []
        return ["--useSpinWait"] if is_on_a_dla else ["--useCudaGraph", "--useSpinWait"]

    def _time(self, subject: _Subject, job: Job, loading: Sequence[str]) -> float:
        times = subject.folder / "times.json"
        times.unlink(missing_ok=True)
        arguments = *loading, *self._launching(), f"--exportTimes={times}"
        if _NO_GRAPH.search(self._program.call(*arguments, seconds=job.seconds_left(MOST_SECONDS))):
            subject.notes[_PLAIN] = None
        return statistics.median(read_times(times))

    def _profile(self, subject: _Subject, loading: Sequence[str]) -> None:
        times, info = subject.folder / "profile.json", subject.folder / "layers.json"
        try:
            self._program.call(
                *loading, "--profilingVerbosity=detailed", f"--exportProfile={times}", f"--exportLayerInfo={info}"
            )
            subject.layers = read_profile(times, info)
        except RewriterError as error:
            subject.notes[f"profiling failed: {error}"] = None

    def run(self, job: Job) -> list[Timing]:
        """Builds each engine once, then alternates between them. A sample is the median of one run of trtexec."""
        self._command.require_room_for(job.plugins)
        job = replace(job, shapes=job.shapes or ({},))
        cases = list(zip(job.shapes, feeds_of(job), strict=True))
        with self._lock, tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as folder:
            subjects = [_Subject(Path(folder, str(i)), samples=[[] for _ in cases]) for i in range(len(job.models))]
            self._build_all(subjects, job, cases[0][1], Path(folder, _CACHE))
            for index, case in enumerate(cases):
                for number in range(min(job.rounds, _MAX_RUNS)):
                    first = number % len(subjects) if subjects else 0
                    for subject in (s for s in subjects[first:] + subjects[:first] if s.error is None):
                        try:
                            loading = self._loading(subject, job, *case)
                            subject.samples[index].append(self._time(subject, job, loading))
                        except RewriterError as error:
                            subject.error = error
            for subject in subjects:
                if job.profile and subject.error is None:
                    self._profile(subject, self._loading(subject, job, *cases[0]))
            return [subject.timing() for subject in subjects]
