"""Finds the nodes around a change that belong in its cut-out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of, reads_of
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import FLOATS

# Passes look through these, so one side may read a tensor and the other what such a node makes of it.
_SEEN_THROUGH = operators.RESHAPES | operators.QUANTIZERS | {"Cast", "Identity", "Pad", "Slice", "Transpose"}
_CHEAP = operators.POINTWISE | operators.POOLS | _SEEN_THROUGH | {"Concat"}
_REACH = 6
_MOST_AROUND = 64  # nodes in the widest context of a change


def leads_to(scope: Scope, node: Node | None, known: Collection[str]) -> bool:
    """Whether a node only moves or rounds one of the `known` tensors, perhaps in several steps."""
    for _ in range(_REACH):
        if node is None or node.op not in _SEEN_THROUGH:
            break
        if node.inputs[0] in known:
            return True
        node = scope.producer(node.inputs[0])
    return False


def _chain(start: Node | None, following: Callable[[Node], Node | None]) -> list[Node]:
    """The nodes from `start` up to the nearest one with weights."""
    chain: list[Node] = []
    while start is not None and len(chain) < _REACH and start.op in _CHEAP | operators.WEIGHTED:
        chain.append(start)
        start = None if start.op in operators.WEIGHTED else following(start)
    return chain


def adjoining_layers(scope: Scope, nodes: Iterable[Node]) -> list[Node]:
    """The layers before and after a region, as far as the nearest with weights. They decide formats and fusions."""
    inside = dict.fromkeys(nodes)
    found: dict[Node, None] = {}

    def upstream(node: Node) -> Node | None:
        return next((scope.producer(n) for n in node.inputs if n and not is_weight(scope, n)), None)

    def downstream(node: Node) -> Node | None:
        return next((reader for reader in scope.consumers(node.outputs[0]) if reader.op != "Shape"), None)

    for node in inside:
        if scope.info(node.outputs[0]).dtype in FLOATS and not is_weight(scope, node.outputs[0]):
            for following in (upstream, downstream):
                if following(node) not in inside:
                    found.update(dict.fromkeys(_chain(following(node), following)))
    return [node for node in found if node not in inside]


def fusing_neighbours(scope: Scope, nodes: Iterable[Node]) -> list[Node]:
    """What TensorRT may merge with a region: the moves just before it, and the moves and activations just after."""
    inside = dict.fromkeys(nodes)
    found: dict[Node, None] = {}

    def only_reader(name: str) -> Node | None:
        readers = [reader for reader in scope.consumers(name) if reader.op != "Shape"]
        is_data = scope.info(name).dtype in FLOATS and not is_weight(scope, name)
        return readers[0] if is_data and len(readers) == 1 and not scope.is_output(name) else None

    def follow(node: Node | None, ops: Collection[str], following: Callable[[Node], Node | None]) -> None:
        for _ in range(_REACH):
            if node is None or node in inside or node.op not in ops:
                return
            found[node] = None
            node = following(node)

    def source(name: str) -> Node | None:
        return scope.producer(name) if name and only_reader(name) else None

    for node in inside:
        for name in node.inputs:
            follow(source(name), _SEEN_THROUGH, lambda move: source(move.inputs[0]))
        follow(
            only_reader(node.outputs[0]), _SEEN_THROUGH | operators.POINTWISE, lambda each: only_reader(each.outputs[0])
        )
    return list(found)


def _grown(change: Change, following: Callable[[Node], Iterable[Node | None]], steps: int) -> list[Node]:
    """The standard operators that lie within `steps` of a change, nearest first."""
    ring = [*change.removed, *change.relied_on]
    seen, found = set(ring), list[Node]()
    for _ in range(steps):
        reached = dict.fromkeys(other for node in ring for other in following(node))
        ring = [node for node in reached if node and node not in seen and "::" not in node.op and not bodies_of(node)]
        seen.update(ring)
        found += ring
    return found[:_MOST_AROUND]


def wider_contexts(change: Change, followed: Collection[str]) -> Iterator[list[Node]]:
    """Growing sets of nodes that a pass may have relied on without listing them.

    Nodes before a change only narrow what reaches it. Nodes after it can hide a fault, so they count only if they give
    floating-point results and the pass asked for the readers of the tensor, which `followed` tells.
    """
    scope = change.scope

    def sources(node: Node) -> list[Node | None]:
        return [scope.producer(name) for name in reads_of(node) if not is_weight(scope, name)]

    def readers(node: Node) -> list[Node]:
        found = [reader for name in node.outputs if name in followed for reader in scope.consumers(name)]
        return [reader for reader in found if all(scope.info(name).dtype in FLOATS for name in reader.outputs)]

    near, far = _grown(change, sources, 1), _grown(change, sources, _REACH)
    if near:
        yield near
    widest = list(dict.fromkeys(far + _grown(change, readers, 2)))
    if len(widest) > len(near):
        yield widest
