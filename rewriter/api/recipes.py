"""How a release of TensorRT must be set up to build the written model in the run's precision."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from rewriter.api.run import Run
from rewriter.config.choices import is_dla
from rewriter.convert.full_precision import is_marked_as_kept
from rewriter.graph import operators
from rewriter.graph.inputs import shape_sets, usual_precision
from rewriter.graph.model import Model
from rewriter.graph.precisions import HALVES, computes_in
from rewriter.graph.tensors import Shape
from rewriter.measure.orders import Recipe
from rewriter.pass_api.target import Target, has_strong_types
from rewriter.support.blockers import of_node
from rewriter.support.table import takes

_FIRST_STRONGLY_TYPED = (10, 0)
_UNSIGNED_OR_ASYMMETRIC = frozenset({"quantizer/asymmetric", "quantizer/uint8", "quantizer/uint8-weights"})


def _kept_nodes(model: Model) -> tuple[str, ...]:
    return tuple(node.name for scope in model.scopes() for node in scope.nodes if is_marked_as_kept(node))


def _is_asymmetric(model: Model, target: Target) -> bool:
    """Whether it has Q/DQ nodes that a GPU would not take, and that this DLA does."""
    gpu = Target("tensorrt", target.precision)
    nodes = [(scope, node) for scope in model.scopes() for node in scope.nodes if node.op in operators.QUANTIZERS]
    refused = {blocker.key for scope, node in nodes for blocker in of_node(scope, node, gpu)}
    return takes("quantizer/asymmetric", target) and not refused.isdisjoint(_UNSIGNED_OR_ASYMMETRIC)


def recipe_for(run: Run, target: Target) -> Recipe:
    """From release 10 on, a file that says its own precision is built strongly typed."""
    model, settings = run.output, run.settings
    types = {info.dtype for scope in model.scopes() for info in scope.infos.values()}
    is_on_a_dla, kept = is_dla(target.name), _kept_nodes(model)
    place = Recipe(dla=is_on_a_dla, asymmetric=is_on_a_dla and _is_asymmetric(model, target))
    is_typed = bool(settings.narrowing or kept) or (target.precision == "tf32" and not types.isdisjoint(HALVES))
    can_be_typed = not is_on_a_dla and (target.tensorrt_version or _FIRST_STRONGLY_TYPED) >= _FIRST_STRONGLY_TYPED
    if has_strong_types(target) or (can_be_typed and (is_typed or computes_in(model, TensorProto.BFLOAT16))):
        return replace(place, strongly_typed=True)
    return replace(
        place,
        fp16=target.precision != "tf32" or TensorProto.FLOAT16 in types,
        bf16=TensorProto.BFLOAT16 in types,
        int8=target.precision == "int8" and (is_on_a_dla or bool(run.calibration) or usual_precision(model) == "int8"),
        in_fp32=() if is_on_a_dla else kept,
        calibration_cache=None if settings.calibration_cache is None else os.fspath(settings.calibration_cache),
    )


def profile_of(run: Run) -> Sequence[dict[str, Shape]]:
    """The sets of shapes that the engine must take. Without any that were asked for, those of the user's data."""
    of_the_data = [{name: value.shape for name, value in feed.items() if all(value.shape)} for feed in run.feeds or ()]
    sets = shape_sets(run.output, run.test_shapes or of_the_data)
    return [each for number, each in enumerate(sets) if each not in sets[:number]]
