"""Writes a model so that at every moment the file on disk is whole and matches its data file.

Two files cannot be replaced in one step. So external data goes to a file named after its content, which no older
model can be using for other bytes, and replacing the model file is the one step that counts. Saves into one
folder take turns, or one would delete the data that another has just written as superseded.
"""

from __future__ import annotations

import hashlib
import mmap
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, TensorProto

from rewriter.files import PathLike, is_read_only, locked, replacing, require_writable
from rewriter.graph import limits
from rewriter.graph.load import FIRST_BYTE, decode, tensors_in
from rewriter.graph.model import Model
from rewriter.graph.serialize import Serializer, header, weight_bytes
from rewriter.graph.tensors import Stored, byte_size, is_external

_ALIGNMENT = 64
_DATA_SUFFIX = r"\.[0-9a-f]{12}\.data"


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


def _data_stem(path: Path) -> str:
    """The model's file name as a location: UTF-8, short enough for a suffix, and without the ".." that ONNX refuses."""
    return re.sub(r"\.{2,}", ".", path.name.encode(errors="replace")[:200].decode(errors="ignore")).rstrip(".")


def is_our_data(file: Path) -> bool:
    return re.fullmatch(f".*{_DATA_SUFFIX}", file.name) is not None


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
    data, places = path.with_name(f"{_data_stem(path)}.{digest.hexdigest()[:12]}.data"), iter(offsets)
    encoded = Serializer(model, lambda name, tensor: _reference(name, tensor, data.name, next(places))).encode()
    existed = data.exists()
    try:
        if tensors and data not in model.storage.stamps:  # else it is the file that these very bytes were read from
            with replacing(data) as stream:
                for tensor in tensors:
                    stream.writelines(model.storage.chunks(tensor))
                    stream.write(bytes(-byte_size(tensor) % _ALIGNMENT))
        with replacing(path) as stream:
            stream.writelines(encoded)
    except BaseException:
        if not existed and not _mentions(path, data.name):
            data.unlink(missing_ok=True)
        raise
    return [data] if tensors else []


def _mentions(path: Path, name: str) -> bool:
    """Whether a file is a model, under whatever name, that may refer to the data file `name`."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            if stream.read(1) != FIRST_BYTE:
                return False
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(name.encode()) >= 0
    except OSError:
        return True


def _remove_superseded_data(path: Path, kept: Collection[Path]) -> None:
    """Delete data files that we once wrote for this path, if no model beside them refers to them any more."""
    ours = re.compile(re.escape(_data_stem(path)) + _DATA_SUFFIX)
    with suppress(OSError):
        files = list(path.parent.iterdir())
        for data in (file for file in files if ours.fullmatch(file.name) and file not in kept):
            others = (file for file in files if file.suffix != ".data")
            if not is_read_only(data) and not any(_mentions(file, data.name) for file in others):
                data.unlink()


def _write(model: Model, path: PathLike, external: bool) -> list[Path]:
    inline = not (external or model.external) and weight_bytes(model) < limits.MAX_PROTOBUF_BYTES
    encoded = Serializer(model).encode() if inline else None
    if encoded is None or encoded.size > limits.MAX_PROTOBUF_BYTES:
        return _save_with_data(model, Path(path).resolve())
    with replacing(path) as stream:
        stream.writelines(encoded)
    return []


def save(model: Model, path: PathLike, external: bool = False, keep: Collection[Path] = ()) -> list[Path]:
    """Write the model, and give the data files that it needs. One that no pass changed is copied byte for byte.

    Neither the model's own data files nor those in `keep` are deleted.
    """
    require_writable(path)
    target = Path(path).resolve()
    source = model.path if model.is_on_disk() and not model.changed and not external else None
    if source and (not model.external or source.parent.resolve() == target.parent):
        if source.resolve() != target:
            with source.open("rb") as original, replacing(path) as stream:
                shutil.copyfileobj(original, stream)
        return list(model.storage.stamps)
    with locked(target.parent) as alone:
        data = _write(model, path, external)
        if alone:
            _remove_superseded_data(target, {*model.storage.stamps, *keep})
    return data


def on_disk(model: Model, spare: Path) -> Path:
    """A file that holds the model: its own if that still does, or else `spare`."""
    if model.path is not None and not model.changed and model.is_on_disk():
        return model.path
    save(model, spare)
    return spare
