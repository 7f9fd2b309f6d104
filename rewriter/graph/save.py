"""Writes a model so that at every moment the file on disk is whole and matches its data file.

Two files cannot be replaced in one step. So external data goes to a file named after its content, which no older
model can be using for other bytes, and replacing the model file is the one step that counts. Saves that write or
delete data in one folder take turns, or one would delete the data that another has just written as superseded.
"""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

from onnx import ModelProto, TensorProto

from rewriter.files import PathLike, entry, is_linked, locked, replacing, require_writable
from rewriter.graph import data_files, limits
from rewriter.graph.load import decode, tensors_in
from rewriter.graph.model import Model
from rewriter.graph.serialize import Serializer, header, weight_bytes
from rewriter.graph.tensors import Stored, byte_size, is_external

_ALIGNMENT = 64


def to_proto(model: Model) -> ModelProto:
    """A new ModelProto with all weights inside it."""
    if weight_bytes(model) < limits.MAX_PROTOBUF_BYTES // 2:
        return decode(b"".join(Serializer(model).encode()))
    aside: list[Stored] = []

    def place(name: str, tensor: Stored) -> TensorProto:
        aside.append(tensor)
        return _reference(name, tensor, "", len(aside) - 1)

    proto = decode(b"".join(Serializer(model, place).encode()))
    for tensor in filter(is_external, tensors_in(proto)):
        tensor.raw_data = b"".join(model.storage.chunks(aside[int(tensor.external_data[1].value)]))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return proto


def _reference(name: str, tensor: Stored, location: str, offset: int) -> TensorProto:
    proto = header(name, tensor)
    proto.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", byte_size(tensor))):
        proto.external_data.add(key=key, value=str(value))
    return proto


def _save_with_data(model: Model, path: Path) -> list[Path]:
    tensors: list[Stored] = []

    def collect(name: str, tensor: Stored) -> TensorProto:
        tensors.append(tensor)
        return TensorProto()

    Serializer(model, collect).encode()
    digest, offsets = hashlib.sha256(), [0]
    for tensor in tensors:
        for chunk in model.storage.chunks(tensor):
            digest.update(chunk)
        offsets.append(offsets[-1] + byte_size(tensor) + -byte_size(tensor) % _ALIGNMENT)
    digest.update(repr(offsets).encode())
    data, places = data_files.named(path, digest.hexdigest()), iter(offsets)
    encoded = Serializer(model, lambda name, tensor: _reference(name, tensor, data.name, next(places))).encode()
    existed = data.exists()
    try:
        if tensors and (data not in model.storage.stamps or is_linked(data)):  # else these bytes were read from it
            with replacing(data) as stream:
                for tensor in tensors:
                    stream.writelines(model.storage.chunks(tensor))
                    stream.write(bytes(-byte_size(tensor) % _ALIGNMENT))
            model.storage.stamps.pop(data, None)  # the same bytes, in a file of their own
        with replacing(path) as stream:
            stream.writelines(encoded)
    except BaseException:
        if not existed and not data_files.mentions(path, data):
            data.unlink(missing_ok=True)
        raise
    return [data] if tensors else []


def _write(model: Model, path: PathLike, external: bool) -> list[Path]:
    inline = not (external or model.external) and weight_bytes(model) < limits.MAX_PROTOBUF_BYTES
    encoded = Serializer(model).encode() if inline else None
    if encoded is None or encoded.size > limits.MAX_PROTOBUF_BYTES:
        return _save_with_data(model, entry(path))
    with replacing(path) as stream:
        stream.writelines(encoded)
    return []


def _copy(source: Path, path: PathLike) -> None:
    if entry(source) != entry(path):
        with source.open("rb") as original, replacing(path) as stream:
            shutil.copyfileobj(original, stream)


def _own_file(model: Model) -> Path | None:
    """The file that was read, if it still is the model."""
    return model.path if model.is_on_disk() and not model.changed else None


def save(model: Model, path: PathLike, external: bool = False, keep: Collection[Path] = ()) -> list[Path]:
    """Write the model, and give the data files that it needs. One that no pass changed is copied byte for byte.

    The data of the model that it replaces is deleted, unless it is the new model's own or is in `keep`.
    """
    require_writable(path)
    target, storage = entry(path), model.storage
    source = None if external else _own_file(model)
    is_data_at_hand = not model.external or (storage.folder == target.parent and not storage.has_linked_data())
    has_data = external or model.external or weight_bytes(model) >= limits.MAX_PROTOBUF_BYTES // 2
    with locked(target.parent) if has_data or data_files.owned_by(target) else nullcontext(False) as alone:
        superseded = set(data_files.owned_by(target)).difference(storage.stamps, keep) if alone else set()
        if source and is_data_at_hand:
            _copy(source, path)
            data = list(storage.stamps)
        else:
            data = _write(model, path, external)
        data_files.remove_unused(superseded)
    return data


def size_of(model: Model) -> int:
    """The bytes that a model takes with its external data; if it is not on disk, to within a few for each tensor."""
    if source := _own_file(model):
        return source.stat().st_size + sum(size for size, _ in model.storage.stamps.values())
    sizes = []

    def count(name: str, tensor: Stored) -> TensorProto:
        sizes.append(byte_size(tensor))
        return header(name, tensor)

    return Serializer(model, count).whole().size + sum(sizes)


def on_disk(model: Model, spare: Path) -> Path:
    """A file that holds the model: its own if that still does, or else `spare`."""
    if source := _own_file(model):
        return source
    save(model, spare)
    return spare
