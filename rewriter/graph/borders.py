"""Another interface for a model: what is asked for, held against the model, and the same steps in NumPy."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.config.borders import flag
from rewriter.errors import InputError, restated, unknown
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes, fits, given_sets, real_inputs, show
from rewriter.graph.model import Model
from rewriter.graph.tensors import FLOATS, Array, numpy_type
from rewriter.text import counted

RECORD = "trt_rewriter.frames"  # in a model's metadata, so that no second run prepares an input twice
TYPES: dict[str, int] = {
    "fp16": TensorProto.FLOAT16,
    "bf16": TensorProto.BFLOAT16,
    "uint8": TensorProto.UINT8,
    "int32": TensorProto.INT32,
}
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_COLOURS = 3
_OF_INPUTS = ("input_type", "input_layout", "bgr", "mean", "std")


@dataclass(frozen=True)
class Frame:
    """What is fed in place of an input. `mean` and `std` are in RGB order, and `axis` has the old input's channels."""

    dtype: int
    is_nhwc: bool = False
    is_bgr: bool = False
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    axis: int = 1

    def prepared(self, frame: Array, dtype: int) -> Array:
        """The old input, which is of that type."""
        values = frame.astype(np.float32)
        values = values.transpose(TO_NCHW) if self.is_nhwc else values
        values = np.flip(values, self.axis) if self.is_bgr else values
        shape = [-1] + [1] * (values.ndim - 1 - self.axis)
        if self.mean:
            values = values - np.array(self.mean, np.float32).reshape(shape)
        if self.std:
            values = values / np.array(self.std, np.float32).reshape(shape)
        return np.array(values, numpy_type(dtype), order="C")

    def record(self) -> dict[str, Any]:
        """As JSON holds it. The axis follows from the rest."""
        return {key: value for key, value in json.loads(json.dumps(asdict(self))).items() if key != "axis"}


