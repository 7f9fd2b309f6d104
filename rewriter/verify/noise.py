"""Copies of a model with noise in place of rounding errors. How far they move an output tells what rounding can do."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from rewriter.graph import operators
from rewriter.graph.feeds import Feed
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.graph.tensors import FLOATS
from rewriter.runtime.steps import Replacement, Steps
from rewriter.runtime.variants import mended
from rewriter.verify.precision import APPROXIMATED, APPROXIMATION

_TRANSFORMS = frozenset({"DFT", "STFT"})
_SUMS = operators.WEIGHTED | _TRANSFORMS | {"Attention"}
_SHAKEN = _SUMS | operators.MEANS | APPROXIMATED | {"BatchNormalization", "Resize"}
# Their last bit can depend on an element's place, as vector and scalar code round differently.
_INEXACT = APPROXIMATED | operators.SELF_NORMS
_INEXACT |= {"Exp", "Pow", "GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum", "Softmax"}


def _noisy_type(graph: Scope, node: Node, chosen: Collection[str]) -> int:
    """The type of the node's result if it gets noise, and otherwise 0."""
    if node.op not in chosen or len(node.outputs) != 1 or graph.is_constant(node.outputs[0]):
        return 0
    dtype = graph.info(node.outputs[0]).dtype
    return dtype if dtype in FLOATS else 0


def _wave(steps: Steps, phase: str, seed: int, size: float) -> str:
    """Noise as a fast sine: ONNX Runtime lacks the random operators in some opsets."""
    angle = steps.op("Mul", phase, steps.constant(1009 + 373 * seed))
    return steps.op("Mul", steps.op("Sin", angle), steps.constant(size * math.sqrt(2)))


def jittered(size: float, seed: int, base: Replacement) -> Replacement:
    """Adds noise as another order of the work would, so that it also differs between equal elements.

    A sum of products gets `size` times the mean magnitude of all, and another inexact result `size` times its own.
    """

    def replace(graph: Scope, node: Node) -> list[NodeProto] | None:
        dtype = _noisy_type(graph, node, _SUMS | _INEXACT)
        if not dtype:
            return list(base(graph, node) or ())
        steps, data = Steps(node.outputs[0] + ":noise"), node.inputs[0]
        result = steps.cast(mended(graph, node, steps, data) or steps.copy(node, data))
        magnitude = steps.op("Min", steps.op("Abs", result), steps.constant(1e30))
        if node.op in _SUMS:
            magnitude = steps.op("ReduceMean", magnitude, keepdims=0)
        else:  # a whole number is exact, and may be a count
            fraction = steps.op("Sub", magnitude, steps.op("Floor", magnitude))
            magnitude = steps.op("Mul", magnitude, steps.op("Sign", fraction))
        places = steps.cast(steps.places(steps.op("Shape", result)))
        phase = steps.op("Sqrt", steps.op("Add", places, steps.constant(2)))
        noise = steps.op("Mul", _wave(steps, phase, seed, size), magnitude)
        steps.cast(steps.op("Add", result, noise), dtype)
        return steps.giving(node.outputs[0])

    return replace


def _relative_noise(steps: Steps, values: str, seed: int, size: float) -> str:
    magnitude = steps.op("Min", steps.op("Max", steps.op("Abs", values), steps.constant(1e-30)), steps.constant(1e30))
    return _wave(steps, steps.op("Log", magnitude), seed, size)


def shaken(size: float, seed: int, base: Replacement) -> Replacement:
    """Changes each element that goes into a layer, or comes out, by about `size` of itself.

    No element's noise depends on another's size, so each of an output's moves in proportion to the terms that make it.
    """

    def replace(graph: Scope, node: Node) -> list[NodeProto] | None:
        dtype = _noisy_type(graph, node, _SHAKEN)
        if not dtype:
            return list(base(graph, node) or ())
        steps = Steps(node.outputs[0] + ":noise")

        def shake(name: str, absolute: float = 0.0) -> str:
            values = steps.cast(name)
            noise = _relative_noise(steps, values, seed, size)
            moved = steps.op("Mul", values, steps.op("Add", noise, steps.constant(1)))
            if absolute:
                moved = steps.op("Add", moved, steps.constant(math.copysign(absolute, size)))
            return steps.cast(moved, dtype)

        data = shake(node.inputs[0])
        result = mended(graph, node, steps, data) or steps.copy(node, data)
        if node.op in _TRANSFORMS:  # each bin has the rounding error of its frame, also one that is zero by symmetry
            level = steps.op("ReduceMean", steps.op("Abs", steps.cast(result)), keepdims=0)
            result = steps.op("Add", steps.cast(result), steps.op("Mul", level, steps.constant(size)))
        shake(result, APPROXIMATION if node.op in APPROXIMATED else 0.0)
        return steps.giving(node.outputs[0])

    return replace


def shaken_feed(feed: Feed, size: float, seed: int) -> Feed:
    """The same for the inputs. Whole numbers stay, as they may be masks or counts."""
    random, result = np.random.default_rng(seed), dict(feed)
    for name, value in feed.items():
        if value.dtype.kind == "f" and not np.array_equal(value, np.round(value)):
            result[name] = np.asarray(value * (1 + size * random.standard_normal(value.shape)), value.dtype)
    return result
