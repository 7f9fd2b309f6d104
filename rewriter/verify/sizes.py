"""The sizes to try for dynamic dimensions, and what a run at one of them costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from rewriter.graph import operators
from rewriter.graph.arguments import Given, padding, pool
from rewriter.graph.dims import Dim, Symbolic, symbol
from rewriter.graph.inputs import real_inputs
from rewriter.graph.model import Infos, Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.tensors import FLOATS, Info, Shape

Sized = dict[str, Shape]  # a shape for each input
Tensors = Mapping[Scope, Infos]

# The usual strides and folds divide these. The later ones suit models that need more.
_ROUND = (48, 64, 96, 224, 256, 512, 576, 1024, 4096, 16000)
_SHORT = (12, 16, 24, 32)  # come first for volumes, and for ids, each of which may become thousands of samples
_MOST_GENERATED = 2**24  # elements of an input


def _required_sizes(graph: Scope, node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of dimensions that a node needs to be equal."""
    shapes = [graph.info(name).shape or () for name in node.inputs]
    if len(shapes) < 2 or not shapes[0] or not shapes[1]:
        return
    data, weights = shapes[:2]
    if node.op == "Conv" and len(data) > 2 and len(weights) > 2:
        yield data[1], weights[1] * node.attribute("group", 1)
    elif node.op in ("ConvTranspose", *operators.CHANNEL_NORMS) and len(data) > 1:
        yield data[1], weights[0]
    elif node.op == "MatMul":
        yield data[-1], weights[-2:][0]
    elif node.op == "Gemm" and len(data) == len(weights) == 2:
        yield data[0 if node.attribute("transA", 0) else 1], weights[1 if node.attribute("transB", 0) else 0]
    elif node.op in operators.RECURRENT:
        yield data[-1], weights[-1]
    elif node.op in operators.BROADCASTING or node.op in operators.TRAILING_NORMS:
        yield from (pair for pair in zip(data[::-1], weights[::-1], strict=False) if 1 not in pair)


