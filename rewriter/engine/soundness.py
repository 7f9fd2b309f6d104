"""Keeps every pass from breaking a model: for ONNX, for the chosen TensorRT, or where a tensor is empty."""

from __future__ import annotations

from collections.abc import Iterator

from rewriter.graph import operators
from rewriter.graph.change import Change, Side
from rewriter.graph.commit import schema_fault
from rewriter.graph.draft import Refused
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of
from rewriter.graph.selections import crops_a_dynamic_axis
from rewriter.graph.shapes import objection
from rewriter.pass_api.target import Target
from rewriter.support.blockers import Blocker, of_node

_NO_REFUSALS = ("plugin", "disputed")  # a pass may bring in a plugin, and `require_agreement` sees to disputes
_BEYOND_REPAIR = ("int64/range", "tensor/axes", "tensor/elements")
_WINDOWS = operators.CONVOLUTIONS | operators.POOLS | {"STFT"}
_REACH = 16  # nodes between a Slice and a new window


def _originals(change: Change) -> Iterator[tuple[Scope, Node]]:
    """The removed nodes, with those of their subgraphs."""
    for node in change.removed:
        yield change.scope, node
        for body in bodies_of(node):
            for scope in body.nested():
                yield from ((scope, inner) for inner in scope.nodes)


def _objection(side: Side, node: Node) -> str | None:
    return objection(node, [side.info(name) for name in node.inputs], side.opset)


def _require_valid(change: Change) -> None:
    """A malformed node is a fault in the pass's code, and is left for `validate` to raise."""
    for node in change.added:
        reason = _objection(change, node)
        if not reason or schema_fault(change.scope, node):
            continue
        if not any(old.op == node.op and _objection(scope, old) for scope, old in _originals(change)):
            raise Refused("invalid-result", f"ONNX would reject the new {node.op}: {reason}")


def _refusals(side: Side, node: Node, target: Target) -> list[Blocker]:
    return [each for each in of_node(side, node, target) if each.kind not in _NO_REFUSALS]


def _fault(blocker: Blocker) -> str:
    """Equal for the same fault at two nodes, whose sizes may differ."""
    return blocker.key if blocker.kind == "size" else blocker.reason


def _require_buildable(change: Change, target: Target) -> None:
    """A repair may write forms that are then repaired in their turn."""
    after = [(node, blocker) for node in change.added for blocker in _refusals(change, node, target)]
    if change.traits.required:
        after = [(node, blocker) for node, blocker in after if blocker.key in _BEYOND_REPAIR]
    if not after:
        return
    before = {_fault(blocker) for scope, node in _originals(change) for blocker in _refusals(scope, node, target)}
    for node, blocker in after:
        if _fault(blocker) not in before:
            raise Refused("would-not-build", f"the new {node.op} would not build: {blocker.reason}")


def removes_a_blocker(change: Change, target: Target) -> bool:
    """Whether a fault goes that TensorRT would refuse even in a dead or constant node, and none like it is left."""

    def faults(side: Scope | Change, node: Node) -> set[str]:
        found = (each for each in _refusals(side, node, target) if each.severity == "error")
        return {_fault(each) for each in found if node.op != "Constant" or each.kind == "attribute"}

    readers = (reader for name in change.replaced for reader in change.scope.consumers(name))
    removed = {fault for scope, node in _originals(change) for fault in faults(scope, node)}
    removed.update(fault for node in readers for fault in faults(change.scope, node) - faults(change, node))
    if not removed:
        return False
    staying = [node for node in change.scope.members if node not in change.gone]
    return not removed <= {fault for node in (*staying, *change.added) for fault in faults(change, node)}


def _require_contents(change: Change) -> None:
    """A window finds no room in an empty tensor, and a Reshape reads its size of 0 as another."""
    scope = change.scope
    sets = {"the shapes of set 1": scope.samples}
    sets |= {words: samples.get(scope, {}) for words, samples in scope.model.other_samples.items()}
    names = [name for node in change.removed for name in node.inputs + node.outputs]
    for words, samples in sets.items():
        for name in names:
            if name in samples and 0 in (samples[name].static or ()) and scope.info(name).size != 0:
                raise Refused("can-be-empty", f"'{name}' is empty at {words}")


def _crop_before(change: Change, name: str) -> Node | None:
    """The model's own Slice that shortens a dynamic axis on the way to a tensor, with no window between."""
    for _ in range(_REACH):
        node = change.definition(name)
        if node is None or node.op in _WINDOWS or not node.inputs:
            break
        if node in change.scope.members and not node.made_by and crops_a_dynamic_axis(change, node):
            return node
        name = node.inputs[0]
    return None


def _require_room(change: Change) -> None:
    """Where the original has no window, it runs on what a Slice leaves of a short input, even if that is nothing."""
    if any(node.op in _WINDOWS for _, node in _originals(change)):
        return
    for node in change.added:
        if node.op in _WINDOWS and (crop := _crop_before(change, node.input(0))):
            raise Refused("can-be-empty", f"{crop!r} may leave nothing of a short input, which a {node.op} cannot take")


def require_soundness(change: Change, target: Target) -> None:
    """Refuse a change that brings in a fault which the removed nodes do not have. A sketch is never applied."""
    if not change.traits.required and not change.prunes:
        _require_contents(change)
        _require_room(change)
    if not change.is_sketch:
        _require_valid(change)
        _require_buildable(change, target)
