"""How each operator works on [N, C, L, 1] in place of [N, C, L]. An operator without a handler is a border."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from rewriter.pass_api import Edit, Graph, Node, arguments, is_weight, operators
from rewriter.pass_api.internal import is_expanded

from .. import moves
from ..moves import Move, on_first

_LIFTED = (0, 1, 2, None)
Carries = Callable[[str], bool]  # whether a tensor can get the extra axis


def _move(ports: Sequence[str], write: Callable[[Edit, list[str]], Sequence[str]]) -> Move:
    return Move(dict.fromkeys(ports, _LIFTED), write)


def _with_trailing_axis(edit: Edit, name: str) -> str:
    """An operand from outside that must broadcast, or weigh, as before."""
    info = edit.info(name)
    if not name or (info.size == 1 and (info.rank or 0) < 3):
        return name
    if is_weight(edit, name) and not is_expanded(edit, name):
        return edit.weight(name, lambda array: array[..., None])
    return edit.with_axes("Unsqueeze", name, [info.rank if info.rank is not None else 3])


def _extended(edit: Edit, vector: str) -> str:
    """A vector of three sizes or scales, with a 1 appended."""
    value = edit.constant(vector)
    if value is not None:
        return edit.literal([*value.tolist(), 1], vector)
    return edit.op("Concat", vector, edit.literal([1], vector), axis=0)


def _adapting(
    node: Node,
    names: Collection[str],
    adapt: Callable[[Edit, str], str],
    ports: Sequence[str] = (),
    **attributes: object,
) -> Move:
    """The inputs `names` go through `adapt`. By default the first input and all outputs are lifted."""

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        operands = [adapt(edit, new) if old in names else new for old, new in zip(node.inputs, inputs, strict=True)]
        return edit.restated(node, operands, **attributes)

    return _move(ports or (node.inputs[0], *node.outputs), write)


def _windowed(graph: Graph, node: Node) -> Move | None:
    """Also for an operator whose window is one position."""
    extended = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
    attributes = {name: [node.attribute(name)[-1], one] for name, one in extended.items() if node.attribute(name)}
    if pads := node.attribute("pads"):
        attributes["pads"] = [pads[0], 0, pads[-1], 0]
    weights = node.inputs[1:2] if node.op in operators.CONVOLUTIONS else ()
    return _adapting(node, weights, _with_trailing_axis, (), **attributes) if len(node.outputs) == 1 else None


def _quantizer(graph: Graph, node: Node) -> Move | None:
    if node.attribute("block_size"):
        return None
    return moves.along_axis(graph, node, _LIFTED) if node.attribute("axis", 1) < 0 else on_first(node, _LIFTED)


def _layer_norm(graph: Graph, node: Node) -> Move | None:
    axes = arguments.axes(graph, node, 3)
    if not axes or len(node.outputs) > 1 or any(graph.info(name).rank is None for name in node.inputs if name):
        return None
    return _adapting(node, node.inputs[1:], _with_trailing_axis, axis=axes[0])


def _reduction(graph: Graph, node: Node) -> Move | None:
    axes = arguments.axes(graph, node, 3)
    if not axes:
        return None
    if node.attribute("keepdims", 1):
        return on_first(node, _LIFTED, axes=axes)
    return _move(node.inputs[:1], on_first(node, _LIFTED, axes=[*axes, 3]).write)


def _resize(graph: Graph, node: Node) -> Move | None:
    resizing = arguments.resizing(graph, node, 3)
    before, after = graph.info(node.inputs[0]).shape, graph.info(node.outputs[0]).shape
    if not resizing.is_plain or resizing.mode == "cubic":
        return None
    if resizing.mode != "nearest" and (not before or not after or before[:2] != after[:2]):
        return None
    if node.attribute("axes"):
        return on_first(node, _LIFTED, axes=arguments.axes(graph, node, 3))
    return _with_vector(graph, node, arguments.tensor(graph, node, resizing.by))


def _with_vector(graph: Graph, node: Node, vector: str) -> Move | None:
    return _adapting(node, [vector], _extended) if graph.info(vector).size == 3 else None


def _shape(graph: Graph, node: Node) -> Move | None:
    wanted = range(3)[node.attribute("start", 0) : node.attribute("end")]
    cuts = {0: (wanted.start, wanted.stop)}
    return _move(node.inputs, lambda edit, inputs: [edit.slice(edit.op("Shape", *inputs), cuts)]) if wanted else None


def _all_inputs(graph: Graph, node: Node, carries: Carries) -> Move | None:
    ports = [name for name in node.inputs if carries(name)]
    others = [name for name in node.inputs if name not in ports]
    if not ports or graph.info(node.outputs[0]).rank != 3 or any(graph.info(name).rank is None for name in others):
        return None
    attributes = {"axis": node.attribute("axis") % 3} if node.op == "Concat" else {}
    return _adapting(node, others, _with_trailing_axis, (*ports, *node.outputs), **attributes)


def _reshape(graph: Graph, node: Node, carries: Carries) -> Move | None:
    """A reshape that is already there takes over the border's work."""
    source, result = node.inputs[0], node.outputs[0]
    takes, gives = carries(source), graph.info(result).rank == 3 and not is_weight(graph, source)
    ports = [name for name, lifted in ((source, takes), (result, gives)) if lifted]
    if not ports:
        return None
    if node.op == "Reshape":
        return _adapting(node, node.inputs[1:] if gives else (), _extended, ports)
    if node.op == "Flatten":
        axis = node.attribute("axis", 1)
        return _adapting(node, (), _extended, ports, axis=axis + 3 if axis < 0 else axis)
    rank = 3 if takes else graph.info(source).rank
    axes, ranks = arguments.axes(graph, node, rank), {rank, graph.info(result).rank}
    if not axes or ranks not in ({3, 4}, {2, 3}, {1, 3}):
        return None

    def write(edit: Edit, inputs: list[str]) -> list[str]:
        if 4 not in ranks:
            return [edit.with_axes(node.op, inputs[0], [*axes, 3])]
        order = [0, 1, 2]
        order.insert(axes[0], 3)
        order = order if takes else [order.index(axis) for axis in range(4)]
        sizes = edit.sizes(inputs[0], 4)
        return [inputs[0] if axes[0] == 3 else edit.reshape(inputs[0], [sizes[axis] for axis in order])]

    return _move(ports, write)


