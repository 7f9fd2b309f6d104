"""Checks a change and makes it."""

from __future__ import annotations

from onnx import checker, helper

from rewriter.errors import brief
from rewriter.graph.change import Change
from rewriter.graph.draft import BrokenEditError
from rewriter.graph.inference import is_more_certain, pass_on
from rewriter.graph.model import Scope, as_proto
from rewriter.graph.node import Node, bodies_of, place_of, proto_of, reads_of, record_maker, rewired
from rewriter.graph.sampling import at_other_shapes


def schema_fault(scope: Scope, node: Node) -> str | None:
    """What ONNX's checker says against a node's form: its attributes and its numbers of inputs and outputs."""
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = scope.model.proto.ir_version, {"": scope.opset}
    try:
        checker.check_node(proto_of(node), context)
    except (checker.ValidationError, UnicodeDecodeError) as error:
        return brief(error)
    return None


def validate(change: Change) -> None:
    """Hold the added operators against their schemas. A copy may be as faulty as its original.

    ONNX's checker cannot see the tensors that subgraphs capture, so nodes with subgraphs are left out.
    """
    for node in change.added:
        if proto_of(node).domain or bodies_of(node) or not (fault := schema_fault(change.scope, node)):
            continue
        original = change.copies.get(node)
        if original is None or not schema_fault(change.scope, original):
            raise BrokenEditError(fault)


def commit(change: Change, maker: str) -> None:
    """Make the change, and record `maker` in the nodes that it adds. What pruning leaves is not of its making."""
    scope = change.scope
    outer = {name: scope.owner(name) for node in change.removed for name in reads_of(node)}
    outer |= dict.fromkeys(change.dropped, scope)
    for _, resampled in at_other_shapes(change):
        scope.samples.update(resampled.samples)
    for node in change.removed:
        scope.remove(node)
    _add_constants(change)
    for node in change.added:
        for body in bodies_of(node):
            body.parent = scope  # it may come from a dissolved subgraph
        if not change.prunes:
            record_maker(node, maker, change.traits.marks)
        scope.add(node)
    learned = [name for name in change.replaced if is_more_certain(change.info(name), scope.info(name))]
    for name in (*change.constants, *change.made):
        if name in change.infos:
            scope.infos[name], scope.samples[name] = change.infos[name], change.samples[name]
    if change.traits.required:
        pass_on(scope, learned)
    replaced = set(change.replaced)
    for node in change.added:
        if node.op == "Identity" and node.outputs[0] in replaced:
            _bypass(scope, scope.producers[node.outputs[0]])
    scope.model.imports.update(change.imports)
    scope.model.references.update({(each.domain, each.name): each for each in change.references})
    _mark_changed(scope)
    for name, owner in outer.items():
        _release(owner, name)
    if change.prunes:
        _order_readers(scope)


def _order_readers(scope: Scope | None) -> None:
    """As in a fresh load. Otherwise their order, and so later sites, would tell which weights came through Identity."""
    while scope is not None:
        for name, readers in scope.readers.items():
            if len(readers) > 1:
                scope.readers[name] = dict.fromkeys(sorted(readers, key=place_of))
        scope = scope.parent


def _add_constants(change: Change) -> None:
    scope = change.scope
    for name, array in change.constants.items():
        if scope.takes_initializers:
            scope.initializers[name] = array
            scope.model.names.add(name)
        else:
            holder = helper.make_node("Constant", [], [name], name, value=as_proto("", array))
            scope.add(Node(holder, name, change.place))
    for key, names in change.stores.items():
        scope.stores[key] = [name for name in (*scope.stores.get(key, ()), *names) if scope.defines(name)]


def _bypass(scope: Scope, identity: Node) -> None:
    """Drop an Identity, unless its output's name is seen from outside."""
    source, name = identity.inputs[0], identity.outputs[0]
    readers = scope.consumers(name)
    if not scope.is_output(name) and not any(bodies_of(reader) for reader in readers):
        scope.remove(identity)
        for reader in readers:
            scope.remove(reader)
            scope.add(rewired(reader, [source if n == name else n for n in reader.inputs], reader.outputs))


def _mark_changed(scope: Scope) -> None:
    """Flag a scope and those around it, whose nodes may now capture other tensors."""
    scope.changed = True
    while scope.parent is not None:
        parent = scope.parent
        holder = next((node for node in parent.members if scope in bodies_of(node)), None)
        if holder is None:
            return
        parent.remove(holder)
        scope.forget_captures()
        parent.add(holder)
        parent.changed, scope = True, parent


def _release(scope: Scope, name: str) -> None:
    """Drop a stored constant that an edit has left without a reader."""
    if scope.readers.get(name) or scope.is_output(name) or name in scope.input_set:
        return
    scope.initializers.pop(name, None)
    source = scope.producer(name)
    if source is not None and source.op == "Constant":
        scope.remove(source)
