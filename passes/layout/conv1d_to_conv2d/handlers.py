"""How each operator works on [N, C, L, 1] in place of [N, C, L]. An operator without a handler is a border."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rewriter.pass_api import Carrier, Edit, Graph, Node, integers, is_expanded, is_weight, operators

from ...common.cuts import axes_of, with_axes

Rewrite = Callable[[Carrier], Sequence[str]]


@dataclass(frozen=True)
class Step:
    ports: tuple[str, ...]  # the inputs and outputs that get the extra axis
    rewrite: Rewrite


class _Scope:
    """A graph, and the tensors that are lifted so far."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.lifted: set[str] = set()

    def carries(self, name: str) -> bool:
        return name in self.lifted or (self.graph.info(name).rank == 3 and not is_weight(self.graph, name))


def _with_trailing_axis(edit: Edit, name: str) -> str:
    """An operand from outside that must broadcast, or weigh, as before."""
    info = edit.info(name)
    if not name or (info.size == 1 and (info.rank or 0) < 3):
        return name
    if is_weight(edit, name) and not is_expanded(edit, name):
        return edit.weight(name, lambda array: array[..., None])
    return edit.with_axes("Unsqueeze", name, [info.rank if info.rank is not None else 3])


def _on_first(node: Node, others: Callable[[Carrier], Sequence[str]] | None = None, **attributes: Any) -> Step:
    """The first input and all outputs are lifted; `others` gives the remaining inputs."""

    def rewrite(carrier: Carrier) -> list[str]:
        rest = others(carrier) if others else [carrier.plain(name) for name in node.inputs[1:]]
        return carrier.edit.clone(node, [carrier.carried(node.inputs[0]), *rest], **attributes)

    return Step((node.inputs[0], *node.outputs), rewrite)


def _with_list(node: Node, index: int, name: str, values: Sequence[int]) -> Step:
    """Like `_on_first`, with new values for a list that is an attribute or an input, by opset."""
    if not node.input(index):
        return _on_first(node, None, **{name: list(values)})
    return _on_first(
        node, lambda c: [c.edit.ints(values) if i == index else c.plain(n) for i, n in enumerate(node.inputs) if i]
    )


def _window(node: Node) -> dict[str, list[int]]:
    extended = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
    attributes = {name: [node.attribute(name)[-1], one] for name, one in extended.items() if node.attribute(name)}
    if pads := node.attribute("pads"):
        attributes["pads"] = [pads[0], 0, pads[-1], 0]
    return attributes


def _convolution(node: Node) -> Step:
    def others(carrier: Carrier) -> list[str]:
        weights, *bias = map(carrier.plain, node.inputs[1:])
        return [_with_trailing_axis(carrier.edit, weights), *bias]

    return _on_first(node, others, **_window(node))


def _same(scope: _Scope, node: Node) -> Step | None:
    return _on_first(node, None, **_window(node)) if len(node.outputs) == 1 else None


def _along_axis(scope: _Scope, node: Node) -> Step | None:
    if node.attribute("block_size"):
        return None
    last = node.op.endswith("max") and scope.graph.opset >= 13
    axis = node.attribute("axis", -1 if last else 0)
    return _on_first(node, **({"axis": axis + 3} if axis < 0 else {}))


def _layer_norm(scope: _Scope, node: Node) -> Step | None:
    if len(node.outputs) > 1 or any(scope.graph.info(name).rank is None for name in node.inputs if name):
        return None
    axis = node.attribute("axis", -1) % 3
    return _on_first(node, lambda c: [_with_trailing_axis(c.edit, c.plain(n)) for n in node.inputs[1:]], axis=axis)


def _all_inputs(scope: _Scope, node: Node) -> Step | None:
    graph = scope.graph
    ports = [name for name in node.inputs if scope.carries(name)]
    if not ports or graph.info(node.outputs[0]).rank != 3:
        return None
    if any(graph.info(name).rank is None and name not in ports for name in node.inputs):
        return None
    attributes = {"axis": node.attribute("axis") % 3} if node.op == "Concat" else {}

    def rewrite(c: Carrier) -> list[str]:
        inputs = [c.carried(n) if n in ports else _with_trailing_axis(c.edit, c.plain(n)) for n in node.inputs]
        return c.edit.clone(node, inputs, **attributes)

    return Step((*ports, *node.outputs), rewrite)


def _slice(scope: _Scope, node: Node) -> Step | None:
    """TensorRT takes a Slice without axes only if it has a start for each, which the lifted one has not."""
    if scope.graph.opset < 10:
        return _on_listed_axes(scope, node)
    if node.input(3) and (listed := integers(scope.graph, node, 3, "axes")) and min(listed) >= 0:
        return _on_first(node)
    axes = axes_of(scope.graph, node)
    if axes is None:
        return None
    places = [axis % 3 for axis in axes]
    return _on_first(node, lambda c: with_axes(c.edit, ["", *map(c.plain, node.inputs[1:])], places)[1:])


def _on_listed_axes(scope: _Scope, node: Node) -> Step | None:
    axes = integers(scope.graph, node, 3, "axes")
    if axes is None:
        return None
    return _with_list(node, 3, "axes", [a % 3 for a in axes]) if min(axes, default=0) < 0 else _on_first(node)


def _pad(scope: _Scope, node: Node) -> Step | None:
    if node.input(3):
        return _on_listed_axes(scope, node)
    pads = integers(scope.graph, node, 1, "pads")
    return _with_list(node, 1, "pads", [*pads[:3], 0, *pads[3:], 0]) if pads else None


