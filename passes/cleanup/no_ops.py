"""Drops the operators that hand on a tensor as it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Pass, arguments, operators
from rewriter.pass_api.internal import Dim, counted

from ..common.spellings import ends_a_spelled_norm
from ..common.tensors import is_read
from .sweeps import TIDIES, TIDIES_BY_VALUE, Place, sweep
from .weights import is_learned

_FARTHEST = 64  # nodes that are searched ahead of a Slice
_LONGEST_RUN = 8  # of reshapes that may undo each other
# The operand that changes nothing, and the inputs at which it may stand.
_NEUTRAL = {
    "Add": (0, (1, 0)),
    "And": (1, (1, 0)),
    "Div": (1, (1,)),
    "Mul": (1, (1, 0)),
    "Or": (0, (1, 0)),
    "Pow": (1, (1,)),
    "Sub": (0, (1,)),
}


class DropNoOps(Pass):
    """Exporters leave Identity and Dropout nodes, Casts to the same type, and Reshapes, Transposes, Slices, Pads,
    Resizes, Expands, Concats and Wheres that change nothing. Each hides its neighbours from the other passes.

    An output keeps its name: the node ahead takes it over. Where that cannot be, as for an input, the node stays.
    """

    summary = "Drop Identity, and other operators that change nothing"
    traits = TIDIES
    example = Example(
        "float[n,8] x",
        before="a = Cast<to=1>(x); b = Reshape(a, [-1,8]); c = Relu(b); y = Identity(c)",
        after="y = Relu(x)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        return _candidates(graph, _source, "no-op")


class DropNeutralArithmetic(Pass):
    """A bias of zeros or a scale of ones, as in an untrained model or an export that spells out its defaults.

    Only exact zeros and ones count, so an epsilon such as 1e-10 stays. A node that broadcasts its data stays too.
    So do the gain and the bias of a spelled-out norm, by which classic TensorRT knows it.
    """

    summary = "Drop the addition of zeros and the multiplication by ones"
    traits = TIDIES_BY_VALUE
    example = Example(
        "float[n,8] x",
        before="a = Mul(x, 1.0); b = Add(a, float[8]{0}); y = Relu(b)",
        after="y = Relu(x)",
    )

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        return _candidates(graph, partial(_beside_neutral, learned=True), "neutral operation")


def _candidates(graph: Graph, source_of: Callable[[Graph, Node], str], what: str) -> Iterator[Candidate]:
    sources = {node: source for node in graph.nodes if (source := source_of(graph, node))}
    inner = [node for node in sources if not graph.is_output(node.outputs[0]) and _can_be_renamed(graph, node)]
    if inner:
        places = [Place(node.outputs[0], [sources[node]]) for node in inner]
        yield sweep(inner, places, f"drop {counted(len(inner), what)}")
        return
    for node, source in sources.items():
        maker = graph.producer(source)
        if graph.is_output(node.outputs[0]) and maker and _can_give_output(graph, maker, source):
            yield Candidate([node, maker], partial(_build_output, node, maker, source), f"drop {counted(1, what)}")


def _can_be_renamed(graph: Graph, node: Node) -> bool:
    """A subgraph reads a tensor around it by its name."""
    readers = (reader for name in node.outputs if name for reader in graph.consumers(name))
    return not any(reader.has_subgraphs for reader in readers)


def _can_give_output(graph: Graph, maker: Node, source: str) -> bool:
    is_standard = maker.op != "Constant" and operators.schema(maker.op, graph.opset) is not None
    return is_standard and not graph.is_output(source) and _can_be_renamed(graph, maker)


def _build_output(node: Node, maker: Node, source: str, edit: Edit) -> None:
    twins: Mapping[str, str] = dict(zip(maker.outputs, edit.clone(maker, maker.inputs), strict=True))
    edit.replace(node.outputs[0], twins[source])
    for name, twin in twins.items():
        if name:
            edit.replace(name, twin)


def _source(graph: Graph, node: Node) -> str:
    """The tensor that a node's result is for every input of the model; empty if there is none."""
    if node.op in operators.RESHAPES:
        return _ahead_of_reshapes(graph, node)
    if node.op in _NEUTRAL:
        return _beside_neutral(graph, node, learned=False) or _ahead_of_its_inverse(graph, node)
    if node.op == "Where":
        return _always_chosen(graph, node)
    is_idle = _IS_IDLE.get(node.op)
    return node.input(0) if is_idle and is_idle(graph, node) else ""


def _has_shape_of(graph: Graph, name: str, other: str) -> bool:
    shape = graph.info(name).shape
    return shape is not None and shape == graph.info(other).shape


def _ahead_of_reshapes(graph: Graph, last: Node) -> str:
    node: Node | None = last
    for _ in range(_LONGEST_RUN):
        if node is None or node.op not in operators.RESHAPES:
            break
        source, result = node.input(0), last.outputs[0]
        if _has_shape_of(graph, source, result) or graph.info(source).rank == graph.info(result).rank == 1:
            return source
        node = graph.producer(source)
    return ""


