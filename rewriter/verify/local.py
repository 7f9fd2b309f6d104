"""Compares each rewritten region alone, before against after."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from onnx import ModelProto, helper

from rewriter.config.tolerances import Tolerances
from rewriter.errors import InputError
from rewriter.graph.cutout import Cutout, Sides
from rewriter.graph.feeds import Feed
from rewriter.graph.inference import concrete, infer_samples
from rewriter.graph.load import load
from rewriter.graph.model import Model, literal
from rewriter.graph.shapes import infer
from rewriter.graph.shrink import shrunk
from rewriter.graph.tensors import FLOATS, Info, Shape, info_of_array
from rewriter.runtime.runner import RunError, Runner, quiet
from rewriter.verify.models import DIFFERENT, EQUIVALENT, UNCHECKED, Comparison, compare_models
from rewriter.verify.pair import Terms
from rewriter.verify.sameness import differing_outputs
from rewriter.verify.sizes import Size, Sizer, is_long_enough, least_length, work

Sizes = dict[tuple[str, str], Info]  # every tensor of one run, by scope and name
_MOST_SIZES = 18
_SMALL_REGION = 0.02  # in the estimated seconds of `work`


@dataclass(frozen=True)
class Local:
    verification: Comparison
    models: Sides | None = None  # kept if they differ


def _inferred(model: Model, shapes: dict[str, Shape]) -> Sizes:
    scopes = infer_samples(model, shapes)
    return {(graph.path, name): info for graph, infos in scopes.items() for name, info in infos.items()}


def _traced(model: Model, feed: Feed, sizes: Sizes) -> Sizes:
    """Corrects the sizes that depend on the data, by running the model."""
    graph, extra = model.graph, []
    for name in (name for node in graph.nodes for name in node.outputs if name):
        info = graph.info(name)
        if info.dtype and (info.static is None or (info.known is None and info.dtype not in FLOATS)):
            whole = info.static is not None and (info.rank or 0) <= 1
            extra.append(helper.make_node("Identity" if whole else "Shape", [name], [f"{name}:traced"]))
    with quiet(), ExitStack() as cleanup, suppress(RunError):
        found = Runner(model, cleanup, extra=extra)(feed)
        for node in extra:
            value, name = found[node.output[0]], node.input[0]
            if node.op_type == "Shape":
                sizes["", name] = Info(graph.info(name).dtype, tuple(value.tolist()))
            else:
                sizes["", name] = info_of_array(value)
    return sizes


def _telling(whole: Comparison) -> list[Feed]:
    """Feeds at which to compare regions: the smallest of the first few sizes, which are the most unlike each other."""
    feeds = sorted(whole.accepted[:3], key=lambda feed: sum(value.size for value in feed.values()))
    if whole.outcome == DIFFERENT and whole.feed is not None:
        return [whole.feed, *feeds[:2]]
    return feeds[:2]


def _work(proto: ModelProto) -> float:
    graph = load(proto).graph
    return work({graph: graph.infos})


def _find(sizes: Sizes, cutout: Cutout, name: str) -> Info:
    return next((sizes[scope, name] for scope in cutout.scopes if (scope, name) in sizes), Info())


class Regions:
    """Gives each region the input sizes that it has in runs of the original model."""

    def __init__(
        self,
        original: Model,
        cutouts: Sequence[Cutout],
        given: Sequence[dict[str, Shape]],
        whole: Comparison,
        tolerances: Tolerances | None = None,
    ) -> None:
        self._original, self._cutouts, self._tolerances = original, cutouts, tolerances
        self._source, self._sizes = self._runs(given, whole), list[Sizes]()
        self._whole = whole
        self._short: list[Sizes] | None = None

    def _runs(self, given: Sequence[dict[str, Shape]], whole: Comparison) -> Iterator[Sizes]:
        model = self._original
        for feed in _telling(whole):
            sizes = _inferred(model, {name: value.shape for name, value in feed.items()})
            yield sizes if whole else _traced(model, feed, sizes)
        for shapes in itertools.chain(given, Sizer(model).guesses()):
            yield _inferred(model, shapes)

    def _extended(self, sizes: Sizes) -> Sizes:
        """Adds the tensors that rewrites made, which later rewrites may read."""
        storage = self._original.storage
        for cutout in self._cutouts:
            scope = cutout.scopes[0]
            sizes.update({(scope, n): storage.info(t) for n, t in cutout.constants.items() if (scope, n) not in sizes})
            for node in cutout.nodes(after=True):
                if node.outputs and (scope, node.outputs[0]) not in sizes:
                    stored = literal(node) if node.op == "Constant" else None
                    inputs = [_find(sizes, cutout, name) for name in node.inputs]
                    outputs = infer(node, inputs, cutout.opset) if stored is None else [storage.info(stored)]
                    sizes.update(((scope, n), concrete(i)) for n, i in zip(node.outputs, outputs, strict=True))
        return sizes

    def _inputs(self, cutout: Cutout) -> Iterator[dict[str, Info]]:
        for number in range(_MOST_SIZES):
            if number == len(self._sizes):
                sizes = next(self._source, None)
                if sizes is None:
                    return
                self._sizes.append(self._extended(sizes))
            yield cutout.completed({name: _find(self._sizes[number], cutout, name) for name in cutout.inputs}, number)

    def compare_in_context(self, cutouts: Sequence[Cutout], thorough: bool) -> Local:
        """A rewrite that differs alone is right if it agrees among the neighbours that it may have relied on."""
        if cutouts[0].prunes:
            return self._compare_places(cutouts[0], differing_outputs(cutouts[0]), thorough)
        alone = self.compare(cutouts[0], thorough)
        if alone.verification.outcome == DIFFERENT:
            for wider in cutouts[1:]:
                if (found := self.compare(wider, thorough=True)).verification:
                    return found
        return alone

    def _compare_places(self, cutout: Cutout, outputs: Sequence[str], thorough: bool) -> Local:
        """Many separate places are run together. If that fails, each half may still run at sizes of its own."""
        if not outputs:
            return Local(Comparison(EQUIVALENT, "both sides compute the same expressions"))
        part = cutout.only(outputs)
        is_folded = all(part.inputs.keys().isdisjoint(node.inputs) for node in part.nodes(after=True))
        found = self.compare(part, thorough and not is_folded)  # a thorough run doubts outputs that never vary
        if found.verification or len(outputs) == 1:
            return found
        first = self._compare_places(cutout, outputs[: len(outputs) // 2], thorough)
        return self._compare_places(cutout, outputs[len(outputs) // 2 :], thorough) if first.verification else first

    def compare(self, cutout: Cutout, thorough: bool) -> Local:
        """At two sizes if the region has dynamic inputs, and otherwise at its one."""
        wanted = 1 if all(info.static is not None for info in cutout.inputs.values()) else 2
        result, tried, passed = Comparison(UNCHECKED, "the shapes of its inputs are not known"), [], 0
        for inputs in self._inputs(cutout):
            key = [(info.shape, None if info.known is None else info.known.tolist()) for info in inputs.values()]
            if key in tried or not all(info.dtype and info.size for info in inputs.values()):
                continue
            tried.append(key)
            found, pair = self._compare_at(cutout, inputs, thorough)
            if found.outcome == DIFFERENT:
                return Local(found, pair)
            if found:
                passed += 1
            if found or not passed:
                result = found
            if passed == wanted or (wanted == 1 and found.accepted) or (not thorough and len(tried) == 2):
                break
        if result and thorough and wanted > 1:
            return self._at_shortest(cutout) or Local(result)
        return Local(result)

    def _compare_at(self, cutout: Cutout, inputs: dict[str, Info], thorough: bool) -> tuple[Comparison, Sides]:
        """A costly region that the whole model has shown to agree at its real size needs only a small one alone."""
        pair = cutout.sides(inputs)
        with suppress(InputError):
            if not thorough and _work(pair[0]) > _SMALL_REGION:
                small = next(shrunk(cutout, inputs))
                if small != pair and (found := self._compare_pair(small, thorough)):
                    return found, small
        return self._compare_pair(pair, thorough), pair

    def _at_shortest(self, cutout: Cutout) -> Local | None:
        """A difference at the shortest lengths, where the whole model's trial at those does not reach the region."""
        if self._short is None:
            self._short = [self._extended(_inferred(self._original, shapes)) for shapes in self._shortest_shapes()]
        for sizes in self._short:
            inputs = {name: _find(sizes, cutout, name) for name in cutout.inputs}
            if all(info.dtype and info.size for info in inputs.values()):
                pair = cutout.sides(cutout.completed(inputs, 0))
                found = self._compare_pair(pair, thorough=False)
                if found.outcome == DIFFERENT:
                    return Local(found, pair)
        return None

    def _shortest_shapes(self) -> list[dict[str, Shape]]:
        if self._whole.shortest is not None:
            return [{name: value.shape for name, value in self._whole.shortest.items()}]
        model, sizer = self._original, Sizer(self._original)
        usual = next(sizer.round_sizes())
        tensors = infer_samples(model, sizer.shapes(usual))

        def takes(length: int) -> bool:
            try:
                return is_long_enough(infer_samples(model, sizer.shapes(Size(length))), tensors)
            except InputError:
                return False

        length = least_length(takes, usual.length)
        return [sizer.shapes(Size(length))] if length < usual.length else []

    def _compare_pair(self, pair: Sides, thorough: bool) -> Comparison:
        """The user's tolerances are meant for the model's outputs, so here they can only loosen the built-in ones."""
        try:
            before, after = load(pair[0]), load(pair[1])
            terms = Terms(brief=not thorough)
            found = compare_models(before, after, terms=terms)
            if found.outcome == DIFFERENT and self._tolerances:
                return compare_models(before, after, terms=replace(terms, tolerances=self._tolerances)) or found
        except InputError as error:
            return Comparison(UNCHECKED, str(error))
        return found
