"""Opens what builds an engine to keep: the installed TensorRT, in a process that may crash, or a trtexec command."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from rewriter.errors import MeasureError, restated, without_folders
from rewriter.measure.orders import Delivery, Maker, Order
from rewriter.measure.process import START_SECONDS, Worker, WorkerLostError, engines_for, for_a_worker
from rewriter.measure.trtexec_maker import TrtexecMaker

_BUILD_SECONDS = 4 * 3600.0  # a large model on a small board


class LocalMaker:
    def __init__(self, engine: str, seconds: float = _BUILD_SECONDS) -> None:
        self.engine, self.version, self.gpu = engine, "", ""
        self._seconds = seconds
        self._worker: Worker | None = self._start()

    def _start(self) -> Worker:
        with restated(OSError, "cannot start a process for TensorRT", MeasureError):
            worker = Worker("rewriter.measure.workshop", self.engine)
        try:
            self.version, self.gpu = worker.receive(START_SECONDS)[1]
        except BaseException as error:
            worker.close()
            if isinstance(error, WorkerLostError):
                raise MeasureError(str(error)) from error
            raise
        return worker

    def make(self, order: Order) -> Delivery:
        worker = self._worker = self._worker or self._start()
        cache = order.recipe.calibration_cache
        recipe = replace(order.recipe, calibration_cache=cache and os.path.abspath(cache))
        worker.send("order", replace(order, recipe=recipe, plugins=for_a_worker(order.plugins)))
        kind = ""
        try:
            while kind != "done":
                kind, value = worker.receive(self._seconds)
        except WorkerLostError as error:
            self.close()
            return Delivery(crash=str(error)) if kind == "built" else Delivery(str(error))
        delivery: Delivery = value
        return replace(delivery, error=without_folders(delivery.error))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None


def open_maker(target: str, trtexec: Sequence[str] | None = None) -> Maker:
    """The target's own TensorRT if that starts here, or else the other. Close it after use."""
    if trtexec is not None:
        return TrtexecMaker(trtexec)
    failures = []
    for engine in engines_for(target):
        try:
            return LocalMaker(engine)
        except MeasureError as error:
            failures.append(str(error))
    remedy = "install trt-rewriter[tensorrt] or trt-rewriter[tensorrt-rtx], or build through --trtexec"
    raise MeasureError(f"--save-engine cannot build: {failures[0] if failures else f'no TensorRT; {remedy}'}")
