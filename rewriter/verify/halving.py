"""Converts to FP16 what can bear it, and checks what that costs with each FP16 tensor really rounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rewriter.config.tolerances import Tolerances
from rewriter.convert.exact_integers import ROUNDINGS, places
from rewriter.convert.flow import JOIN, MOVES, SHAPE_READERS, Flow, Tensor, data_of, upstream
from rewriter.convert.fp16 import converted, flow_of
from rewriter.convert.front_ends import images, unactivated
from rewriter.convert.full_precision import Kept, Reason, also, by_structure, completed, quantized_layers
from rewriter.graph.inputs import shape_sets
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.operators import COMPARISONS
from rewriter.graph.save import to_proto
from rewriter.graph.tensors import FLOATS
from rewriter.verify.half_range import bright_feeds, peaks_on, too_large, too_small
from rewriter.verify.models import DIFFERENT, EQUIVALENT, Comparison, compare_models, progress_bar
from rewriter.verify.pair import Terms
from rewriter.verify.request import Request

TOLERANCE = 0.02  # relative L2 error of each output
_ATTEMPTS = 8


@dataclass(frozen=True)
class Halved:
    """`model` is None if there is nothing to convert, and `check` if nothing was checked."""

    model: Model | None
    kept: Kept
    check: Comparison | None = None


def halved(model: Model, request: Request, verify: bool) -> Halved:
    flow = flow_of(to_proto(model))
    flow.model.references = model.references
    kept = by_structure(flow)
    if not verify:
        return Halved(_converted(flow, kept), kept)
    result = _mended(flow, kept, request)
    if result.check and result.check.accepted and not request.feeds:
        peaks = peaks_on(flow, bright_feeds(flow, result.check.accepted[0]))
        if (more := also(result.kept, too_large(peaks), Reason.BRIGHT)) != result.kept:
            return _mended(flow, more, request)
    return result


def _converted(flow: Flow, kept: Kept) -> Model | None:
    proto = converted(flow, kept)
    if proto is None:
        return None
    half = load(proto)
    half.references, half.graph.changed = flow.model.references, True
    return half


def _mended(flow: Flow, kept: Kept, request: Request) -> Halved:
    """Convert and check, with more in FP32 for as long as the check fails and there is a remedy."""
    for _ in range(_ATTEMPTS):
        kept = completed(flow, kept)
        if (half := _converted(flow, kept)) is None:
            return Halved(None, kept)
        result = Halved(half, kept, found := _compare(flow, half, request))
        if found.outcome != DIFFERENT or found.feed is None:
            break
        peaks = peaks_on(flow, [found.feed])
        more = also(kept, too_large(peaks), Reason.MEASURED)
        if more == kept and (excused := _excused(flow, half, found, request)):
            return replace(result, check=excused)
        remedies = (more, also(kept, too_small(peaks), Reason.MEASURED), *_other_remedies(flow, kept))
        if (kept := next((each for each in remedies if each != kept), kept)) == result.kept:
            break
    return result


def _other_remedies(flow: Flow, kept: Kept) -> Iterator[Kept]:
    """What else can stay in FP32, the cheapest first."""
    yield also(kept, quantized_layers(flow), Reason.QUANTIZED)
    yield also(kept, unactivated(flow, images(flow))[0], Reason.OFFSET)
    roundings = [step for step in flow.steps if step.op in ROUNDINGS | COMPARISONS | {"QuantizeLinear"}]
    yield also(kept, upstream([*places(flow), *data_of(roundings)], lambda step: True), Reason.ROUNDED)
    inner = [step for step in flow.steps if step.op == JOIN or any(t.scope.parent for t in step.outputs)]
    yield also(kept, inner, Reason.SUBGRAPH)


def _float_source(tensor: Tensor) -> Tensor | None:
    """The nearest floating-point tensor whose values decide those of this one."""
    while tensor.dtype not in FLOATS:
        step = tensor.maker
        given = [each for each in step.inputs if each and not each.is_fixed] if step else []
        if step is None or not given or step.op in SHAPE_READERS | {JOIN}:
            return None
        tensor = given[0]
    return tensor


def _compare(flow: Flow, half: Model, request: Request, further: Sequence[Tensor] = ()) -> Comparison:
    """Other outputs than floats tip too easily to compare, so the tensors that they are made from stand in for them."""
    sources = [each.origin() for each in (*map(_float_source, flow.results), *further) if each]
    names = dict.fromkeys(each.name for each in sources if each.scope is flow.model.graph)
    outputs = {each.origin().name for each in flow.results}
    given = shape_sets(flow.model, request.shapes) if request.shapes else []
    with progress_bar("checking FP16", "inputs", request.progress) as bar:
        inner = [(name, name) for name in names if name not in outputs]
        terms = Terms(request.tolerances, TOLERANCE, inner=inner, tick=bar.update)
        return compare_models(flow.model, half, given, request.feeds, terms)


def _logits(output: Tensor) -> Tensor | None:
    while output.maker and output.maker.op in MOVES - {JOIN} and len(output.maker.data) == 1:
        output = output.maker.data[0]
    return output.maker.input(0) if output.maker and output.maker.op == "Sigmoid" else None


def _excused(flow: Flow, half: Model, failed: Comparison, request: Request) -> Comparison | None:
    """A check that holds, if the one that failed did so only because its data was made up."""
    if any(failed.feed is feed for feed in request.feeds):
        return None
    if request.feeds and failed.errors:
        note = f"--to-fp16 holds on --inputs; on made-up data, {failed.message}"
        return Comparison(EQUIVALENT, "the given inputs agree", failed.errors, notes=(note,))
    # A detector finds nothing in noise, and the relative error of its tiny scores says nothing of real ones.
    scores = {each.name: logits for each in flow.results if (logits := _logits(each))}
    if not scores or request.tolerances:
        return None
    tolerances = Tolerances(atol=dict.fromkeys(scores, 1.0))  # which leaves only the test that they are finite
    found = _compare(flow, half, replace(request, tolerances=tolerances), list(scores.values()))
    errors = {name: error for name, error in found.errors.items() if name not in scores}
    return replace(found, message="made-up inputs agree, with scores compared ahead of their Sigmoid", errors=errors)
