"""Both sides of a cut-out at small sizes, for runs that the real ones would make slow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from rewriter.graph import arguments
from rewriter.graph.cutout import Cutout, Sides
from rewriter.graph.load import load
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node
from rewriter.graph.operators import BROADCASTING, RESIZES, TRAILING_NORMS
from rewriter.graph.serialize import copy_of
from rewriter.graph.shapes import infer, objection
from rewriter.graph.tensors import Info, Shape, info_of_array, numpy_type

_LENGTHS = {3: 256, 4: 16}  # of each spatial axis, by the tensor's rank; 8 for volumes
_SPREADS = ("Expand", "Tile")
_MAY_READ_ROWS = TRAILING_NORMS | {"MatMul", "Transpose"}
_REACHES = 4  # an axis stays so many times as long as its kernels, so that most outputs are clear of the borders
_PERIODS = (1, 4, 16, 48, 960)  # an axis loses a multiple of one of these, and so keeps the remainders that folds need


class _Misfit(Exception):
    """The sizes that a node has as constants, or its other operands, cannot follow the smaller input."""


def _changed(old: Shape, new: Shape) -> dict[int, int]:
    """For each size that differs, what it has become."""
    return {before: now for before, now in zip(old, new, strict=False) if before != now}


def _groups(first: Shape, second: Shape) -> Iterator[tuple[slice, slice]]:
    """The runs of axes that a Reshape turns into each other. Axes of size 1 join the run after them."""
    i = j = 0
    while math.prod(first[i:]) > 1:
        ends = ((m, n) for m in range(i + 1, len(first) + 1) for n in range(j + 1, len(second) + 1))
        m, n = next((m, n) for m, n in ends if 1 < math.prod(first[i:m]) == math.prod(second[j:n]))
        yield slice(i, m), slice(j, n)
        i, j = m, n


def _reshaped(old: Shape, new: Shape, result: Shape, seen: Mapping[int, int]) -> list[int]:
    """In each run, the axes shrink as others of their sizes have. Failing that, the longest takes up the change."""
    sizes = list(result)
    for source, target in _groups(old, result):
        count, run = math.prod(new[source]), sizes[target]
        for guess in (run, [seen.get(size, size) for size in run]):
            if math.prod(guess) == count:
                sizes[target] = guess
                break
        else:
            rest = math.prod(run) // max(run)
            if count % rest:
                raise _Misfit
            sizes[target.start + run.index(max(run))] = count // rest
    return sizes


def _bounds(graph: Scope, node: Node, old: Shape, new: Shape) -> dict[int, list[int]]:
    """A bound of a Slice keeps its distance from the nearer end."""
    starts, ends = list[int](), list[int]()
    for axis, start, end, _ in arguments.spans(graph, node) or ():
        for bound, found in ((start, starts), (end, ends)):
            is_far = old[axis] / 2 < bound <= old[axis]
            found.append(bound - old[axis] + new[axis] if is_far else bound)
    return {1: starts, 2: ends}


def _spread(node: Node, old: Shape, new: Shape, result: Shape, seen: Mapping[int, int]) -> list[int]:
    """The sizes of an Expand or the repeats of a Tile. An axis that grows from 1 shrinks as others of its size have."""
    repeats = [
        seen.get(size, size) if before == 1 else size // before for before, size in zip(old, result, strict=True)
    ]
    return repeats if node.op == "Tile" else [count * size for count, size in zip(repeats, new, strict=True)]


def _operands(graph: Scope, node: Node, new: Shape, seen: Mapping[int, int]) -> dict[int, list[int]]:
    """The sizes that a node needs, by the place of the input, if its data has the shape `new`."""
    old, result = graph.info(node.inputs[0]).static, graph.info(node.outputs[0]).static
    if not old or not result:
        return {}
    if node.op in _SPREADS and len(old) == len(result):
        return {1: _spread(node, old, new, result, seen)}
    if old == new:
        return {}
    if node.op == "Reshape":
        return {1: _reshaped(old, new, result, seen)}
    if node.op == "Resize" and graph.info(arguments.tensor(graph, node, "sizes")).size == len(old):
        return {3: [size * now // before for size, before, now in zip(result, old, new, strict=True)]}
    is_cut = node.op == "Slice" and node.input(1) and arguments.cuts(graph, node) is not None
    return _bounds(graph, node, old, new) if is_cut else {}


def _at(model: Model, shapes: Mapping[str, Shape]) -> tuple[ModelProto, list[Shape | None]]:
    """A copy with other input shapes, and the shapes of its outputs."""
    graph, proto, seen = model.graph, copy_of(model.proto), dict[int, int]()
    spread: dict[int, int] = {}
    infos = graph.infos | {name: Info(graph.info(name).dtype, shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        spread |= _changed((graph.info(name).static or ())[2:], shape[2:])
    for value in proto.graph.input:
        value.type.CopyFrom(helper.make_tensor_type_proto(infos[value.name].dtype, infos[value.name].static))
    for node, copy in zip(graph.members, proto.graph.node, strict=True):
        inputs = [infos.get(name, Info()) for name in node.inputs]
        if not inputs or inputs[0].static is None:
            continue
        seen |= _changed(graph.info(node.inputs[0]).static or (), inputs[0].static)
        for place, sizes in _operands(graph, node, inputs[0].static, spread if node.op in _SPREADS else seen).items():
            array = np.array(sizes, numpy_type(inputs[place].dtype))
            inputs[place], copy.input[place] = info_of_array(array), f"{node.outputs[0]}:small:{place}"
            proto.graph.initializer.append(numpy_helper.from_array(array, copy.input[place]))
        if node.op in BROADCASTING and objection(node, inputs, graph.opset):
            raise _Misfit
        infos.update(zip(node.outputs, infer(node, inputs, graph.opset), strict=True))
    return proto, [infos[name].static for name in graph.outputs]


def _shortened(graph: Scope, shape: Shape, period: int) -> Shape:
    convs = [conv for node in graph.nodes if (conv := graph.convolution(node)) and len(conv.axes) == len(shape) - 2]
    sizes = [1, shape[1]]
    for axis, size in enumerate(shape[2:]):
        windows = [conv.axes[axis] for conv in convs]
        least = max(_LENGTHS.get(len(shape), 8), _REACHES * sum(each.span * each.stride for each in windows))
        step = math.lcm(period, math.prod(each.stride for each in windows))
        sizes.append(min(size, least + (size - least) % step))
    return tuple(sizes)


def _smaller(graph: Scope, shape: Shape) -> list[Shape]:
    """With a batch of 1: short after the channels, short ahead of channels that come last, and at its full length."""
    if len(shape) < 3:
        return [shape] * (len(_PERIODS) + 2)
    channels_last = (1, *(min(size, _LENGTHS.get(len(shape), 8)) for size in shape[1:-1]), shape[-1])
    return [*(_shortened(graph, shape, period) for period in _PERIODS), channels_last, (1, *shape[1:])]


def _in_proportion(real: Sequence[Shape]) -> list[Shape]:
    """For the levels of a pyramid, which must all shrink by one factor."""
    common = math.gcd(*(size for shape in real for size in shape[2:] if size > 1))
    factor = common // 2 if common > 0 and common % 2 == 0 else 1
    return [
        (1, shape[1], *(max(size // factor, 1) for size in shape[2:])) if len(shape) > 2 else shape for shape in real
    ]


def _forms(graph: Scope, real: Sequence[Shape]) -> Iterator[Sequence[Shape]]:
    """Smaller shapes for all inputs. Where they differ in layout, each then follows the others' shortened lengths."""
    if any(node.op in RESIZES for node in graph.nodes) and len({shape[2:] for shape in real if len(shape) > 2}) > 1:
        yield _in_proportion(real)
    forms = list(zip(*(_smaller(graph, shape) for shape in real), strict=True))
    if any(reader.op in _MAY_READ_ROWS for name in graph.inputs for reader in graph.consumers(name)):
        at_full_length = forms[-1]  # the channels may come last, and that form must be tried ahead of this one
        forms = [*(form for form in forms if form != at_full_length), at_full_length]
    for form in forms:
        yield form
        shorter: dict[int, int] = {}
        for old, new in zip(real, form, strict=True):
            shorter |= _changed(old[2:], new[2:])
        yield [
            (*new[:1], *(shorter.get(size, size) for size in old[1:])) if old[1:] == new[1:] else new
            for old, new in zip(real, form, strict=True)
        ]


def shrunk(cutout: Cutout, inputs: Mapping[str, Info]) -> Iterator[Sides]:
    """Before and after, smallest first, and last at the given `inputs`. Only the last is sure to be faithful."""
    real = cutout.sides(inputs)
    models = [load(proto) for proto in real]
    graph = models[0].graph
    tried = [{name: graph.info(name).static or () for name in graph.inputs}]
    for form in _forms(graph, list(tried[0].values())):
        shapes = dict(zip(graph.inputs, form, strict=True))
        if shapes in tried:
            continue
        tried.append(shapes)
        try:
            (before, expected), (after, actual) = (_at(model, shapes) for model in models)
        except _Misfit:
            continue
        if expected == actual and all(shape is not None and 0 not in shape for shape in expected):
            yield before, after
    yield real
