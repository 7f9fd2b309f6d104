"""Builds an engine to keep through a trtexec command of the user's, and runs it."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rewriter.errors import InputError, MeasureError
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.save import save
from rewriter.graph.tensors import Array, Info
from rewriter.measure import trtexec_flags
from rewriter.measure.exports import read_outputs
from rewriter.measure.orders import Delivery, Order
from rewriter.measure.trtexec_flags import dynamic
from rewriter.measure.trtexec_program import ONCE, Trtexec, TrtexecError


class TrtexecMaker:
    """The command may see only the temporary folder, so the files that it reads are put beside the engine."""

    def __init__(self, command: Sequence[str]) -> None:
        self._program = Trtexec(command)
        self.engine, self.version, self.gpu = self._program.engine, self._program.version, self._program.gpu

    def make(self, order: Order) -> Delivery:
        model = load(order.model)
        save(model, path := order.engine.with_name("built.onnx"))
        inputs, program, recipe = real_inputs(model), self._program, order.recipe
        if recipe.calibration_cache is not None:
            copy = shutil.copyfile(recipe.calibration_cache, order.engine.with_name("calibration.cache"))
            recipe = replace(recipe, calibration_cache=str(copy))
        order.engine.unlink(missing_ok=True)
        try:
            program.call(
                f"--onnx={path}",
                f"--saveEngine={order.engine}",
                *trtexec_flags.of_recipe(recipe, program.is_always_strong or program.command.has("--stronglyTyped")),
                *trtexec_flags.profile([dynamic(inputs, each) for each in order.shapes]),
                *program.data(inputs, order.feeds[0], order.engine.parent),
                *trtexec_flags.plugins(order.plugins, program.major),
                *ONCE,
            )
        except TrtexecError as error:
            return Delivery(str(error), error.log)
        if not order.engine.is_file():
            return Delivery("trtexec ended without an error, but saved no engine")
        try:
            return Delivery(outputs=[self._run(order, inputs, feed) for feed in order.feeds if order.runs])
        except InputError as error:
            return Delivery(not_run=f"its outputs could not be read: {error}")
        except MeasureError as error:
            return Delivery(crash=str(error))

    def _run(self, order: Order, inputs: Mapping[str, Info], feed: Mapping[str, Array]) -> dict[str, Array]:
        exported = order.engine.with_name("outputs.json")
        exported.unlink(missing_ok=True)
        self._program.call(
            f"--loadEngine={order.engine}",
            *trtexec_flags.sizes("--shapes", dynamic(inputs, {name: value.shape for name, value in feed.items()})),
            *self._program.data(inputs, feed, order.engine.parent),
            *trtexec_flags.plugins(order.plugins, self._program.major),
            *ONCE,
            f"--exportOutput={exported}",
        )
        return read_outputs(exported)

    def close(self) -> None:
        """Nothing outlives a call."""
