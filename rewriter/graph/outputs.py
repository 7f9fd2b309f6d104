"""Cuts a model at named tensors, which become its outputs."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence

from onnx import ValueInfoProto, helper

from rewriter.errors import InputError
from rewriter.graph.inference import derived
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of, proto_of, reads_of
from rewriter.graph.serialize import copy_of, keep_only, refill


def _absent(graph: Scope, name: str) -> InputError:
    named = next((node for node in graph.nodes if proto_of(node).name == name), None)
    if named is not None:
        return InputError(f"--outputs takes tensors, and '{name}' is a node; its output is '{named.outputs[0]}'")
    nearest = difflib.get_close_matches(name, list(graph.producers), n=1)
    hint = f"; did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"--outputs names '{name}', but no node of the main graph makes such a tensor{hint}")


def _declaration(model: Model, name: str) -> ValueInfoProto:
    declared: ValueInfoProto
    for declared in model.proto.graph.output:
        if declared.name == name:
            return declared
    if name not in model.graph.producers:
        raise _absent(model.graph, name)
    info = model.graph.info(name)
    if not info.dtype:
        raise InputError(f"cannot make '{name}' an output: its element type is not known")
    sizes = None if info.shape is None else [size if isinstance(size, int) else None for size in info.shape]
    return helper.make_tensor_value_info(name, info.dtype, sizes)


def needed_for(nodes: Sequence[Node], outputs: Iterable[str]) -> set[str]:
    """The tensors that the outputs depend on, with all outputs of the nodes that make them."""
    needed = set(outputs)
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(reads_of(node), filter(None, node.outputs))
    return needed


def ranks_its_input(op: str) -> bool:
    """Whether rounding can change what an operator picks, and in which order. Plugins for suppression say NMS."""
    return op in ("NonMaxSuppression", "TopK") or "NMS" in op


def outputs_behind(model: Model, is_wanted: Callable[[str], bool]) -> set[str]:
    """The outputs that depend on a wanted operator, or on a subgraph that has one."""

    def has_one(node: Node) -> bool:
        inner = (each for body in bodies_of(node) for scope in body.nested() for each in scope.members)
        return any(is_wanted(each.op) for each in (node, *inner))

    made = {name for node in model.graph.nodes if has_one(node) for name in node.outputs}
    return {name for name in model.graph.outputs if made and made & needed_for(model.graph.nodes, [name])}


def cut_at(model: Model, outputs: Sequence[str]) -> Model:
    """The part of an unedited model that computes these tensors. It takes the same inputs."""
    names = tuple(dict.fromkeys(outputs))
    if names == model.graph.outputs:
        return model
    declarations = [_declaration(model, name) for name in names]
    needed, weights = needed_for(model.graph.nodes, names), model.graph.initializers
    proto = copy_of(model.proto)
    graph = proto.graph
    keep_only(graph.node, lambda node: needed.intersection(node.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.sparse_initializer, lambda tensor: tensor.values.name in needed)
    keep_only(graph.input, lambda value: value.name in needed or value.name not in weights)
    keep_only(graph.value_info, lambda value: value.name in needed and value.name not in names)
    refill(graph.output, declarations)
    part = derived(model, proto)
    part.unconverted = model.unconverted
    return part
