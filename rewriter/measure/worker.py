"""The process that builds and times; `local.py` is the other side of the conversation."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rewriter.errors import MeasureError
from rewriter.files import replacing
from rewriter.graph.tensors import Array
from rewriter.measure.channel import Channel, explained, serve
from rewriter.measure.cuda import Cuda
from rewriter.measure.engine import Engine
from rewriter.measure.feeds import feeds_of, mismatch
from rewriter.measure.jobs import Job, Timing
from rewriter.measure.rounds import interleaved

if TYPE_CHECKING:
    from rewriter.measure.builder import Builder

_BUILD_THREADS = 4
_FOLDED = "every model had its shapes frozen and its constants folded, because the first does not build as it is"
_PLAIN = "timed with plain launches, which include the CPU's overhead, because an engine cannot run as a CUDA graph"

_OVERFLOW = (
    "the first model's outputs are empty or not finite on this data; give real data with --inputs to compare them"
)


class Run:
    """One job. A model that fails gets its error and drops out; the others go on."""

    def __init__(self, channel: Channel, builder: Builder, cuda: Cuda, job: Job) -> None:
        self._channel, self._builder, self._cuda, self._job = channel, builder, cuda, job
        self._engines: dict[int, Engine] = {}
        self.timings = [Timing() for _ in job.models]
        self._feeds = feeds_of(job)

    @contextmanager
    def _on(self, index: int, profiling: bool = False) -> Iterator[None]:
        """Work on one model, which takes the blame for an error or a crash."""
        self._channel.send("model", index)
        try:
            with explained():
                yield
        except MeasureError as error:
            try:
                self._cuda.synchronize()
            except MeasureError:
                raise error from None  # the context is lost, and the process with it
            if profiling:
                self._note(index, f"profiling failed: {error}")
            else:
                self.timings[index] = Timing(error=str(error))
            if index in self._engines:
                self._engines.pop(index).close()
        self._channel.send("model", None)

    def _note(self, index: int, note: str) -> None:
        if note not in self.timings[index].notes:
            self.timings[index] = replace(self.timings[index], notes=(*self.timings[index].notes, note))

    def _create(self, index: int, fold: bool) -> None:
        model = self._job.models[index]
        kept = self._job.kept_engine(model, ".folded" if fold else ".engine")
        if kept and kept.exists():
            serialized = kept.read_bytes()
        else:
            serialized = self._builder.build(model, self._job, self._feeds, fold)
            if kept:
                with replacing(kept) as stream:
                    stream.write(serialized)
        self._engines[index] = Engine(self._builder, self._cuda, serialized)

    def _create_all(self, parallel: bool, fold: bool) -> None:
        indices = range(len(self._job.models))
        if parallel:
            with ThreadPoolExecutor(_BUILD_THREADS) as pool:
                for future in [pool.submit(self._create, i, fold) for i in indices if i not in self._engines]:
                    with suppress(Exception):  # tried again below, alone, where the log tells whose error it is
                        future.result()
                    self._channel.send("model", None)
        for index in indices:
            if index not in self._engines:
                with self._on(index):
                    self._create(index, fold)
            self._channel.send("built", index + 1)

    def build(self, parallel: bool) -> None:
        """If the first model, the baseline, builds only with its constants folded, fold those of every model.

        TensorRT for RTX 1.6.1 needs this for Piper voices, where its builder fails a check on the rank of a bias.
        """
        self._create_all(parallel, fold=False)
        if not self.timings or self.timings[0].error is None or len(self._job.shapes) > 1:
            return
        failure = self.timings[0]
        with self._on(0):
            self._create(0, fold=True)
        if 0 not in self._engines:
            self.timings[0] = failure
            return
        for index in self._engines.keys() - {0}:
            self._engines.pop(index).close()
        self.timings = [Timing(notes=(f"{_FOLDED} ({failure.error})",)) for _ in self.timings]
        self._create_all(parallel, fold=True)

    def _feed(self, shape_index: int, profiling: bool = False) -> None:
        made: dict[Any, Array] = {}
        for index, engine in sorted(self._engines.items()):
            with self._on(index, profiling):
                engine.feed(self._job.shapes[shape_index], self._feeds[shape_index], made)

    def time(self, shape_index: int) -> None:
        self._feed(shape_index)
        outputs: dict[int, dict[str, Array]] = {}
        graphs = True
        with self._channel.gpu(exclusive=False):
            for index, engine in sorted(self._engines.items()):
                with self._on(index):
                    engine.bind()
                    captured = engine.capture()
                    outputs[index] = {n: v for n, v in engine.results().items() if n not in self._job.ranked}
                    graphs &= captured
        if not outputs:
            return
        launches = [self._engines[index].replay if graphs else self._engines[index].enqueue for index in outputs]
        with self._channel.gpu(exclusive=True), explained():
            samples = interleaved(launches, self._cuda.time, self._job.rounds, self._job.round_us)
        for index, figures in zip(outputs, samples, strict=True):
            timing = self.timings[index]
            error = None if 0 not in outputs else mismatch(outputs[0], outputs[index]) if index else 0.0
            worst = max((e for e in (error, timing.mismatch) if e is not None), default=None)
            self.timings[index] = replace(timing, samples_us=(*timing.samples_us, figures), mismatch=worst)
            if self._job.returns_data and not shape_index:
                fed = self._engines[index].inputs()
                self.timings[index] = replace(self.timings[index], inputs=fed, outputs=outputs[index])
            if error is None and outputs.get(0):
                self._note(index, _OVERFLOW)
            if not graphs:
                self._note(index, _PLAIN)

    def profile(self) -> None:
        if len(self._job.shapes) > 1:
            self._feed(0, profiling=True)
            for index, engine in sorted(self._engines.items()):
                with self._channel.gpu(exclusive=False), self._on(index, profiling=True):
                    engine.bind()
        for index, engine in sorted(self._engines.items()):
            with self._channel.gpu(exclusive=True), self._on(index, profiling=True):
                self.timings[index] = replace(self.timings[index], layers=engine.profile(), card=self._cuda.card())
            self._channel.send("timed", self.timings)

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()


def work(channel: Channel, builder: Builder, cuda: Cuda) -> None:
    identity = {"gpu": cuda.name(), "engine": sys.argv[1], "version": builder.version, "driver": cuda.driver()}
    channel.send("ready", identity)
    while True:
        job, parallel = channel.receive()[1]
        builder.load_plugins(job.plugins)
        run = Run(channel, builder, cuda, job)
        run.build(parallel)
        for shape_index in range(len(job.shapes)):
            run.time(shape_index)
        channel.send("timed", run.timings)  # safe from a crash in what follows
        if job.profile:
            run.profile()
        run.close()
        channel.send("done", run.timings)


def main(channel: Channel) -> None:
    cuda = Cuda()
    from rewriter.measure.builder import Builder  # slow, and pointless without a GPU

    with explained():
        builder = Builder(sys.argv[1], cuda.name())
    work(channel, builder, cuda)


if __name__ == "__main__":
    serve(main)
