"""Writes linear layers as pointwise convolutions where their data comes or goes with the channels first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewriter.pass_api import (
    GPUS,
    Axis,
    Candidate,
    Context,
    Convolution,
    Edit,
    Example,
    Graph,
    Node,
    Pass,
    Refusal,
    Refused,
    Traits,
    arguments,
    operators,
    value_of,
)
from rewriter.pass_api.internal import Dim, Size, counted

from ...common.affine import chain_of, is_affine
from ...common.marks import AS_CONVOLUTION, AS_PRODUCT, is_open, would_undo
from ...common.tensors import has_constants, is_dequantized, is_float, size_along
from ...common.traits import only_on_classic
from ...linear.layers import HARMLESS, emit, layer_of
from ...linear.maps import Map, Values, chained
from .rows import ALONG_ROWS, Ports, layers_first, regions

_MOST_RELAYOUTS = 3  # a Transpose, with a reshape on either side


class MatmulToConv(Pass):
    """A MatMul on the last axis is a 1x1 convolution of the transposed data. Where a model transposes a feature map
    only to run linear layers on it, they become convolutions, and their biases and activations go with them. Where it
    transposes on one side only, the Transpose moves to the other. A convolution that follows at once, as in the head
    of SegFormer, can be merged in. Quantized layers are left.
    """

    summary = "Write MatMuls with constant weights as 1x1 convolutions where their data is channels-first"
    targets = GPUS
    traits = only_on_classic(Traits(least_gain_us=5, marks=(AS_CONVOLUTION,)))
    example = Example(
        "float[1,64,8,8] x",
        before="""a = Transpose<perm=[0,2,3,1]>(x); b = MatMul(a, float[64,128]); c = Relu(b)
                  y = Transpose<perm=[0,3,1,2]>(c)""",
        after="a = Conv(x, float[128,64,1,1]); y = Relu(a)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate | Refusal]:
        if not any(node.op == "Transpose" for node in graph.nodes):
            return
        for region in regions(graph, least_rank=3, without=ALONG_ROWS | operators.QUANTIZERS):
            maps = _maps_around(graph, region)
            layers = [node for node in region if node.op == "MatMul"]
            if not maps or not all(is_float(graph, ports[-1]) for ports in region.values()):
                continue
            if any(AS_PRODUCT in node.marks for node in layers):
                yield would_undo(next(node for node in layers if AS_PRODUCT in node.marks))
            elif any(is_dequantized(graph, *node.inputs) for node in layers):
                yield Refusal(layers[0], "quantization-would-change", "TensorRT fuses its Q/DQ nodes as a MatMul's")
            else:
                nodes = [*layers_first(region), *(node for each in maps for node in each.nodes)]
                nodes = list(dict.fromkeys(nodes))
                yield from _merged(graph, context, region, maps, nodes)
                summary = f"{counted(len(layers), 'MatMul')} as 1x1 convolution on channels-first data"
                yield Candidate(nodes, partial(_build, region, maps), summary)


@dataclass(frozen=True)
class _FeatureMap:
    """The tensor `name` has the values of `rows` with the channels first. `nodes` make one of the other."""

    rows: str
    name: str
    nodes: tuple[Node, ...]
    is_ahead: bool


def _keeps(graph: Graph, reshape: Node, axes: Sequence[int]) -> bool:
    before, after = graph.info(reshape.inputs[0]).shape or (), graph.info(reshape.outputs[0]).shape or ()
    return min(len(before), len(after)) >= 3 and all(before[axis] == after[axis] for axis in axes)


def _feature_map(graph: Graph, rows: str, path: Sequence[Node], is_ahead: bool) -> _FeatureMap | None:
    """`path` leads away from `rows`. As much of it is taken as gives a feature map."""
    found, is_transposed = None, False
    for count, node in enumerate(path, 1):
        if node.op == "Transpose":
            order = arguments.permutation(graph, node)
            wanted = [0, *range(2, len(order)), 1] if is_ahead else [0, len(order) - 1, *range(1, len(order) - 1)]
            if is_transposed or len(order) < 3 or order != wanted:
                break
            is_transposed = True
        elif not _keeps(graph, node, (0, 1 if is_transposed else -1)):
            break
        name = node.inputs[0] if is_ahead else node.outputs[0]
        if is_transposed and graph.info(name).rank in (3, 4, 5):
            found = _FeatureMap(rows, name, tuple(path[:count]), is_ahead)
    return found


def _relayouts(graph: Graph, node: Node | None, is_ahead: bool) -> list[Node]:
    path: list[Node] = []
    while node and len(path) < _MOST_RELAYOUTS and (node.op == "Transpose" or node.op in operators.RESHAPES):
        path.append(node)
        node = graph.producer(node.inputs[0]) if is_ahead else graph.sole_consumer(node.outputs[0])
    return path


def _maps_around(graph: Graph, region: Ports) -> list[_FeatureMap]:
    """Those that have the same positions as the first."""
    found = []
    for name in dict.fromkeys(name for ports in region.values() for name in ports):
        if graph.producer(name) not in region:
            found.append(_feature_map(graph, name, _relayouts(graph, graph.producer(name), True), True))
        else:
            found += [
                _feature_map(graph, name, _relayouts(graph, each, False), False) for each in graph.consumers(name)
            ]
    maps = [each for each in found if each]
    return [each for each in maps if _positions(graph, each.name) == _positions(graph, maps[0].name)]


def _positions(graph: Graph, name: str) -> tuple[Dim, ...]:
    return (graph.info(name).shape or ())[2:]


def _channels_first(edit: Edit, rows: str, like: _FeatureMap) -> str:
    """The rows as a map with the positions of another."""
    *leading, channels = edit.sizes(rows)
    turned = edit.transpose(rows, [0, len(leading), *range(1, len(leading))])
    if (edit.info(turned).shape or ())[2:] == _positions(edit.graph, like.name):
        return turned
    return edit.reshape(turned, [leading[0], channels, *_sizes_of_positions(edit, like)])


def _sizes_of_positions(edit: Edit, like: _FeatureMap) -> list[Size]:
    """Those of a map that is yet to be computed are taken from the Reshape that makes it."""
    sizes = edit.sizes(like.name)[2:]
    if like.is_ahead or all(isinstance(size, int) for size in sizes):
        return sizes
    raise Refused("dynamic-shape", f"the sizes of '{like.name}' are known only after the layers; use --static")


def _channels_last(edit: Edit, twin: str, leading: Sequence[Size]) -> str:
    rank = edit.info(twin).rank or 0
    return edit.reshape(edit.transpose(twin, [0, *range(2, rank), 1]), [*leading, edit.sizes(twin)[1]])


def _on_maps(edit: Edit, node: Node, twins: dict[str, str], axes: int) -> str:
    unit = (1,) * axes
    if node.op == "MatMul":
        weights = edit.weight(node.inputs[1], lambda matrix: matrix.T.reshape(*matrix.shape[::-1], *unit))
        return edit.clone(node, [twins[node.inputs[0]], weights], "Conv", kernel_shape=list(unit))[0]
    inputs = [twins.get(name, name) for name in node.inputs]
    for place, name in enumerate(node.inputs):
        if name and name not in twins and (edit.info(name).rank or 0) > 0 and node.op in operators.BROADCASTING:
            inputs[place] = edit.weight(name, lambda row: row.reshape(-1, *unit))
    return edit.clone(node, inputs)[0]


def _build(region: Ports, maps: Sequence[_FeatureMap], edit: Edit) -> None:
    graph, like = edit.graph, min(maps, key=lambda each: not each.is_ahead)
    twins = {each.rows: each.name for each in maps if each.is_ahead}
    for node, ports in region.items():
        for name in ports[:-1]:
            if name not in twins:
                twins[name] = _channels_first(edit, name, like)
        twins[node.outputs[0]] = _on_maps(edit, node, twins, len(_positions(graph, like.name)))
    served = {each.nodes[0] for each in maps if not each.is_ahead}
    for each in maps:
        if not each.is_ahead:
            edit.replace(each.name, twins[each.rows])
    for name in (node.outputs[0] for node in region):
        if graph.is_output(name) or any(each not in region and each not in served for each in graph.consumers(name)):
            edit.replace(name, _channels_last(edit, twins[name], _leading_sizes(edit, region, twins[name])))


def _leading_sizes(edit: Edit, region: Ports, twin: str) -> list[Size]:
    """Those of the rows, but for the last."""
    rows = next(iter(region.values()))[0]
    batch, _, *positions = edit.sizes(twin)
    if (edit.info(rows).shape or ())[1:-1] == (edit.info(twin).shape or ())[2:]:
        return [batch, *positions]
    return edit.sizes(rows)[:-1]


def _merged(
    graph: Graph, context: Context, region: Ports, maps: Sequence[_FeatureMap], nodes: Sequence[Node]
) -> Iterator[Candidate]:
    """For one layer, with its bias, that only a convolution reads."""
    product, *affines = region
    behind = maps[-1]
    following = graph.sole_consumer(behind.name)
    layer = layer_of(graph, following) if following and following.op == "Conv" and not behind.is_ahead else None
    if (
        layer is None
        or product.op != "MatMul"
        or not has_constants(graph, layer.node)
        or not is_open(layer.node, context, *HARMLESS)
    ):
        return
    name, rank, outputs = product.outputs[0], graph.info(product.outputs[0]).rank or 0, layer.map.conv.inputs
    for node in affines:
        if graph.sole_consumer(name) is not node or not is_affine(graph, node, name, outputs, rank, axis=rank - 1):
            return
        name = node.outputs[0]
    if graph.sole_consumer(name) is not behind.nodes[0]:
        return
    conv = Convolution(size_along(graph, product.inputs[0], -1), outputs, 1, (Axis(),) * len(layer.map.conv.axes))
    try:
        merged = chained(Map(conv, bool(affines), partial(_values, product, affines, conv)), layer.map)
    except Refused:
        return

    def build(edit: Edit) -> None:
        data = maps[0].name if maps[0].is_ahead else _channels_first(edit, product.inputs[0], behind)
        edit.replace(layer.node.outputs[0], emit(edit, layer.node, data, merged))

    yield Candidate([*nodes, layer.node], build, f"merge a MatMul and a convolution into {merged.conv}", {"merges": 1})


def _values(product: Node, affines: Sequence[Node], conv: Convolution, edit: Edit) -> Values:
    scale, shift = chain_of(edit, affines, product.outputs[0], conv.outputs)
    weights = value_of(edit, product.inputs[1]).astype(np.float64).T * scale[:, None]
    return weights.reshape(*weights.shape, *conv.kernel), shift