_BY_POSITION = operators.POOLS | operators.GLOBAL_POOLS | operators.CHANNEL_NORMS | {"GroupNormalization"}
# These lift their first input.
_HANDLERS: dict[str, Callable[[Graph, Node], Move | None]] = {
    **dict.fromkeys(operators.UNARY | _BY_POSITION, _windowed),
    **dict.fromkeys(operators.SOFTMAXES | {"Split"}, lambda graph, node: moves.along_axis(graph, node, _LIFTED)),
    **dict.fromkeys(operators.QUANTIZERS, _quantizer),
    **dict.fromkeys(operators.TRAILING_NORMS, _layer_norm),
    **dict.fromkeys(operators.REDUCTIONS, _reduction),
    **dict.fromkeys(operators.RESIZES, _resize),
    **dict.fromkeys(("Expand", "Tile"), lambda graph, node: _with_vector(graph, node, node.input(1))),
    "Pad": lambda graph, node: moves.pad(graph, node, _LIFTED),
    "Shape": _shape,
    "Slice": lambda graph, node: moves.along_axes(graph, node, _LIFTED),
    "Transpose": lambda graph, node: on_first(node, _LIFTED, perm=[*arguments.permutation(graph, node, 3), 3]),
}


def _move_of(graph: Graph, node: Node, carries: Carries) -> Move | None:
    if node.op in operators.BROADCASTING or node.op == "Concat":
        return _all_inputs(graph, node, carries)
    if node.op in operators.RESHAPES:
        return _reshape(graph, node, carries)
    if node.op == "ConstantOfShape" and graph.info(node.outputs[0]).rank == 3:
        return _adapting(node, node.inputs, _extended, node.outputs)
    if node.op in _HANDLERS and carries(node.input(0)) and node.inputs[0] not in node.inputs[1:]:
        return _HANDLERS[node.op](graph, node)
    return None


def moves_of(graph: Graph, convolutions: Collection[Node]) -> dict[Node, Move]:
    """Every node that could be lifted, in order. MatMul is not among them, so attention blocks stay as they are."""
    found: dict[Node, Move] = {}
    lifted: set[str] = set()

    def carries(name: str) -> bool:
        return name in lifted or (graph.info(name).rank == 3 and not is_weight(graph, name))

    for node in graph.nodes:
        if node in convolutions:
            move = _windowed(graph, node) if node.inputs[0] not in node.inputs[1:] else None
        else:
            move = _move_of(graph, node, carries)
        if move and all(node.outputs):
            found[node] = move
            lifted.update(name for name in node.outputs if name in move.ports)
    return found
