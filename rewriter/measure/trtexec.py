"""The backend that measures through a trtexec command of the user's."""

from __future__ import annotations

import re
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import TensorProto, helper

from rewriter.errors import MeasureError, RewriterError, brief
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.save import save, to_proto
from rewriter.graph.tensors import Array, Info, Shape
from rewriter.measure.exports import read_profile, read_times
from rewriter.measure.feeds import feeds_of
from rewriter.measure.jobs import Backend, Job, LayerTime, Timing
from rewriter.measure.progress import counting
from rewriter.measure.timing_cache import CacheFile
from rewriter.measure.trtexec_command import Command

_SECONDS = 3600  # for one command; a build on a small board is slow
_CACHE = "timing.cache"
_MAX_RUNS = 5  # each starts a process and loads the engine
_ONCE = ("--warmUp=0", "--duration=0", "--iterations=1")
_TIMED = ("--warmUp=200", "--duration=0", "--iterations=50")
_PLAIN = "trtexec could not run an engine as a CUDA graph, so its time includes launch overhead"
_NO_GRAPH = re.compile(r"CUDA graph capture.*failed|cannot be captured", re.IGNORECASE)


def _pairs(flag: str, values: Mapping[str, object]) -> list[str]:
    if any("," in name for name in values):
        raise MeasureError("trtexec cannot be given an input whose name has a comma")
    pairs = (f"'{name}':{value}" if ":" in name else f"{name}:{value}" for name, value in values.items())
    return [f"{flag}={','.join(pairs)}"] if values else []


@dataclass
class _Subject:
    """One model of a job, its files, and what has been measured of it."""

    folder: Path
    inputs: dict[str, Info] = field(default_factory=dict)
    samples: list[list[float]] = field(default_factory=list)
    layers: tuple[LayerTime, ...] = ()
    notes: dict[str, None] = field(default_factory=dict)
    error: str | None = None
    is_halved: bool = False

    def shapes(self, flag: str, shapes: Mapping[str, Shape]) -> list[str]:
        """trtexec refuses shapes for a static model."""
        dynamic = (name for name, info in self.inputs.items() if info.static is None and name in shapes)
        return _pairs(flag, {name: "x".join(map(str, shapes[name])) for name in dynamic})

    def data(self, feed: Mapping[str, Array]) -> list[str]:
        files = {name: self.folder / f"input{i}.bin" for i, name in enumerate(self.inputs) if name in feed}
        for name, file in files.items():
            feed[name].astype(helper.tensor_dtype_to_np_dtype(self.inputs[name].dtype)).tofile(file)
        return _pairs("--loadInputs", files)

    def timing(self) -> Timing:
        if self.error is not None:
            return Timing(error=self.error)
        return Timing(
            tuple(map(tuple, self.samples)), layers=self.layers, notes=tuple(self.notes), is_halved=self.is_halved
        )