def _beside_neutral(graph: Graph, node: Node, learned: bool) -> str:
    """The other operand, if one is neutral and does not broadcast it."""
    neutral, indices = _NEUTRAL.get(node.op, (0, ()))
    for index in indices:
        operand, data = node.input(index), node.input(1 - index)
        if not graph.is_constant(operand) or is_learned(graph, operand) != learned:
            continue
        info = graph.info(operand)
        is_scalar = info.size == 1 and (info.rank or 0) <= (graph.info(data).rank or 0)
        if is_scalar or _has_shape_of(graph, data, node.outputs[0]):
            values = graph.constant(operand)
            if values is not None and (values == neutral).all():
                return "" if ends_a_spelled_norm(graph, node) else data
    return ""


def _always_chosen(graph: Graph, where: Node) -> str:
    """The operand that a constant condition picks throughout, if nothing broadcasts it."""
    condition = graph.info(where.input(0)).known
    if condition is None or condition.any() != condition.all():
        return ""
    chosen = where.input(1 if condition.all() else 2)
    return chosen if _has_shape_of(graph, chosen, where.outputs[0]) else ""


def _keeps_shape(graph: Graph, node: Node) -> bool:
    return _has_shape_of(graph, node.input(0), node.outputs[0])


def _offset(graph: Graph, node: Node | None) -> int | None:
    """The one whole number that a node adds to its first input."""
    if node is None or node.op not in ("Add", "Sub"):
        return None
    term = graph.info(node.inputs[1]).known
    if term is None or term.size != 1 or term.dtype != np.int64:
        return None
    return int(term.item()) if node.op == "Add" else -int(term.item())


def _ahead_of_its_inverse(graph: Graph, node: Node) -> str:
    """The size that two sums lead back to, as in (n - 1) + 1."""
    first, offset = graph.producer(node.input(0)), _offset(graph, node)
    if first is None or offset is None or _offset(graph, first) != -offset:
        return ""
    return first.inputs[0] if _has_shape_of(graph, first.inputs[0], node.outputs[0]) else ""


def _keeps_type(graph: Graph, node: Node) -> bool:
    return graph.info(node.input(0)).dtype == graph.info(node.outputs[0]).dtype != 0


def _has_one_part(graph: Graph, node: Node) -> bool:
    return len(node.outputs if node.op == "Split" else node.inputs) == 1


def _is_inference(graph: Graph, node: Node) -> bool:
    is_training = arguments.listed(graph, node, "training_mode")
    return is_training in ([], [False]) and not any(name and is_read(graph, name) for name in node.outputs[1:])


def _keeps_order(graph: Graph, node: Node) -> bool:
    order = arguments.permutation(graph, node)
    return bool(order) and order == sorted(order)


def _cuts_nothing(graph: Graph, node: Node) -> bool:
    steps = arguments.listed(graph, node, "steps")
    if steps is None or not set(steps) <= {1} or not _keeps_shape(graph, node):
        return False
    return arguments.listed(graph, node, "ends") is not None or not _follows_a_deep_crop(graph, node)


def _follows_a_deep_crop(graph: Graph, last: Node) -> bool:
    """`x[:-2]` is taken to be two shorter than `x`, but cannot be shorter than empty. Filled up again, it may be longer
    than is inferred, so that a Slice to the length of `x` does cut it.
    """
    nodes = [last]
    for node in itertools.islice(nodes, _FARTHEST):
        sizes = graph.info(node.outputs[0]).shape or ()
        if node is not last and node.op == "Slice" and any(map(_is_negative_at_one, sizes)):
            return True
        makers = dict.fromkeys(map(graph.definition, node.inputs))
        nodes += [maker for maker in makers if maker and maker not in nodes]
    return False


def _is_negative_at_one(size: Dim) -> bool:
    return not isinstance(size, int) and sum(coefficient for _, coefficient in size.terms) < 0


def _pads_nothing(graph: Graph, node: Node) -> bool:
    pads = arguments.listed(graph, node, "pads")
    return bool(pads) and not any(pads or ())


def _resizes_nothing(graph: Graph, node: Node) -> bool:
    """Every grid but TensorFlow's shifted one then meets the positions of the data."""
    resizing = arguments.resizing(graph, node)
    if not resizing.is_plain or resizing.grid == "tf_half_pixel_for_nn":
        return False
    return _keeps_shape(graph, node) if resizing.by == "sizes" else set(resizing.scales or ()) == {1}


_IS_IDLE: dict[str, Callable[[Graph, Node], bool]] = {
    **dict.fromkeys(("Cast", "CastLike"), _keeps_type),
    **dict.fromkeys(("Concat", "Max", "Mean", "Min", "Split", "Sum"), _has_one_part),
    "Dropout": _is_inference,
    "Expand": _keeps_shape,
    "Identity": lambda graph, node: True,
    "Pad": _pads_nothing,
    **dict.fromkeys(operators.RESIZES, _resizes_nothing),
    "Slice": _cuts_nothing,
    "Tile": lambda graph, node: set(arguments.listed(graph, node, "repeats") or ()) == {1},
    "Transpose": _keeps_order,
}
