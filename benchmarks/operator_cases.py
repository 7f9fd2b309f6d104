"""One small model for each operator and form of the ONNX standard, made from the test cases that ship with onnx."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from rewriter.graph import operators
from rewriter.graph.opsets import OLDEST_READ, OLDEST_WRITTEN

Arrays = dict[str, np.ndarray]
_BORDER_TYPES = {getattr(TensorProto, name) for name in ("FLOAT", "FLOAT16", "INT32", "INT64", "BOOL", "INT8", "UINT8")}
# Inputs that an export stores in the file. The first input, and all others, stay inputs.
_SETTINGS = """axes axis shape starts ends steps pads constant_value roi scales sizes split repeats K k depth values min
    max W R B P w b scale Scale bias mean var input_mean input_var weight slope ratio training_mode position size
    image_shape block_shape dft_length frame_step window frame_length output_shape sequence_lens
    max_output_boxes_per_class iou_threshold score_threshold cos_cache sin_cache M cond limit delta num_mel_bins
    sample_rate lower_edge_hertz upper_edge_hertz"""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: Arrays
    expected: Arrays

    def save(self, folder: Path) -> None:
        onnx.save(self.model, folder / f"{self.name}.onnx")
        arrays = {f"in:{k}": v for k, v in self.feed.items()} | {f"out:{k}": v for k, v in self.expected.items()}
        np.savez(folder / f"{self.name}.npz", **arrays)

    @staticmethod
    def load(path: Path) -> Case:
        with np.load(path.with_suffix(".npz")) as arrays:
            sides = [{k[len(p) :]: arrays[k] for k in arrays.files if k.startswith(p)} for p in ("in:", "out:")]
        return Case(path.stem, onnx.load(path), *sides)


def _array(value: object) -> np.ndarray:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def _stored(model: onnx.ModelProto) -> set[str]:
    node, opset = model.graph.node[0], model.opset_import[0].version
    formals = operators.schema(node.op_type, opset).inputs
    is_all_data = node.op_type in operators.BROADCASTING - {"PRelu"} | operators.PRODUCTS
    names = set()
    for place, (name, formal) in enumerate(zip(node.input, formals, strict=False)):
        is_setting = formal.name in _SETTINGS.split() or formal.name.endswith(("_scale", "_zero_point"))
        if is_setting and not is_all_data and (place or node.op_type in ("Loop", "Range")):
            names.add(name)
    return names


def _form(model: onnx.ModelProto) -> object:
    """Equal for cases that differ only in their sizes and numbers."""
    node, plain = model.graph.node[0], (AttributeProto.INT, AttributeProto.STRING)
    attributes = [(a.name, min(a.i, 4), a.s) if a.type in plain else a.name for a in node.attribute]
    types = [(value.type.tensor_type.elem_type, len(value.type.tensor_type.shape.dim)) for value in model.graph.input]
    return node.op_type, tuple(attributes), tuple(types), tuple(map(bool, (*node.input, *node.output)))


def cases() -> Iterator[Case]:
    """Those of one node, whose inputs and outputs are tensors of a type that an engine can have there."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    seen = set()
    for test in tests:
        model, (inputs, outputs) = test.model, test.data_sets[0]
        graph = model.graph
        if len(graph.node) != 1 or graph.node[0].domain or "_expanded" in test.name or _form(model) in seen:
            continue
        if graph.node[0].op_type == "Scan" and model.opset_import[0].version < OLDEST_WRITTEN:
            continue
        seen.add(_form(model))
        model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_READ)
        stored = _stored(model)
        fed = [value for value in graph.input if value.name not in stored]
        if not all(value.type.tensor_type.elem_type in _BORDER_TYPES for value in (*fed, *graph.output)):
            continue
        if not all(_array(array).size for array in (*inputs, *outputs)):  # nothing can be verified on these
            continue
        given = {value.name: _array(array) for value, array in zip(graph.input, inputs, strict=True)}
        expected = {value.name: _array(array) for value, array in zip(graph.output, outputs, strict=True)}
        graph.initializer.extend(numpy_helper.from_array(given[name], name) for name in given if name in stored)
        graph.ClearField("input")
        graph.input.extend(fed)
        model.ir_version = max(model.ir_version, 4)
        yield Case(test.name.removeprefix("test_"), model, {each.name: given[each.name] for each in fed}, expected)
