"""Finding the layers that a pass wants, reading their constants, and writing a convolution."""

from __future__ import annotations

from collections.abc import Callable, Generator

from rewriter.graph import operators
from rewriter.graph.disputes import dispute
from rewriter.graph.draft import Refused
from rewriter.graph.geometry import Convolution
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import Array
from rewriter.pass_api.contract import Refusal
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.graph import Graph

_MOST_EXPANDED = 4096  # elements


def integers(graph: Graph, node: Node, index: int, name: str) -> list[int] | None:
    """A list held in an attribute or an input, by opset: empty if absent, None if computed at run time."""
    if not node.input(index):
        return list(node.attribute(name, ()))
    value = graph.constant(node.input(index))
    return None if value is None else list(value.reshape(-1).tolist())


def is_expanded(view: Graph | Edit, name: str) -> bool:
    """Whether a constant is a large one that the graph blows up from little data, and so is not worth storing."""
    pending, seen = [name], set()
    while pending:
        tensor = pending.pop()
        node = view.producer(tensor) if (view.info(tensor).size or 0) > _MOST_EXPANDED else None
        if node is not None and node not in seen:
            if node.op in ("ConstantOfShape", "Expand", "Tile"):
                return True
            seen.add(node)
            pending += node.inputs
    return False


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def has_weights(graph: Graph, node: Node) -> bool:
    """Whether a layer's weights and bias can be rewritten."""
    return all(is_weight(graph, name) for name in node.inputs[1:] if name)


def require_weights(graph: Graph, node: Node) -> None:
    for name in filter(None, node.inputs[1:]):
        if not is_weight(graph, name):
            why = f"'{name}' is computed at run time, or is an input that can be overridden"
            raise Refused("weights-not-constant", why)


def geometry_of(graph: Graph, node: Node) -> Convolution:
    if conv := graph.convolution(node):
        return conv
    if reason := dispute(node, graph.info(node.input(0)), graph.info(node.input(1))):
        raise Refused("runtimes-disagree", reason)
    raise Refused("unknown-geometry", "its kernel or its padding cannot be worked out from the model")


def convolutions(
    graph: Graph, wanted: Callable[[Convolution], object]
) -> Generator[Refusal, None, list[tuple[Node, Convolution]]]:
    """Yields a refusal for each wanted convolution that cannot be rewritten, and returns the others.

    In `propose`, write `for node, conv in (yield from convolutions(graph, wanted))`.
    """
    found = []
    for node in graph.nodes:
        if node.op not in operators.CONVOLUTIONS:
            continue
        try:
            if wanted(conv := geometry_of(graph, node)):
                require_weights(graph, node)
                found.append((node, conv))
        except Refused as refused:
            yield Refusal(node, refused.code, str(refused))
    return found


def value_of(edit: Edit, name: str) -> Array:
    """A constant's value. Refuses the candidate if there is none."""
    array = edit.constant(name)
    if array is None:
        raise Refused("weights-not-constant", f"'{name}' cannot be computed ahead of time")
    return array


def _unchanged(array: Array) -> Array:
    return array


def emit_convolution(
    edit: Edit,
    node: Node,
    conv: Convolution,
    data: str,
    weights: Callable[[Array], Array],
    bias: Callable[[Array], Array] | None = _unchanged,
) -> str:
    """A copy of `node` with another geometry and rearranged constants. With `bias` None it has no bias."""
    inputs = [data, edit.weight(node.inputs[1], weights)]
    if bias and node.input(2):
        inputs.append(edit.weight(node.inputs[2], bias))
    return edit.clone(node, inputs, "ConvTranspose" if conv.transposed else "Conv", **conv.attributes())[0]