def _reduction(scope: _Scope, node: Node) -> Step | None:
    axes = integers(scope.graph, node, 1, "axes")
    if axes is None or (not axes and node.attribute("noop_with_empty_axes")):
        return None
    keeps, axes = node.attribute("keepdims", 1), [a % 3 for a in axes]
    step = _with_list(node, 1, "axes", axes if keeps else [*axes, 3]) if axes else _on_first(node)
    return step if keeps else Step(node.inputs[:1], step.rewrite)


def _extended(edit: Edit, vector: str) -> str:
    """A vector of three sizes or scales, with a 1 appended."""
    value = edit.constant(vector)
    if value is not None:
        return edit.literal([*value.tolist(), 1], vector)
    return edit.op("Concat", vector, edit.literal([1], vector), axis=0)


def _resize(scope: _Scope, node: Node) -> Step | None:
    graph, mode = scope.graph, node.attribute("mode", "nearest")
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    vectors = [name for name in node.inputs[1:] if graph.info(name).size == 3]
    cropping = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or mode == "cubic" or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if mode != "nearest" and (not before or not after or before[:2] != after[:2]):
        return None
    if axes := node.attribute("axes"):
        return _on_first(node, axes=[axis % 3 for axis in axes])
    if len(vectors) != 1:
        return None
    return _on_first(node, lambda c: [_extended(c.edit, c.plain(n)) if n in vectors else n for n in node.inputs[1:]])


def _repeat(scope: _Scope, node: Node) -> Step | None:
    if scope.graph.info(node.inputs[1]).size != 3:
        return None
    return _on_first(node, lambda c: [_extended(c.edit, c.plain(node.inputs[1]))])


def _transpose(scope: _Scope, node: Node) -> Step | None:
    return _on_first(node, perm=[*node.attribute("perm", [2, 1, 0]), 3])


def _shape(scope: _Scope, node: Node) -> Step | None:
    wanted = range(3)[node.attribute("start", 0) : node.attribute("end")]

    def rewrite(c: Carrier) -> list[str]:
        return [c.edit.slice(c.edit.op("Shape", c.carried(node.inputs[0])), {0: (wanted.start, wanted.stop)})]

    return Step(node.inputs[:1], rewrite) if wanted else None


def _fill(scope: _Scope, node: Node) -> Step | None:
    if scope.graph.info(node.outputs[0]).rank != 3:
        return None
    return Step(node.outputs, lambda c: c.edit.clone(node, [_extended(c.edit, c.plain(node.inputs[0]))]))


def _reshape(scope: _Scope, node: Node) -> Step | None:
    """A reshape that is already there takes over the border's work."""
    graph, (source, result) = scope.graph, (node.inputs[0], node.outputs[0])
    takes, gives = scope.carries(source), graph.info(result).rank == 3 and not is_weight(graph, source)
    rank = 3 if takes else graph.info(source).rank
    axes = [] if node.op in ("Reshape", "Flatten") else integers(graph, node, 1, "axes")
    if not (takes or gives) or axes is None:
        return None
    ranks = {rank, graph.info(result).rank}
    if node.op in ("Squeeze", "Unsqueeze") and (not axes or ranks not in ({3, 4}, {2, 3}, {1, 3})):
        return None

    def rewrite(c: Carrier) -> list[str]:
        edit, data = c.edit, c.carried(source) if takes else c.plain(source)
        if node.op == "Reshape":
            shape = c.plain(node.inputs[1])
            return edit.clone(node, [data, _extended(edit, shape) if gives else shape])
        if node.op == "Flatten":
            axis = node.attribute("axis", 1)
            return edit.clone(node, [data], axis=axis + 3 if axis < 0 else axis)
        if 4 not in ranks:
            return [edit.with_axes(node.op, data, [*(axis % 3 for axis in axes), 3])]
        order = [0, 1, 2]
        order.insert(axes[0] % 4, 3)
        order = order if takes else [order.index(axis) for axis in range(4)]
        sizes = edit.sizes(data, 4)
        return [data if axes[0] % 4 == 3 else edit.reshape(data, [sizes[axis] for axis in order])]

    ports = [name for name, lifted in ((source, takes), (result, gives)) if lifted]
    return Step(tuple(ports), rewrite)


_Handler = Callable[[_Scope, Node], Step | None]
_NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")
# These lift their first input.
_HANDLERS: dict[str, _Handler] = {
    **dict.fromkeys((*operators.UNARY, *operators.POOLS, *operators.GLOBAL_POOLS, *_NORMS), _same),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "Split", *operators.QUANTIZERS), _along_axis),
    **dict.fromkeys(operators.REDUCTIONS, _reduction),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    "LayerNormalization": _layer_norm,
    "Pad": _pad,
    "Shape": _shape,
    "Slice": _slice,
    "Transpose": _transpose,
}
# These work out their own ports.
_FREE_HANDLERS: dict[str, _Handler] = {
    **dict.fromkeys((*operators.BROADCASTING, "Concat"), _all_inputs),
    **dict.fromkeys(operators.RESHAPES, _reshape),
    "ConstantOfShape": _fill,
}


def _step_of(scope: _Scope, node: Node) -> Step | None:
    if node.op in _FREE_HANDLERS:
        return _FREE_HANDLERS[node.op](scope, node)
    if node.op in _HANDLERS and scope.carries(node.input(0)):
        return _HANDLERS[node.op](scope, node)
    return None


def steps_of(graph: Graph, convolutions: Collection[Node]) -> dict[Node, Step]:
    """Every node that could be lifted, in order. MatMul is not among them, so attention blocks stay as they are."""
    scope, steps = _Scope(graph), {}
    for node in graph.nodes:
        step = _convolution(node) if node in convolutions else _step_of(scope, node)
        if step and all(node.outputs):
            steps[node] = step
            scope.lifted.update(name for name in node.outputs if name in step.ports)
    return steps
