"""Converts to FP16 what can bear it, and checks what that costs with each FP16 tensor really rounded."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from rewriter.convert.fp16 import is_half_already
from rewriter.convert.full_precision import keep_in_fp32, norms, reading_out_of_range, touching
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import shape_sets
from rewriter.graph.load import load
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.save import to_proto
from rewriter.graph.tensors import FLOATS
from rewriter.text import counted
from rewriter.verify.models import DIFFERENT, Comparison, compare_models, progress_bar
from rewriter.verify.pair import Terms, peak_nodes, peak_of
from rewriter.verify.partial_sums import FP16_LIMIT
from rewriter.verify.request import Request
from rewriter.verify.runtime import RunError, Runner, quiet

TOLERANCE = 0.02  # relative L2 error of each output
_LARGE = FP16_LIMIT / 4  # leaves room for other data
_SMALL = float(np.finfo(np.float16).tiny)
_ATTEMPTS = 4
_NAMED = 3  # nodes in a note


def _out_of_range(model: Model, feeds: Sequence[Feed]) -> list[Node]:
    """The nodes that make or read a tensor that FP16 cannot hold on these feeds, or only just."""
    graph = model.graph
    made = [name for node in graph.nodes for name in node.outputs if not graph.is_constant(name)]
    names = [name for name in (*feeds[0], *made) if graph.info(name).dtype in FLOATS]
    peaks = dict.fromkeys(names, 0.0)
    with quiet(), ExitStack() as cleanup, suppress(RunError):
        run = Runner(model, cleanup, extra=peak_nodes(names))
        for outputs in map(run, feeds):
            peaks = {name: max(peak, peak_of(outputs, name)) for name, peak in peaks.items()}
    unfit = [name for name, peak in peaks.items() if peak > _LARGE or 0 < peak < _SMALL]
    return touching(graph, unfit) + reading_out_of_range(model)


def _float_source(graph: Scope, name: str) -> str | None:
    """The nearest floating-point tensor whose values decide those of `name`."""
    while graph.info(name).dtype not in FLOATS:
        node = graph.producer(name)
        if node is None or node.op in ("Shape", "Size"):
            return None
        name = next((each for each in node.inputs if each and not graph.is_constant(each)), "")
    return name


def _decisive(source: Model, half: Model) -> list[tuple[str, str]]:
    """The tensors of both models from which other outputs than floats are made. Those tip too easily to compare."""
    pairs = {}
    for name in source.graph.outputs:
        first, second = _float_source(source.graph, name), _float_source(half.graph, name)
        if first and second and not source.graph.is_output(first):
            pairs[first] = second
    return list(pairs.items())


def _converted(model: Model, source: Model, kept: Collection[Node]) -> Model:
    half = keep_in_fp32(source, kept)
    half.references = model.references
    half.external, half.graph.changed = model.external, True
    return half


def _check(source: Model, half: Model, request: Request) -> Comparison:
    given = shape_sets(source, request.shapes) if request.shapes else []
    with progress_bar("checking FP16", "inputs", request.progress) as bar:
        terms = Terms(request.tolerances, TOLERANCE, inner=_decisive(source, half), tick=bar.update)
        return compare_models(source, half, given, request.feeds, terms)


def _kept_note(nodes: Collection[Node], reason: str) -> list[str]:
    if not nodes:
        return []
    names = ", ".join(f"'{node.name}'" for node in list(nodes)[:_NAMED])
    if len(nodes) > _NAMED:
        names += f" and {len(nodes) - _NAMED} more"
    return [f"--to-fp16 kept {counted(len(nodes), 'node')} in FP32, {reason}: {names}"]


def halved(model: Model, request: Request, verify: bool) -> tuple[Model, list[str]]:
    """The model in FP16, and sentences on what that cost and on what stayed in FP32."""
    proto = to_proto(model)
    if is_half_already(proto):
        return model, ["--to-fp16 changed nothing: the weights are in half precision already"]
    source = load(proto)
    source.references = model.references
    in_norms, unfit = dict.fromkeys(norms(source)), dict[Node, None]()
    norm_note = _kept_note(in_norms, "as the squares in a spelled-out norm would overflow FP16")
    half = _converted(model, source, in_norms)
    if not verify:
        return half, ["converted to FP16, which is lossy; the error was not checked", *norm_note]
    found = _check(source, half, request)
    for _ in range(_ATTEMPTS):
        if found.outcome != DIFFERENT or found.feed is None:
            break
        more = [node for node in _out_of_range(source, [found.feed]) if node not in in_norms and node not in unfit]
        if not more:
            break
        unfit.update(dict.fromkeys(more))
        half = _converted(model, source, in_norms | unfit)
        found = _check(source, half, request)
    if not found:
        kind = NotEquivalentError if found.outcome == DIFFERENT else UnverifiedError
        raise kind(f"--to-fp16 failed its check: {found.message}; drop the flag, or check on real data with --inputs")
    if request.tolerances:
        cost = "each output is within its tolerance"
    else:
        error = max(error for error, _ in found.errors.values())
        cost = f"the relative L2 error is {error:.2g} (at most {TOLERANCE} allowed)"
    range_note = _kept_note(unfit, "as their values would overflow or underflow FP16")
    return half, [f"converted to FP16, which is lossy: {cost}", *norm_note, *range_note, *found.notes]
