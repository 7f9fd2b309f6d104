"""Input data from the user, checked against the model."""

from __future__ import annotations

import base64
import io
import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.errors import InputError, brief, unknown
from rewriter.files import PathLike, read_json
from rewriter.graph.inputs import fits, real_inputs, show
from rewriter.graph.limits import MAX_VERIFIED_ELEMENTS
from rewriter.graph.model import Model
from rewriter.graph.tensors import FLOATS, Array, Info, numpy_type

Feed = dict[str, Array]
# What reading a damaged archive, an array's header or JSON of another layout raises.
_DAMAGE = (
    *(ValueError, TypeError, AttributeError, LookupError, OverflowError, MemoryError, OSError, EOFError),
    *(RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def _from_json(value: Any) -> Array:
    if isinstance(value, dict) and "array" in value:  # Polygraphy's encoding: a base64 .npy or .npz
        loaded = np.load(io.BytesIO(base64.b64decode(value["array"], validate=True)), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else np.asarray(loaded[loaded.files[0]])
    return np.asarray(value)


def read_inputs(path: PathLike) -> list[Feed]:
    """The feeds in an .npz file, or in JSON as Polygraphy's `--save-inputs` writes it. Nothing is unpickled."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > 8 * MAX_VERIFIED_ELEMENTS:
                    raise InputError(f"{path} unpacks to more than {8 * MAX_VERIFIED_ELEMENTS} bytes")
            with np.load(path, allow_pickle=False) as arrays:
                return [{name: np.asarray(arrays[name]) for name in arrays.files}]
        if Path(path).suffix.lower() in (".npz", ".npy") and Path(path).is_file():
            raise InputError(f"{path} is not an .npz archive; write one with numpy.savez(file, NAME=array)")
        data = read_json(path)
        listed = data if isinstance(data, list) else [data]
        return [{name: _from_json(value) for name, value in feed.items()} for feed in listed]
    except _DAMAGE as error:
        raise InputError(f"{path} holds no inputs as .npz or Polygraphy's JSON: {brief(error)}") from error


def _fitted(name: str, value: Any, info: Info) -> Array:
    array = np.asarray(value)
    if info.shape is not None and not fits(array.shape, info.shape):
        raise InputError(f"the data for '{name}' has the shape {show(array.shape)}; the model takes {show(info.shape)}")
    if info.dtype in (0, TensorProto.STRING) or array.dtype == numpy_type(info.dtype):
        return array
    converted = array.astype(numpy_type(info.dtype)) if array.dtype.kind in "biuf" else None
    if converted is None or (info.dtype not in FLOATS and not np.array_equal(converted, array)):
        raise InputError(f"the data for '{name}' is {array.dtype}; the model takes {numpy_type(info.dtype)}")
    return converted


def checked_inputs(model: Model, inputs: Any) -> list[Feed]:
    """Feeds from a file, a mapping or a list of mappings, in the model's types."""
    feeds: Sequence[Any]
    if isinstance(inputs, Mapping):
        feeds = [inputs]
    elif isinstance(inputs, list | tuple):
        feeds = inputs
    else:
        feeds = read_inputs(inputs)
    declared = real_inputs(model)
    if not feeds or not all(isinstance(feed, Mapping) for feed in feeds):
        raise InputError("the given inputs hold no data by input name")
    for feed in feeds:
        if extra := [name for name in feed if name not in declared]:
            raise unknown("input", str(extra[0]), declared)
        if missing := [name for name in declared if name not in feed]:
            raise InputError(f"the given inputs lack '{missing[0]}'")
    return [{name: _fitted(name, feed[name], info) for name, info in declared.items()} for feed in feeds]
