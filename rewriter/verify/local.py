"""Compares each rewritten region alone, before against after."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from onnx import ModelProto, helper

from rewriter.errors import InputError
from rewriter.graph.cutout import Cutout
from rewriter.graph.feeds import Feed
from rewriter.graph.inference import concrete, infer_samples
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.model import Model, literal
from rewriter.graph.shapes import infer
from rewriter.graph.tensors import FLOATS, Info, Shape, info_of_array
from rewriter.verify.data import size_ladder
from rewriter.verify.models import DIFFERENT, UNCHECKED, Comparison, compare_models
from rewriter.verify.runtime import RunError, Runner, quiet

Sizes = dict[tuple[str, str], Info]  # every tensor of one run, by scope and name
_MOST_SIZES = 14


@dataclass(frozen=True)
class Local:
    verification: Comparison
    models: tuple[ModelProto, ModelProto] | None = None  # kept if they differ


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
            shape = Info(graph.info(name).dtype, tuple(value.tolist())) if node.op_type == "Shape" else None
            sizes["", name] = shape or info_of_array(value)
    return sizes


def _find(sizes: Sizes, cutout: Cutout, name: str) -> Info:
    return next((sizes[scope, name] for scope in cutout.scopes if (scope, name) in sizes), Info())


class Regions:
    """Gives each region the input sizes that it has in runs of the original model."""

    def __init__(
        self, original: Model, cutouts: Sequence[Cutout], given: Sequence[dict[str, Shape]], whole: Comparison
    ) -> None:
        self._original, self._cutouts = original, cutouts
        self._source, self._sizes = self._runs(given, whole), list[Sizes]()

    def _runs(self, given: Sequence[dict[str, Shape]], whole: Comparison) -> Iterator[Sizes]:
        model = self._original
        for feed in sorted(whole.accepted, key=lambda feed: sum(value.size for value in feed.values()))[:2]:
            sizes = _inferred(model, {name: value.shape for name, value in feed.items()})
            yield sizes if whole else _traced(model, feed, sizes)
        ranked = {name: info for name, info in real_inputs(model).items() if info.shape is not None}
        for shapes in itertools.chain(given, size_ladder(ranked)):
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
            yield _completed(cutout, {name: _find(self._sizes[number], cutout, name) for name in cutout.inputs}, number)

    def compare_in_context(self, cutouts: Sequence[Cutout], thorough: bool) -> Local:
        """A rewrite that differs alone is right if it agrees among the neighbours that it may have relied on."""
        alone = self.compare(cutouts[0], thorough)
        if alone.verification.outcome == DIFFERENT:
            for wider in cutouts[1:]:
                if (found := self.compare(wider, thorough=True)).verification:
                    return found
        return alone

    def compare(self, cutout: Cutout, thorough: bool) -> Local:
        """At two sizes if the region has dynamic inputs, and otherwise at its one."""
        wanted = 1 if all(info.static is not None for info in cutout.inputs.values()) else 2
        result, tried, passed = Comparison(UNCHECKED, "the shapes of its inputs are not known"), [], 0
        for inputs in self._inputs(cutout):
            key = [(info.shape, None if info.known is None else info.known.tolist()) for info in inputs.values()]
            if key in tried or not all(info.dtype and info.size for info in inputs.values()):
                continue
            tried.append(key)
            pair = (
                cutout.with_references(cutout.model(False, inputs)),
                cutout.with_references(cutout.model(True, inputs)),
            )
            try:
                found = compare_models(load(pair[0]), load(pair[1]), brief=not thorough)
            except InputError as error:
                found = Comparison(UNCHECKED, str(error))
            if found.outcome == DIFFERENT:
                return Local(found, pair)
            result, passed = found if found or not passed else result, passed + bool(found)
            if passed == wanted or (wanted == 1 and found.accepted) or (not thorough and len(tried) == 2):
                break
        return Local(result)


def _completed(cutout: Cutout, inputs: dict[str, Info], number: int) -> dict[str, Info]:
    """Corrects guessed sizes, and makes up unknown ones, as of a plugin's output, from the layers that read them."""
    for name, info in inputs.items():
        sure, shape, dtype = cutout.inputs[name], info.shape, cutout.inputs[name].dtype or info.dtype
        if info.value is not None:
            continue
        if name in cutout.readers:
            conv, weights = cutout.readers[name]
            made_up = (2, conv.inputs, *(axis.span + 13 + 5 * number for axis in conv.axes))
            shape = (shape[0], conv.inputs, *shape[2:]) if shape and len(shape) == len(made_up) else made_up
            dtype = dtype or weights
        if sure.shape is not None:  # what the rewrite relied on outranks a guess
            guess = shape if shape is not None and len(shape) == sure.rank else concrete(sure).shape or ()
            shape = tuple(d if isinstance(d, int) else g for d, g in zip(sure.shape, guess, strict=True))
        inputs[name] = Info(dtype, shape)
    return inputs
