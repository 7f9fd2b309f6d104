"""Runs models to find what removing Q/DQ nodes costs, and how large the tensors without a scale get."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
from onnx import TensorProto

from rewriter.convert.bounds import Bounds
from rewriter.errors import UnverifiedError
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.node import bodies_of
from rewriter.graph.save import to_proto
from rewriter.graph.tensors import Shape
from rewriter.runtime.runner import RunError, Runner, quiet
from rewriter.runtime.steps import Steps
from rewriter.verify.accuracy import Outputs, is_float, overall_error
from rewriter.verify.data import generate
from rewriter.verify.pair import peak_nodes, peak_of

_ROUNDED = ":rounded"


def random_feed(model: Model, shapes: Mapping[str, Shape], ranges: Mapping[str, Bounds]) -> Feed:
    """Random inputs. One that is quantized fills its quantizer's range, as data like the calibration's would."""
    inputs = real_inputs(model)
    if lacking := [name for name in inputs if name not in shapes]:
        raise UnverifiedError(f"the rank of '{lacking[0]}' is not known; give --shape or --inputs, or --no-verify")
    feed, random = generate(inputs, shapes, "signed", 0, {}), np.random.default_rng(0)
    for name, (low, high) in ranges.items():
        feed[name] = np.asarray(random.uniform(low, high, shapes[name]), feed[name].dtype)
    return feed


def _outputs(model: Model, feeds: Sequence[Feed], watched: Sequence[str] = ()) -> list[Outputs]:
    try:
        with quiet(), ExitStack() as cleanup:
            run = Runner(model, cleanup, extra=peak_nodes(watched))
            return [{name: value.copy() for name, value in run(feed).items()} for feed in feeds]
    except RunError as error:
        raise UnverifiedError(
            f"the model could not be run to measure the conversion: {error}; "
            "give data that it takes with --inputs, or use --no-verify without --inputs"
        ) from error


def peaks(model: Model, names: Sequence[str], feeds: Sequence[Feed]) -> dict[str, float]:
    """The largest magnitude of each tensor, unless it is zero or not finite."""
    runs = _outputs(model, feeds, names)
    found = {name: max(peak_of(outputs, name) for outputs in runs) for name in names}
    return {name: peak for name, peak in found.items() if 0 < peak < math.inf}


def errors(reference: Model, other: Model, feeds: Sequence[Feed]) -> dict[str, float]:
    """For each floating-point output whose shape stays the same, its greatest relative L2 error on these feeds."""
    found: dict[str, float] = {}
    for expected, actual in zip(_outputs(reference, feeds), _outputs(other, feeds), strict=True):
        for name, value in expected.items():
            if is_float(value) and name in actual and value.shape == actual[name].shape:
                with quiet():
                    found[name] = max(found.get(name, 0.0), overall_error(value, actual[name]))
    return found


def simulated(model: Model, scales: Mapping[str, float]) -> Model:
    """A copy that rounds each tensor with a scale to INT8, but not one that a subgraph reads."""
    graph, proto = model.graph, to_proto(model)
    names = {name for name in scales if not any(map(bodies_of, graph.consumers(name)))}
    added = []

    def add_pair(name: str, source: str, result: str) -> None:
        steps = Steps(name + _ROUNDED)
        scale, zero = steps.constant(scales[name]), steps.constant(0, np.int8)
        integers = steps.op("QuantizeLinear", steps.cast(source), scale, zero)
        steps.cast(steps.op("DequantizeLinear", integers, scale, zero), graph.info(name).dtype or TensorProto.FLOAT)
        added.extend(steps.giving(result))

    inputs = names.intersection(graph.inputs)
    for name in inputs:
        add_pair(name, name, name + _ROUNDED)
    for node in proto.graph.node:
        node.input[:] = [name + _ROUNDED if name in inputs else name for name in node.input]
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = f"{name}:exact"
                add_pair(name, node.output[index], name)
    proto.graph.node.extend(added)
    copy = load(proto)
    copy.references, copy.graph.changed = model.references, True  # so that it is written in order
    return copy
