"""Reads a model, and refuses one that is damaged or unsafe with an error that names the cause."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, load_model_from_string

from rewriter.errors import InputError
from rewriter.graph import limits, opsets
from rewriter.graph.freeze import make_weights_constant
from rewriter.graph.inference import infer_declared
from rewriter.graph.malformed import fault_of
from rewriter.graph.model import Model, Scope
from rewriter.graph.tensors import Storage, is_external

FIRST_BYTE = b"\x08"  # every writer begins with the IR version


class LfsPointerError(InputError):
    """The file stands in for a model that Git LFS has not fetched."""


def tensors_in(proto: ModelProto | GraphProto | FunctionProto) -> Iterator[TensorProto]:
    """Every tensor stored anywhere in a model."""
    if isinstance(proto, ModelProto):
        for part in (proto.graph, *proto.functions):
            yield from tensors_in(part)
        return
    sparse = []
    if isinstance(proto, GraphProto):
        sparse += proto.sparse_initializer
        yield from proto.initializer
    for node in proto.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from tensors_in(attribute.g)
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from attribute.tensors
            for graph in attribute.graphs:
                yield from tensors_in(graph)
    for tensor in sparse:
        if math.prod(tensor.dims) > limits.MAX_ELEMENTS:
            raise InputError(
                f"sparse tensor '{tensor.values.name}' exceeds the limit of {limits.MAX_ELEMENTS} elements"
            )
        yield from (tensor.values, tensor.indices)


def _parse(path: Path) -> ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise InputError("it is a folder, not a model file" if path.is_dir() else "it is not a regular file")
        if path.stat().st_size > limits.MAX_PROTOBUF_BYTES:
            raise InputError("an ONNX file holds at most 2 GB; export it with external data")
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise InputError("no such file") from error
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    if not data:
        raise InputError("the file is empty")
    if b"version https://git-lfs" in data[:32]:
        raise LfsPointerError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        return load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError) as error:
        if data.startswith(FIRST_BYTE):
            raise InputError("the ONNX file is truncated, corrupt or nested too deeply") from error
        raise InputError("not an ONNX model") from error


def _expanded_size(model: Model, graph: Scope, depth: int, sizes: dict[Scope, int]) -> int:
    if depth > limits.MAX_NESTING:
        raise InputError(f"functions are recursive, or nested more than {limits.MAX_NESTING} deep")
    if graph not in sizes:
        nodes = [node for scope in graph.nested() for node in scope.members]
        bodies = filter(None, map(model.callee, nodes))
        sizes[graph] = len(nodes) + sum(_expanded_size(model, body, depth + 1, sizes) for body in bodies)
        if sizes[graph] > limits.MAX_EXPANDED_NODES:
            raise InputError(f"with its functions inlined the model exceeds {limits.MAX_EXPANDED_NODES} nodes")
    return sizes[graph]


def _checked(proto: ModelProto, path: Path | None) -> Model:
    if not proto.HasField("graph") or not proto.graph.output:
        raise InputError("not an ONNX model, or a truncated one: it has no graph with outputs")
    if not proto.opset_import:
        raise InputError("the model imports no opset; the file may be truncated")
    model = Model(proto, Storage.beside(path) if path else Storage(), path)
    for graph in model.scopes():
        for node in graph.members:
            if fault := fault_of(node, graph.opset):
                raise InputError(f"{node!r} is malformed: {fault}")
    if 0 < model.graph.opset < opsets.OLDEST_WRITTEN:
        model = opsets.raised(model)
    for tensor in tensors_in(proto):
        model.storage.check(tensor)
        model.external |= is_external(tensor)
    if model.unconverted is not None:
        model.unconverted.external = model.external
    sizes: dict[Scope, int] = {}
    for graph in (model.graph, *model.functions):
        _expanded_size(model, graph, 0, sizes)
        for name in graph.captures():
            raise InputError(f"tensor '{name}' is used, but nothing defines it")
    infer_declared(model)
    for name in model.graph.inputs:
        if not isinstance(name, str):
            raise InputError("an input has a name that is not UTF-8")
        if (model.graph.info(name).size or 0) > limits.MAX_ELEMENTS:
            raise InputError(f"input '{name}' declares more than the limit of {limits.MAX_ELEMENTS} elements")
    return model


def load(source: Any) -> Model:
    """A model from a path, a ModelProto or a GraphSurgeon graph; the source is never modified."""
    if isinstance(source, Model):
        return source
    if isinstance(source, ModelProto):
        return _checked(source, None)
    if type(source).__module__.startswith("onnx_graphsurgeon"):
        import onnx_graphsurgeon as gs

        return _checked(gs.export_onnx(source.copy()), None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a path, a ModelProto or a GraphSurgeon graph, not {type(source).__name__}")
    try:
        return _checked(_parse(Path(source)), Path(source).absolute())
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error


def as_given(model: Model) -> Model:
    """The model in the opset of its file, unless it was changed."""
    return model if model.changed or model.unconverted is None else model.unconverted


def as_read(model: Model) -> Model:
    """The model with no edit at all, sharing its data. Nothing is inferred, so it is only fit to be written."""
    fresh = Model(model.proto, model.storage, model.path)
    fresh.external, fresh.stamp = model.external, model.stamp
    return fresh


def reload(model: Model) -> Model:
    """The model as it was before any rewrite, sharing its data. Frozen shapes and constant weights stay so."""
    fresh = as_read(model)
    if model.frozen:
        infer_declared(fresh)  # frozen inputs take their types from the declared ones
        fresh.frozen = model.frozen
    if model.graph.inputs != fresh.graph.inputs:
        make_weights_constant(fresh)
    else:
        infer_declared(fresh)
    return fresh
