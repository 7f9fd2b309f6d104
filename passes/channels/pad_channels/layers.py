"""The layers whose weights grow: convolutions, MatMul and Gemm."""

from __future__ import annotations

from dataclasses import replace

from rewriter.pass_api import Context, Convolution, Edit, Node, Refused, emit_convolution, is_weight
from rewriter.pass_api.internal import Array, has_weights

from .analysis import Analysis, Port, Step
from .spaces import Layouts, Space, unify


def _input(analysis: Analysis, node: Node, axis: int, size: int, groups: int = 1) -> tuple[dict[str, Port], Space]:
    port = analysis.take(node.inputs[0], axis, size)
    if port is None or (groups > 1 and not unify(port.space, Space(size, groups))):
        return {}, Space(size, groups, fixed=True)
    return {node.inputs[0]: port}, port.space


def convolution(analysis: Analysis, node: Node, conv: Convolution, context: Context) -> Step:
    axis = -1 - len(conv.axes)
    inputs, source = _input(analysis, node, axis, conv.inputs, 1 if conv.depthwise else conv.groups)
    result = Space(conv.outputs, conv.groups)
    if conv.depthwise:  # an extra channel is an extra group
        multiplier = conv.outputs // conv.inputs
        result = source if multiplier == 1 else Space(conv.outputs, parts=(source,), repeat=multiplier)

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        before, after = layouts(source), layouts(result)
        grown = replace(
            conv, inputs=before.size, outputs=after.size, groups=before.size if conv.depthwise else conv.groups
        )
        shape = edit.sample(node.inputs[0])
        if context.target.buffer_fits(conv, shape) and not context.target.buffer_fits(grown, shape):
            raise Refused("exceeds-cbuf", f"padded to {grown}, '{node.name}' would no longer fit the DLA's buffer")
        whole, grouped = (before, after) if conv.transposed else (after, before)

        def weights(array: Array) -> Array:
            return whole.spread(array if conv.depthwise else grouped.of_one_group(conv.groups).spread(array, 1), 0)

        return [emit_convolution(edit, node, grown, operands[0], weights, lambda bias: after.spread(bias, 0))]

    return Step(inputs, {node.outputs[0]: Port(result, axis)}, rewrite)


def matrix_product(analysis: Analysis, node: Node) -> Step | None:
    graph = analysis.graph
    shape, bias = graph.info(node.input(1)).static, graph.info(node.input(2)).static if node.input(2) else ()
    if shape is None or len(shape) != 2 or 0 in shape or bias is None or node.attribute("transA"):
        return None
    if is_weight(graph, node.inputs[0]) or not has_weights(graph, node):
        return None
    if not graph.info(node.inputs[0]).rank:
        return None
    inner = 1 if node.attribute("transB") else 0
    inputs, source = _input(analysis, node, -1, shape[inner])
    result = Space(shape[1 - inner])
    per_channel = bias[-1:] == (result.size,)

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        before, after = layouts(source), layouts(result)
        weights = edit.weight(node.inputs[1], lambda array: after.spread(before.spread(array, inner), 1 - inner))
        rest = [edit.weight(node.inputs[2], lambda array: after.spread(array, -1))] if per_channel else node.inputs[2:]
        return edit.clone(node, [operands[0], weights, *rest])

    filler = 0.0 if per_channel or not node.input(2) else None
    return Step(inputs, {node.outputs[0]: Port(result, -1, filler)}, rewrite)