def _pinned(model: Model) -> dict[Dim, int]:
    """The dynamic dimensions that weights allow only one size for, such as the channels."""
    pinned: dict[Dim, int] = {}
    for graph in model.graph.nested():
        for node in graph.nodes:
            for first, second in _required_sizes(graph, node):
                gap = first - second
                if not isinstance(gap, Symbolic) or len(gap.terms) != 2:
                    continue
                (nothing, offset), (names, factor) = gap.terms
                if not nothing and len(names) == 1 and offset % factor == 0 and -offset // factor > 0:
                    pinned.setdefault(symbol(names[0]), -offset // factor)
    return pinned


@dataclass(frozen=True)
class Size:
    """The first dynamic length, by how much each further one is longer, and the batch.

    With `only_last`, every dynamic axis but an input's last counts as a batch.
    """

    length: int
    spacing: int = 0
    batch: int = 1
    only_last: bool = False
    fixed: tuple[tuple[Dim, int], ...] = ()  # dimensions with sizes of their own


class Sizer:
    """Makes shapes for the inputs of known rank."""

    def __init__(self, model: Model) -> None:
        self.inputs = {name: info for name, info in real_inputs(model).items() if info.shape is not None}
        dynamic = [info for info in self.inputs.values() if info.static is None]
        self._pinned = _pinned(model) if dynamic else {}
        self._most_axes = max((sum(map(self._is_length, self._axes(info))) for info in dynamic), default=0)
        self._is_short = self._most_axes > 2 or all(info.dtype not in FLOATS for info in dynamic)

    def _axes(self, info: Info) -> list[tuple[Dim, int, int]]:
        """The free dimensions, each with its axis and the rank."""
        shape = info.shape or ()
        return [(d, i, len(shape)) for i, d in enumerate(shape) if not isinstance(d, int) and d not in self._pinned]

    @staticmethod
    def _is_length(place: tuple[Dim, int, int], only_last: bool = False) -> bool:
        _, axis, rank = place
        return axis + 1 == rank if only_last else axis > 0

    def lengths(self, size: Size) -> list[Dim]:
        """The dimensions that are no batch. The first input that has one decides."""
        kinds: dict[Dim, bool] = {}
        for info in self.inputs.values():
            for place in self._axes(info):
                kinds.setdefault(place[0], self._is_length(place, size.only_last))
        return [dim for dim, is_length in kinds.items() if is_length]

    def shapes(self, size: Size) -> Sized:
        sizes = {dim: size.length + number * size.spacing for number, dim in enumerate(self.lengths(size))}
        sizes.update(size.fixed)
        sizes.update(self._pinned)
        return {
            name: tuple(dim if isinstance(dim, int) else sizes.get(dim, size.batch) for dim in info.shape or ())
            for name, info in self.inputs.items()
        }

    def _bounded(self, sizes: list[Size]) -> Iterator[Size]:
        """Without repeats, and without those that are too large unless there is no other."""
        seen: list[Sized] = []
        for size in sizes:
            shapes = self.shapes(size)
            if shapes not in seen and (not seen or all(math.prod(s) <= _MOST_GENERATED for s in shapes.values())):
                seen.append(shapes)
                yield size

    def round_sizes(self, is_heavy: bool = False) -> Iterator[Size]:
        """Batch 1 and lengths that the usual factors divide, until the model takes one; then whatever it may take."""
        lengths = (*_SHORT, *_ROUND) if self._is_short or is_heavy else _ROUND
        sizes = [Size(length, only_last=only_last) for length in lengths for only_last in (False, True)]
        sizes += [Size(length, batch=2) for length in lengths]
        sizes += [Size(length + 1) for length in lengths]
        sizes += [Size(length, spacing) for length in lengths for spacing in (3, 32)]
        return self._bounded([*sizes, Size(4001), Size(lengths[0], batch=8)])

    def odd_sizes(self, taken: Size) -> Iterator[Size]:
        """Sizes near one that the model takes, as unlike it as can be: batch 2, with unequal and awkward lengths."""
        below = max(n for n in range(1, taken.length * 4 // 5 + 2) if math.gcd(n, 30) == 1)
        above = min(n for n in range(taken.length + 1, taken.length + 8) if math.gcd(n, 30) == 1)
        factor = math.gcd(taken.length, 32)
        forms = [(below, 3), (above, 3), (below, 0), (above, 0), (taken.length, factor), (taken.length + factor, 0)]
        forms.append((taken.length, taken.spacing))
        # Another input's first axis may be no batch, so the first input's is also raised alone.
        free = [dim for info in self.inputs.values() for dim, _, _ in self._axes(info)]
        first = [dim for dim in free if dim not in self.lengths(taken)][:1]
        alone = replace(taken, fixed=tuple((dim, taken.batch + 1) for dim in first))
        bases = replace(taken, batch=taken.batch + 1), alone, taken
        sizes = [replace(base, length=length, spacing=spacing) for base in bases for length, spacing in forms]
        return self._bounded(sizes)

    def further_sizes(self, taken: Size) -> Iterator[Size]:
        """Other remainders and batches, for models that are quick to run."""
        steps = [(2, 1, 3), (16, 0, 4), (-9, -1, 1), (-4, 2, 8), (80, 0, 1), (1, 0, 5)]  # length, spacing, batch
        return self._bounded([replace(taken, length=taken.length + n, spacing=s, batch=b) for n, s, b in steps])

    def guesses(self) -> Iterator[Sized]:
        """For a model that cannot be run: shapes at which its parts may run."""
        first, *longer = (size for size in self.round_sizes() if not size.only_last)
        yield self.shapes(next(self.odd_sizes(first)))
        yield self.shapes(first)
        for size in longer:
            yield self.shapes(size)


def work(tensors: Tensors) -> float:
    """Roughly the seconds that a run takes. It bounds the trials, which must not depend on a clock."""
    total = 1e-3
    for graph, infos in tensors.items():
        for node in graph.nodes:
            result = infos.get(node.outputs[0], Info()) if node.outputs else Info()
            total += 3e-6 + 1e-9 * (result.size or 0)
            if node.op in operators.WEIGHTED:
                weights = tensors.get(graph.owner(node.input(1)), {}).get(node.input(1), Info()).static or ()
                terms = weights[1:] if node.op in operators.CONVOLUTIONS else weights[-2:-1]
                total += 3e-11 * (result.size or 0) * math.prod(terms)
    return total


def _fits(view: Given, node: Node) -> bool:
    """Whether the input is as long as the node needs. Runtimes make something up for some that are not."""
    data = view.info(node.input(0)).static
    if data is not None and node.op == "Pad" and (pad := padding(view, node)).mode == "reflect":
        return all(max(pair) < size for pair, size in zip(pad.amounts or (), data, strict=False))
    if data is not None and node.op in operators.POOLS:
        windows = zip(data[2:], pool(view, node) or (), strict=False)
        return all(size + axis.begin + axis.end >= axis.span for size, axis in windows)
    return True


def is_long_enough(tensors: Tensors, usual: Tensors) -> bool:
    """Whether every window fits, and nothing is empty that is not so at the `usual` size."""
    for graph, infos in tensors.items():
        for name, info in infos.items():
            other = usual.get(graph, {}).get(name, Info())
            if info.static and min(info.static) <= 0 and other.size != 0:
                return False
        if not all(_fits(Given(graph.opset, infos.get), node) for node in graph.nodes):
            return False
    return True


def least_length(accepts: Callable[[int], bool], taken: int) -> int:
    """The least length that is accepted, if `taken` is. It doubles from 1, and then halves the gap."""
    refused, length = 0, 1
    while length < taken and not accepts(length):
        refused, length = length, 2 * length
    taken = min(taken, length)
    while taken - refused > 1:
        middle = (refused + taken) // 2
        refused, taken = (refused, middle) if accepts(middle) else (middle, taken)
    return taken
