"""Moves the nodes of a subgraph into the scope around it."""

from __future__ import annotations

from onnx import GraphProto

from rewriter.graph.draft import Draft, Refused
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, attributes_of, bodies_of, id_of, origins_of, place_of, proto_of
from rewriter.graph.serialize import copy_of


def body_of(node: Node, attribute: str) -> Scope:
    """The subgraph in an attribute of a node."""
    names = [name for name, each in attributes_of(node).items() if each.HasField("g")]
    body: Scope = bodies_of(node)[names.index(attribute)]
    return body


def _names_elsewhere(scope: Scope, holder: Node) -> set[str]:
    """The tensors that a scope and its subgraphs define, other than those inside `holder`."""
    inside = {nested for body in bodies_of(holder) for nested in body.nested()}
    others = [each for each in scope.nested() if each not in inside]
    return {name for each in others for name in (*each.inputs, *each.initializers, *each.producers)}


def inlined(draft: Draft, holder: Node, attribute: str) -> list[str]:
    """Add the nodes of a subgraph without inputs to the draft, and return its outputs.

    Tensors keep their names, unless the scope around or another of its subgraphs has the same.
    """
    body = body_of(holder, attribute)
    if body.inputs or (isinstance(body.proto, GraphProto) and body.proto.sparse_initializer):
        raise Refused("unsupported-subgraph", f"the {attribute} of {holder!r} has inputs or sparse initializers")
    taken = _names_elsewhere(draft.scope, holder)
    own = [*body.initializers, *body.producers]
    renamed = {name: draft.fresh(f"{name}/{draft.tag}") for name in own if name in taken}
    captured = {name for node in body.nodes for nested in bodies_of(node) for name in nested.captures()}
    if clashes := captured.intersection(renamed):
        raise Refused("name-clash", f"a nested subgraph reads '{min(clashes)}', and another tensor has that name")

    for name in own:
        stored = body.stored(name)
        if stored is not None:
            new = renamed.get(name, name)
            draft.constants[new] = body.model.storage.array(stored)
            draft.infos[new] = draft.samples[new] = body.info(name)
    for node in body.nodes:
        if node.op == "Constant" and body.stored(node.outputs[0]) is not None:
            continue
        proto = copy_of(proto_of(node))
        proto.input[:] = [renamed.get(name, name) for name in node.inputs]
        proto.output[:] = [renamed.get(name, name) for name in node.outputs]
        moved = Node(proto, id_of(node), place_of(holder), origins_of(node), bodies_of(node))
        infos = [body.info(name) for name in node.outputs]
        draft.adopt(moved, infos, [body.sample_info(name) for name in node.outputs])

    # An output is about to take over another name, which a nested subgraph that reads it would not follow.
    outputs = [renamed.get(name, name) for name in body.outputs]
    return [draft.node("Identity", [name], 1, {})[0] if name in captured else name for name in outputs]
