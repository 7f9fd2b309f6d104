"""Converts to 16 bits what can bear it, and checks what that costs with each such tensor really rounded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnx import TensorProto

from rewriter.config.tolerances import Tolerances
from rewriter.convert.exact_integers import ROUNDINGS, places
from rewriter.convert.few_casts import narrow_steps
from rewriter.convert.flow import (
    JOIN,
    MOVES,
    SHAPE_READERS,
    Flow,
    Step,
    Tensor,
    data_of,
    downstream,
    outputs_of,
    upstream,
)
from rewriter.convert.fp16 import converted, flow_of
from rewriter.convert.front_ends import images, unactivated
from rewriter.convert.full_precision import Kept, Reason, also, by_structure, completed, quantized_layers
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import shape_sets
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.node import Node
from rewriter.graph.operators import COMPARISONS
from rewriter.graph.save import to_proto
from rewriter.graph.tensors import FLOATS, Shape
from rewriter.verify.culprits import Probe, fewest
from rewriter.verify.half_range import bright_feeds, peaks_on, too_large, too_small
from rewriter.verify.models import DIFFERENT, EQUIVALENT, Comparison, compare_models, progress_bar
from rewriter.verify.pair import Terms
from rewriter.verify.request import Request

TOLERANCES: dict[int, float] = {TensorProto.FLOAT16: 0.02, TensorProto.BFLOAT16: 0.05}  # relative L2 error of an output
_ATTEMPTS = 8
_FEW = 2  # layers


@dataclass(frozen=True)
class Halved:
    """`model` is None if there is nothing to convert, and `check` if nothing was checked."""

    model: Model | None
    kept: Kept
    check: Comparison | None = None


def halved(model: Model, narrow: int, request: Request, is_asked: Callable[[Node], bool], verify: bool) -> Halved:
    """`is_asked` tells the nodes that the user wants in FP32."""
    flow = flow_of(to_proto(model), narrow)
    flow.model.references = model.references
    kept = by_structure(flow, is_asked)
    if not verify:
        return Halved(_converted(flow, kept), kept)
    if flow.model.graph.opset != model.graph.opset:
        raised = compare_models(model, flow.model, _given(flow, request), request.feeds, Terms(brief=True))
        if raised.outcome == DIFFERENT:
            return Halved(
                flow.model, kept, replace(raised, message=f"in opset {flow.model.graph.opset}, {raised.message}")
            )
    result = _mended(flow, kept, request)
    if result.check and result.check.accepted and not request.feeds:
        peaks = _peaks(flow, bright_feeds(flow, result.check.accepted[0]))
        if (more := also(result.kept, too_large(peaks), Reason.BRIGHT)) != result.kept:
            return _mended(flow, more, request)
    return result


def _given(flow: Flow, request: Request) -> list[dict[str, Shape]]:
    return shape_sets(flow.model, request.shapes) if request.shapes else []


def _peaks(flow: Flow, feeds: Sequence[Feed]) -> dict[Tensor, float]:
    """BF16 has the range of FP32, so no magnitude matters to it."""
    return peaks_on(flow, feeds) if flow.narrow == TensorProto.FLOAT16 else {}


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
        peaks = _peaks(flow, [found.feed])
        more = also(kept, too_large(peaks), Reason.MEASURED)
        if more == kept and (excused := _excused(flow, half, found, request)):
            return replace(result, check=excused)
        if more == kept:
            more = _with_culprits(flow, kept, _suspects(flow, too_small(peaks)), found.feed, request)
        if more == kept:
            break
        kept = more
    return result


def _suspects(flow: Flow, underflowing: Sequence[Step]) -> Iterator[tuple[Iterable[Step], Reason]]:
    """Groups of steps that are known to cause errors, the cheapest first, and at last all steps."""
    yield underflowing, Reason.MEASURED
    yield quantized_layers(flow), Reason.QUANTIZED
    yield unactivated(flow, images(flow))[0], Reason.OFFSET
    roundings = [step for step in flow.steps if step.op in ROUNDINGS | COMPARISONS | {"QuantizeLinear"}]
    yield upstream([*places(flow), *data_of(roundings)], lambda step: True), Reason.ROUNDED
    yield [step for step in flow.steps if step.op == JOIN or any(t.scope.parent for t in step.outputs)], Reason.SUBGRAPH
    yield flow.steps, Reason.ERROR


def _with_culprits(
    flow: Flow, kept: Kept, groups: Iterable[tuple[Iterable[Step], Reason]], feed: Feed, request: Request
) -> Kept:
    """With the few steps in FP32 that make the error on a feed too large. They are of the first group that does."""
    with progress_bar("looking for the nodes that need FP32", "trials", request.progress) as bar:
        probe = Probe(flow.model, feed, replace(_terms(flow, request), tick=bar.update))

        def suffices(steps: Sequence[Step]) -> bool:
            half = _converted(flow, completed(flow, also(kept, steps, Reason.ERROR)))
            return half is None or probe.holds(half)

        for steps, reason in groups:
            suspects = [step for step in also(kept, steps, reason) if step not in kept]
            if suspects and suffices(suspects):
                more = also(kept, _fewest(flow, kept, suspects, suffices), reason)
                return more if reason is not Reason.ERROR or _are_few(flow, more, more.keys() - kept.keys()) else kept
    return kept


def _fewest(flow: Flow, kept: Kept, suspects: list[Step], suffices: Callable[[Sequence[Step]], bool]) -> list[Step]:
    """A kept step takes its neighbours along to spare casts, so the cause may be among those."""

    def taken_along(found: Sequence[Step]) -> list[Step]:
        narrow = narrow_steps(flow, completed(flow, also(kept, found, Reason.ERROR)))
        return [step for step in suspects if step not in narrow and step not in found and not step.is_layer]

    found = fewest(suspects, suffices)
    if any(step.is_layer for step in found) and (along := taken_along(found)):
        found = fewest([*along, *sorted(found, key=lambda step: step.is_layer)], suffices)
    is_wide = {*found, *taken_along(found)}.__contains__
    between = downstream(outputs_of(found), is_wide).keys() & upstream(data_of(found), is_wide).keys()
    return [step for step in suspects if step in found or step in between]


def _are_few(flow: Flow, kept: Kept, culprits: Collection[Step]) -> bool:
    """An error that most layers share has no cause to name."""
    layers = [step for step in flow.steps if step.is_layer] or flow.steps
    count = sum(step in culprits for step in layers)
    return count <= max(_FEW, len(layers) / 2) and bool(narrow_steps(flow, completed(flow, kept)))


def _float_source(tensor: Tensor) -> Tensor | None:
    """The nearest floating-point tensor whose values decide those of this one."""
    while tensor.dtype not in FLOATS:
        step = tensor.maker
        given = [each for each in step.inputs if each and not each.is_fixed] if step else []
        if step is None or not given or step.op in SHAPE_READERS | {JOIN}:
            return None
        tensor = given[0]
    return tensor


def _terms(flow: Flow, request: Request, further: Sequence[Tensor] = ()) -> Terms:
    """Other outputs than floats tip too easily to compare, so the tensors that they are made from stand in for them."""
    sources = [each.origin() for each in (*map(_float_source, flow.results), *further) if each]
    names = dict.fromkeys(each.name for each in sources if each.scope is flow.model.graph)
    outputs = {each.origin().name for each in flow.results}
    inner = [(name, name) for name in names if name not in outputs]
    return Terms(request.tolerances, TOLERANCES[flow.narrow], inner=inner)


def _compare(flow: Flow, half: Model, request: Request, further: Sequence[Tensor] = ()) -> Comparison:
    with progress_bar("checking the conversion", "inputs", request.progress) as bar:
        terms = replace(_terms(flow, request, further), tick=bar.update)
        return compare_models(flow.model, half, _given(flow, request), request.feeds, terms)


def _logits(output: Tensor) -> Tensor | None:
    while output.maker and output.maker.op in MOVES - {JOIN} and len(output.maker.data) == 1:
        output = output.maker.data[0]
    return output.maker.input(0) if output.maker and output.maker.op == "Sigmoid" else None


def _excused(flow: Flow, half: Model, failed: Comparison, request: Request) -> Comparison | None:
    """A check that holds, if the one that failed did so only because its data was made up."""
    if any(failed.feed is feed for feed in request.feeds):
        return None
    if request.feeds and failed.errors:
        note = f"the conversion holds on --inputs; on made-up data, {failed.message}"
        return Comparison(EQUIVALENT, "the given inputs agree", failed.errors, notes=(note,))
    # A detector finds nothing in noise, and the relative error of its tiny scores says nothing of real ones.
    scores = {each.name: logits for each in flow.results if (logits := _logits(each))}
    if not scores or request.tolerances:
        return None
    tolerances = Tolerances(atol=dict.fromkeys(scores, 1.0))  # which leaves only the test that they are finite
    found = _compare(flow, half, replace(request, tolerances=tolerances), list(scores.values()))
    errors = {name: error for name, error in found.errors.items() if name not in scores}
    return replace(found, message="made-up inputs agree, with scores compared ahead of their Sigmoid", errors=errors)
