"""The data that models are compared on: generated, or read from the user's file."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.errors import InputError, brief, unknown
from rewriter.files import PathLike, read_json
from rewriter.graph.dims import Dim
from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.limits import MAX_VERIFIED_ELEMENTS
from rewriter.graph.model import Model
from rewriter.graph.tensors import FLOATS, Array, Info, Shape, numpy_type

Feed = dict[str, Array]
# Sizes for dynamic dimensions. The first are awkward on purpose; the later ones suit models that need more.
_LENGTHS = (37, 50, 64, 96, 224, 256, 512, 576, 4001, 16000)
_TOKENS = (5, 8)  # tried first for sequences of ids, each of which a model may turn into thousands of samples
_MOST_GENERATED = 2**24
_SETTING = 8  # an input with no more elements is likely a speed or a scale, which must stay near 1 in size


def _from_json(value: Any) -> Array:
    import base64
    import io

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
    except (ValueError, TypeError, AttributeError, LookupError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} holds no inputs as .npz or Polygraphy's JSON: {brief(error)}") from error


def _fitted(name: str, value: Any, info: Info) -> Array:
    array = np.asarray(value)
    if info.shape is not None and (
        array.ndim != info.rank
        or any(isinstance(d, int) and d != n for d, n in zip(info.shape, array.shape, strict=True))
    ):
        raise InputError(f"the data for '{name}' has the shape {show(array.shape)}; the model takes {show(info.shape)}")
    if info.dtype in (0, TensorProto.STRING) or array.dtype == numpy_type(info.dtype):
        return array
    converted = array.astype(numpy_type(info.dtype)) if array.dtype.kind in "biuf" else None
    if converted is None or (info.dtype not in FLOATS and not np.array_equal(converted, array)):
        raise InputError(f"the data for '{name}' is {array.dtype}; the model takes {numpy_type(info.dtype)}")
    return converted


def checked_inputs(model: Model, inputs: Any) -> list[Feed]:
    """Feeds from a file, a mapping or a list of mappings, in the model's types."""
    feeds = (
        [inputs] if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else read_inputs(inputs)
    )
    declared = real_inputs(model)
    if not feeds or not all(isinstance(feed, Mapping) for feed in feeds):
        raise InputError("the given inputs hold no data by input name")
    for feed in feeds:
        for name in feed.keys() - declared.keys():
            raise unknown("input", name, declared)
        for name in sorted(declared.keys() - feed.keys()):
            raise InputError(f"the given inputs lack '{name}'")
    return [{name: _fitted(name, feed[name], info) for name, info in declared.items()} for feed in feeds]


def size_ladder(inputs: Mapping[str, Info]) -> Iterator[dict[str, Shape]]:
    """Shapes to try for inputs of known rank, until the model accepts two: first with distinct sizes, then alike."""
    seen: list[dict[str, Shape]] = []
    tokens = all(info.dtype not in FLOATS for info in inputs.values() if info.static is None)
    for style in ("distinct", "alike", "last"):
        for step, length in enumerate(_TOKENS * tokens + _LENGTHS):
            sizes: dict[Dim, int] = {}
            for info in inputs.values():
                for axis, dim in enumerate(info.shape or ()):
                    if not isinstance(dim, int) and dim not in sizes:
                        spacing = (32 if length % 32 == 0 else 3) * sum(size > 3 for size in sizes.values())
                        batch = axis == 0 if style != "last" else axis + 1 != info.rank
                        sizes[dim] = (1 if style == "last" else 2 + step % 2) if batch else length
                        sizes[dim] += spacing * (style == "distinct" and not batch)
            shapes = {n: tuple(d if isinstance(d, int) else sizes[d] for d in i.shape or ()) for n, i in inputs.items()}
            if shapes not in seen and (not seen or all(math.prod(s) <= _MOST_GENERATED for s in shapes.values())):
                seen.append(shapes)
                yield shapes


def generate(inputs: Mapping[str, Info], shapes: Mapping[str, Sequence[int]], kind: str, seed: int) -> Feed:
    """A feed of one kind: "signed", "wide" (large values), "positive" or "zero"."""
    random, feed = np.random.default_rng(seed), {}
    for name, info in inputs.items():
        shape, dtype = tuple(shapes[name]), numpy_type(info.dtype)
        values: Any
        if info.dtype in FLOATS and math.prod(shape) <= _SETTING and len(inputs) > 1:
            values = random.uniform(0.5, 1.5, shape) * (-1 if kind == "wide" else 1)
        elif kind == "zero":
            values = np.zeros(shape)
        elif info.dtype in FLOATS:
            values = random.standard_normal(shape, np.float32)
            values = abs(values) + 0.1 if kind == "positive" else values * (4 if kind == "wide" else 1)
            values = np.copysign(abs(values) + 0.5, values) if math.prod(shape) <= _SETTING else values
        elif dtype in (np.int8, np.uint8):
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        elif kind == "wide" and dtype != np.bool_:
            values = random.integers(0, 16, shape)
        else:
            values = random.integers(0, 2, shape) if len(shape) > 1 or math.prod(shape) > _SETTING else np.ones(shape)
        feed[name] = np.asarray(values).astype(dtype)
    return feed