class TrtexecBackend(Backend):
    """Every file that the command reads or writes lies under the temporary folder, and is named by its full path."""

    workers = 1

    def __init__(self, command: Sequence[str]) -> None:
        self._command, self._lock = Command(command), threading.Lock()
        log = self._probe()
        tag = re.search(r"\[TensorRT(.RTX)? v(\d{4,6})\]", log)
        if tag is None:
            raise MeasureError(
                f"{self._command.program} printed no TensorRT version; is it trtexec, version 8 or later?"
            )
        major, minor = divmod(int(tag[2]) // 100, 10 if len(tag[2]) == 4 else 100)
        self._major, is_rtx = major, bool(tag[1])
        self._strongly_typed = is_rtx or major >= 11 or self._command.has("--stronglyTyped")
        gpu = re.search(r"Selected Device: *(.*\S)", log)
        on_a_dla = [word for word in self._command.words if word.startswith("--") and "DLA" in word]
        self.identity = {
            "gpu": gpu[1] if gpu else "unknown",
            "engine": "trtexec",
            "version": " ".join([f"{major}.{minor}.{int(tag[2]) % 100}", *on_a_dla]),
            "driver": "unknown",
        }
        has_own_cache = self._command.has("--timingCacheFile", "--noBuilderCache")
        self._cache = None if is_rtx or has_own_cache else CacheFile(self.identity["gpu"], self.identity["version"])

    def _probe(self) -> str:
        """The log of a trivial model: it shows that the command works, and on what."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 16, 8, 8)) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
        with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as folder:
            Path(folder, "probe.onnx").write_bytes(model.SerializeToString())
            try:
                return self._call(f"--onnx={Path(folder, 'probe.onnx')}", *_ONCE)
            except MeasureError as error:
                remedy = f"check that the command runs, has a GPU, and sees {Path(folder).parent} under that path"
                raise MeasureError(f"{error}; {remedy}") from error

    def _call(self, *arguments: str) -> str:
        try:
            done = subprocess.run(
                self._command.followed_by(arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS,
            )
        except OSError as error:
            raise MeasureError(f"cannot run {self._command.program}: {error.strerror}") from error
        except subprocess.TimeoutExpired as error:
            raise MeasureError(f"trtexec did not finish within {_SECONDS} seconds") from error
        log = done.stdout.decode(errors="replace")
        if done.returncode or "&&&& FAILED" in log:
            causes = re.findall(r"\[E\] (.*\S)", log)[:1] or log.strip().splitlines()[-1:]
            raise MeasureError(brief(Exception(": ".join([f"trtexec failed (status {done.returncode})", *causes]))))
        return log

    def _plugins(self, job: Job) -> list[str]:
        return [f"{'--staticPlugins' if self._major >= 10 else '--plugins'}={library}" for library in job.plugins]

    def _build(self, subject: _Subject, path: Path, job: Job, feed: Mapping[str, Array]) -> None:
        model, flags = load(path), []
        if not self._strongly_typed:
            quantized = any(node.op == "DequantizeLinear" for scope in model.scopes() for node in scope.nodes)
            if job.precision == "fp16":
                flags.append("--fp16")
            if quantized:
                flags.append("--int8")
        elif job.precision == "fp16":
            from rewriter.convert.fp16 import to_fp16

            model, subject.is_halved = load(to_fp16(to_proto(model))), True
        if self._cache:
            flags.append(f"--timingCacheFile={subject.folder.with_name(_CACHE)}")
        subject.inputs = real_inputs(model)
        subject.folder.mkdir()
        save(model, subject.folder / "model.onnx")
        axes = {name: list(zip(*(each[name] for each in job.shapes), strict=True)) for name in job.shapes[0]}
        self._call(
            f"--onnx={subject.folder / 'model.onnx'}",
            f"--saveEngine={subject.folder / 'model.engine'}",
            "--profilingVerbosity=detailed",
            *subject.shapes("--minShapes", {name: tuple(map(min, sizes)) for name, sizes in axes.items()}),
            *subject.shapes("--optShapes", job.shapes[0]),
            *subject.shapes("--maxShapes", {name: tuple(map(max, sizes)) for name, sizes in axes.items()}),
            *subject.data(feed),
            *flags,
            *self._plugins(job),
            *_ONCE,
        )

    def _build_all(self, subjects: Sequence[_Subject], job: Job, feed: Mapping[str, Array], cache: Path) -> None:
        """The command may not see the user's cache folder, so it works on a copy of the timing cache."""
        if self._cache and (stored := self._cache.read()):
            cache.write_bytes(stored)
        with counting("building engines", len(subjects), job.progress) as bar:
            for subject, path in zip(subjects, job.models, strict=True):
                try:
                    self._build(subject, path, job, feed)
                except RewriterError as error:
                    subject.error = str(error)
                else:
                    if self._cache:
                        self._cache.update(lambda _: cache.read_bytes())
                bar.update()

    def _loading(
        self, subject: _Subject, job: Job, shapes: Mapping[str, Shape], feed: Mapping[str, Array]
    ) -> list[str]:
        engine = f"--loadEngine={subject.folder / 'model.engine'}"
        return [engine, *subject.shapes("--shapes", shapes), *subject.data(feed), *self._plugins(job), *_TIMED]

    def _time(self, subject: _Subject, loading: Sequence[str]) -> float:
        times = subject.folder / "times.json"
        times.unlink(missing_ok=True)
        defaults_from_11 = ["--useCudaGraph", "--useSpinWait"] if self._major < 11 else []
        if _NO_GRAPH.search(self._call(*loading, *defaults_from_11, f"--exportTimes={times}")):
            subject.notes[_PLAIN] = None
        return statistics.median(read_times(times))

    def _profile(self, subject: _Subject, loading: Sequence[str]) -> None:
        times, info = subject.folder / "profile.json", subject.folder / "layers.json"
        try:
            self._call(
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
                            subject.samples[index].append(self._time(subject, self._loading(subject, job, *case)))
                        except RewriterError as error:
                            subject.error = str(error)
            for subject in subjects:
                if job.profile and subject.error is None:
                    self._profile(subject, self._loading(subject, job, *cases[0]))
            return [subject.timing() for subject in subjects]
