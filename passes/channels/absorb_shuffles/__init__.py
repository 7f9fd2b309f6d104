"""Absorbs channel shuffles, Gathers, Splits and Slices into the weights of the convolutions around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from rewriter.pass_api import Candidate, Context, Example, Graph, Node, Pass, Refusal, Traits, operators
from rewriter.pass_api.internal import counted, round_up

from ...common.marks import KEPT_APART
from ...common.traits import only_on_classic
from . import lanes
from .families import Analysis, Family
from .rewrite import Form, build
from .selections import selection_at

_WIDE_MULTIPLE = 32
_SLACK = 4  # see Form.slack; without a limit, the work of a chain of units would grow with its square


class AbsorbShuffles(Pass):
    """TensorRT runs a channel shuffle as a copy, usually with reformats beside it, and the DLA cannot run it. The pass
    follows the channels through activations, arithmetic, batch and instance norms, pools, depthwise convolutions, Pad,
    Resize, Concat and per-tensor Q/DQ, so that a whole stage of ShuffleNet is one rewrite. Either the convolution
    before makes just the channels that are needed, or the ones after read the whole tensor with zero weights. Channels
    that bypass a branch, as in ShuffleNetV2, can pass through it under identity weights, and through a Relu only if
    they cannot be negative.

    Where no convolution can put the channels in order, a 1x1 convolution of zeros and ones does; a quantized model is
    then refused, as that layer has no scales. Of two grouped convolutions around a shuffle, one becomes dense. The
    inputs of a Concat are padded to multiples of 8 or 32, or of `--multiple`.

    Refusals:
        no-weights-to-absorb: No convolution with constant weights can take the channels in another order.
    """

    summary = "Absorb channel shuffles, Gathers, Splits and Slices into the weights of the convolutions around them"
    traits = Traits(marks=(KEPT_APART,), margin=0.05)
    traits_by_kind = MappingProxyType(
        {
            "cuts": only_on_classic(Traits(marks=(KEPT_APART,))),
            "joined": only_on_classic(traits),
            "growing": replace(traits, proven_on=(), doubt="nested Concats may each cost a copy"),
        }
    )
    example = Example(
        "float[1,32,8,8] x",
        before="""a = Conv(x, float[32,32,1,1]); b = Reshape(a, [1,2,16,8,8]); c = Transpose<perm=[0,2,1,3,4]>(b)
                  d = Reshape(c, [1,32,8,8]); y = Conv(d, float[64,32,1,1])""",
        after="a = Conv(x, float[32,32,1,1]); y = Conv(a, float[64,32,1,1])",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op in operators.CONVOLUTIONS for node in graph.nodes):
            return
        selections = [found for node in graph.nodes if (found := selection_at(graph, node))]
        if not selections:
            return
        analysis = Analysis(graph, selections)
        positive = lanes.never_negative(analysis)
        for region in analysis.regions():
            own = [node for node in region if node in analysis.selections]
            if _has_weights(analysis, region):
                yield from _candidates(analysis, region, own, positive, context)
            else:
                why = "no convolution with constant weights can take these channels in another order"
                yield Refusal(own[0], "no-weights-to-absorb", why)


def _families(analysis: Analysis, nodes: Sequence[Node]) -> list[Family]:
    names = [name for node in nodes for name in (*analysis.sources(node), *analysis.results(node))]
    return list(dict.fromkeys(analysis.families[name] for name in names))


def _mixers(analysis: Analysis, families: Sequence[Family]) -> list[Node]:
    return [node for family in families for node in (*family.heads, *family.readers) if node in analysis.mixers]


def _reorders(region: Sequence[Node]) -> bool:
    """Whether it has a shuffle or a Gather, and not only cuts."""
    return any(node.op in ("Reshape", "Gather") for node in region)


def _has_weights(analysis: Analysis, region: Sequence[Node]) -> bool:
    """A shuffle or a Gather beside a convolution may also become a convolution itself. A cut is cheaper left."""
    families = _families(analysis, region)
    if not _reorders(region):
        families = [family for family in families if not family.pinned]
    return bool(_mixers(analysis, families))


def _unaligned_neighbours(analysis: Analysis, families: Sequence[Family], multiple: int) -> list[Family]:
    """The families beyond the region's convolutions that can be padded by their weights alone."""
    return [
        family
        for family in _families(analysis, _mixers(analysis, families))
        if family.channels % multiple
        and analysis.is_paddable(family)
        and not family.sized
        and all(node in analysis.mixers for node in (*family.heads, *family.readers))
    ]


def _forms(analysis: Analysis, region: Sequence[Node], positive: set[str], multiple: int) -> dict[str, Form]:
    """By name, the ways to write a region that differ; the first is what `--force` takes."""
    families = [family for family in _families(analysis, region) if not family.pinned]
    families += _unaligned_neighbours(analysis, families, multiple)
    nodes = {*region, *_mixers(analysis, families), *(node for family in families for node in family.nodes)}
    picks = [analysis.picks[name] for node in region for name in analysis.results(node) if name in analysis.picks]
    divided = set(filter(analysis.is_divisible, {pick.root for pick in picks}))
    plain = Form(sorted(nodes, key=analysis.places.__getitem__), set(families), divided, {}, 1, multiple)

    def is_partial(name: str) -> bool:
        pick = analysis.picks.get(name)
        return bool(pick and pick.root not in divided and len(pick.channels) < analysis.families[pick.root].channels)

    concats = [node for node in region if node in analysis.concats and any(map(is_partial, node.inputs))]
    bypasses = {node: found for node in concats if (found := lanes.bypass_at(analysis, node, positive))}
    whole = {node: bypass for node, bypass in bypasses.items() if lanes.is_whole(analysis, bypass)}
    forms = {}
    if whole:
        forms["carried"] = replace(plain, bypasses=whole)
    forms["plain"] = plain
    if bypasses:
        last = {node: lanes.last_layer(analysis, bypass) for node, bypass in bypasses.items()}
        forms["joined"] = replace(plain, bypasses=last)
    if concats:
        forms["growing"] = replace(plain, slack=_SLACK)
    if divided:
        forms["readers"] = replace(plain, divided=set())
    return forms


_SUMMARIES = {
    "plain": "",
    "carried": ", carrying the bypassed channels through each branch",
    "joined": ", carrying the bypassed channels through each branch's last layer",
    "growing": ", leaving used channels in each Concat",
    "readers": " of their readers",
}


def _candidates(
    analysis: Analysis, region: Sequence[Node], own: Sequence[Node], positive: set[str], context: Context
) -> Iterator[Candidate]:
    least = context.multiple or context.target.multiples[0]
    sizes = [family.channels for family in _families(analysis, region) if analysis.is_paddable(family)]
    multiples = [least]
    if not context.multiple and any(round_up(size, least) % _WIDE_MULTIPLE for size in sizes):
        multiples.append(_WIDE_MULTIPLE)
    selecting = [node for first in own for node in analysis.selections[first].nodes]
    for multiple in multiples:
        for name, form in _forms(analysis, region, positive, multiple).items():
            branches = [node for bypass in form.bypasses.values() for node in bypass.branch]
            nodes = list(dict.fromkeys([*selecting, *form.nodes, *branches]))
            summary = f"absorb {counted(len(own), 'channel selection')} into the weights{_SUMMARIES[name]}"
            yield Candidate(
                nodes,
                partial(build, analysis, form),
                summary,
                {"form": name, "multiple": multiple},
                name if _reorders(region) else "cuts",
            )
