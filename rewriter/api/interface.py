"""The stage that gives the model the opset and the interface that were asked for, and what it reports."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from rewriter.api.settings import Settings
from rewriter.config import borders as flags
from rewriter.errors import InputError
from rewriter.graph import opsets
from rewriter.graph.border_nodes import with_borders
from rewriter.graph.borders import TYPES, Borders, Frame, borders_of
from rewriter.graph.inference import infer_declared
from rewriter.graph.inputs import real_inputs
from rewriter.graph.model import Model
from rewriter.pass_api.target import Target
from rewriter.support.table import first_release, shown, takes

_ROWS: dict[int, str] = {TensorProto.BFLOAT16: "tensor/bf16", TensorProto.UINT8: "tensor/uint8"}
_NAMES: dict[int, str] = {dtype: name for name, dtype in TYPES.items()} | {TensorProto.FLOAT: "fp32"}


def require_types(settings: Settings, target: Target) -> None:
    """Refuse a flag for a type that the release does not have."""
    asked = {"--to-bf16": ["bf16"] * settings.to_bf16}
    asked |= {flags.flag(key): list(getattr(settings, key).values()) for key in ("input_type", "output_type")}
    for flag, names in asked.items():
        for name in names:
            key = _ROWS.get(TYPES[name], "")
            if not takes(key, target):
                raise InputError(f"{flag}: {name} needs TensorRT {shown(first_release(key))} or later")
            if name == "bf16" and target.dla_limits:
                raise InputError(f"{flag}: the DLA has no bf16")


def at_opset(model: Model, opset: int | None) -> Model:
    if opset is None or model.graph.opset >= opset:
        return model
    result = opsets.raised(model, opset)
    result.stamp = None  # no file holds it
    infer_declared(result)
    return result


def bordered(model: Model, settings: Settings) -> tuple[Model, Borders]:
    borders = borders_of(model, {key: getattr(settings, key) for key in flags.KEYS})
    if not borders:
        return model, borders
    if settings.calibration_cache is not None:
        raise InputError(
            "--calibration-cache has scales for the inputs and outputs as they are; leave those as they are"
        )
    needed = opsets.FIRST_WITH_BF16 if TensorProto.BFLOAT16 in borders.types else None
    return with_borders(at_opset(model, needed), borders), borders


def _entry(model: Model, name: str, is_changed: bool) -> dict[str, Any]:
    info = model.graph.info(name)
    dtype = _NAMES.get(info.dtype) or TensorProto.DataType.Name(info.dtype).lower()
    shape = None if info.shape is None else [size if isinstance(size, int) else None for size in info.shape]
    return {"name": name, "type": dtype, "shape": shape, "is_changed": is_changed}


def _steps(frame: Frame) -> dict[str, Any]:
    layout = "nhwc" if frame.is_nhwc else None
    return {"layout": layout, "bgr": frame.is_bgr, "mean": list(frame.mean) or None, "std": list(frame.std) or None}


def described(model: Model, borders: Borders) -> dict[str, Any]:
    """The report's section: all inputs and outputs of the result."""
    inputs = [
        _entry(model, name, name in borders.inputs) | _steps(borders.inputs.get(name, Frame(0)))
        for name in real_inputs(model)
    ]
    return {"inputs": inputs, "outputs": [_entry(model, name, name in borders.outputs) for name in model.graph.outputs]}