@dataclass(frozen=True)
class Borders:
    """Only what changes. `outputs` has each new type."""

    inputs: Mapping[str, Frame] = field(default_factory=dict)
    outputs: Mapping[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)

    @property
    def types(self) -> set[int]:
        return {*(frame.dtype for frame in self.inputs.values()), *self.outputs.values()}

    def fed(self, original: Model, feed: Feed) -> Feed:
        """What the original gets for a feed of the new model."""
        return feed | {
            name: each.prepared(feed[name], original.graph.info(name).dtype) for name, each in self.inputs.items()
        }

    def given(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """What the new model must give for the original's outputs. A value that its type cannot hold stays as it is."""
        result = dict(outputs)
        for name, dtype in self.outputs.items():
            rounded = outputs[name].astype(numpy_type(dtype))
            if dtype == TensorProto.FLOAT16 and np.array_equal(np.isinf(rounded), np.isinf(outputs[name])):
                result[name] = rounded
        return result

    def shapes_for(self, model: Model, shapes: Shapes | None, order: Sequence[int]) -> Shapes | None:
        """The shapes in the layout of a model. One that fits only with its axes in that `order` gets that order."""
        moved = {name: model.graph.info(name).shape or () for name, each in self.inputs.items() if each.is_nhwc}

        def fitted(name: str, shape: Sequence[int]) -> Sequence[int]:
            if name not in moved or not isinstance(shape, Sequence) or len(shape) != len(order):
                return shape
            other = tuple(shape[axis] for axis in order)
            return other if not fits(tuple(shape), moved[name]) and fits(other, moved[name]) else shape

        if not moved or not shapes:
            return shapes
        return [{name: fitted(name, shape) for name, shape in each.items()} for each in given_sets(shapes)]


def recorded(model: Model) -> dict[str, Any]:
    """The frames of an earlier run, by input."""
    text = next((entry.value for entry in model.proto.metadata_props if entry.key == RECORD), "{}")
    with restated(ValueError, f"the model's metadata '{RECORD}' is damaged"):
        return dict(json.loads(text))


def _type_name(dtype: int) -> str:
    return str(TensorProto.DataType.Name(dtype))


def _channel_axis(model: Model, name: str, count: int) -> int:
    """The second axis, unless only the last has that many elements, or the first of an image without a batch."""
    shape = model.graph.info(name).shape or ()
    if len(shape) > 1 and (shape[1] == count or any(node.op == "Conv" for node in model.graph.consumers(name))):
        return 1
    others = [len(shape) - 1, *([0] if len(shape) == 3 else [])]
    return next((axis for axis in others if shape[axis] == count), min(1, len(shape) - 1))


def _require_channels(model: Model, name: str, frame: Frame) -> None:
    shape = model.graph.info(name).shape or ()
    counts = {"bgr": _COLOURS if frame.is_bgr else 0, "mean": len(frame.mean), "std": len(frame.std)}
    size = shape[frame.axis]
    channels = size if isinstance(size, int) else max(counts.values())
    for key, count in counts.items():
        if count and count != channels:
            has = f"needs {count} channels" if key == "bgr" else f"has {counted(count, 'number')}"
            raise InputError(f"{flag(key)} {has}, but '{name}' has {counted(channels, 'channel')}: it is {show(shape)}")


def _frame(model: Model, name: str, asked: Mapping[str, Any]) -> Frame | None:
    info, earlier = model.graph.info(name), recorded(model).get(name)
    frame = Frame(
        TYPES.get(asked["input_type"].get(name), info.dtype),
        name in asked["input_layout"],
        name in asked["bgr"],
        asked["mean"].get(name, ()),
        asked["std"].get(name, ()),
    )
    if frame == Frame(info.dtype) or frame.record() == earlier:
        return None
    given = flag(next(key for key in _OF_INPUTS if name in asked[key]))
    if earlier is not None:
        raise InputError(f"{given}: an earlier run has changed input '{name}' in another way; begin with the original")
    if info.dtype not in FLOATS:
        raise InputError(f"{given} needs an input of floats, and '{name}' is {_type_name(info.dtype)}")
    if model.graph.is_output(name):
        raise InputError(f"{given} cannot change '{name}', which is also an output")
    if frame.is_nhwc and info.rank != 4:
        raise InputError(f"--input-layout needs an input of 4 axes, and '{name}' is {show(info.shape or ())}")
    if frame.is_nhwc and _channel_axis(model, name, _COLOURS) == 3:
        raise InputError(f"--input-layout: '{name}' is {show(info.shape or ())}, so its channels are last already")
    if not (count := len(frame.mean) or len(frame.std) or _COLOURS * frame.is_bgr):
        return frame
    if not info.shape:
        raise InputError(f"{given} needs to know the axes of '{name}', and the model declares none")
    frame = frame if frame.is_nhwc else replace(frame, axis=_channel_axis(model, name, count))
    _require_channels(model, name, frame)
    return frame


def _output_type(model: Model, name: str, choice: str) -> int:
    if name not in model.graph.outputs:
        raise InputError(f"--output-type: {unknown('output', name, model.graph.outputs)}")
    declared = next(each.type.tensor_type.elem_type for each in model.proto.graph.output if each.name == name)
    old, new = declared or model.graph.info(name).dtype, TYPES[choice]
    if old not in (FLOATS if new in FLOATS else (TensorProto.INT32, TensorProto.INT64)):
        raise InputError(f"--output-type cannot make {choice} of '{name}', which is {_type_name(old)}")
    if old != new and name in model.graph.inputs:
        raise InputError(f"--output-type cannot change '{name}', which is also an input")
    return new if new != old else 0


def borders_of(model: Model, asked: Mapping[str, Any]) -> Borders:
    """`asked` has each of the settings as `config.borders.read` gives it. Raises if one does not fit the model."""
    inputs = real_inputs(model)
    for key in _OF_INPUTS:
        for name in asked[key]:
            if name not in inputs:
                raise InputError(f"{flag(key)}: {unknown('input', name, inputs)}")
    frames = {name: _frame(model, name, asked) for name in inputs if any(name in asked[key] for key in _OF_INPUTS)}
    types = {name: _output_type(model, name, choice) for name, choice in asked["output_type"].items()}
    return Borders(
        {name: each for name, each in frames.items() if each}, {name: each for name, each in types.items() if each}
    )
