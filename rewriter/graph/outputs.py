"""Cuts a model at named tensors, which become its outputs."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import ValueInfoProto, helper

from rewriter.errors import InputError
from rewriter.graph.inference import derived
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import proto_of, reads_of
from rewriter.graph.serialize import copy_of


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


def _needed(graph: Scope, outputs: Iterable[str]) -> set[str]:
    """The tensors that the outputs depend on, with all outputs of the nodes that make them."""
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(reads_of(node), filter(None, node.outputs))
    return needed


def _keep(items: Any, kept: Sequence[bool]) -> None:
    for index in reversed(range(len(items))):
        if not kept[index]:
            del items[index]


def cut_at(model: Model, outputs: Sequence[str]) -> Model:
    """The part of an unedited model that computes these tensors. It takes the same inputs."""
    names = tuple(dict.fromkeys(outputs))
    if names == model.graph.outputs:
        return model
    declarations = [_declaration(model, name) for name in names]
    needed, weights = _needed(model.graph, names), model.graph.initializers
    proto = copy_of(model.proto)
    graph = proto.graph
    _keep(graph.node, [not needed.isdisjoint(node.output) for node in graph.node])
    _keep(graph.initializer, [tensor.name in needed for tensor in graph.initializer])
    _keep(graph.sparse_initializer, [tensor.values.name in needed for tensor in graph.sparse_initializer])
    _keep(graph.input, [value.name in needed or value.name not in weights for value in graph.input])
    _keep(graph.value_info, [value.name in needed and value.name not in names for value in graph.value_info])
    del graph.output[:]
    graph.output.extend(declarations)
    part = derived(model, proto)
    part.unconverted = model.unconverted
    return part
