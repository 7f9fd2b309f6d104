"""Small models as text: ONNX's text format, with each constant written in the place of its name."""

from __future__ import annotations

import ast
import itertools
import math
import re
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rewriter.graph.tensors import Array

_TYPED = r"(?P<type>\w+)(?=[\[{])(?:\[(?P<shape>[\d, ]*)\])?(?:\{(?P<values>[^{}]*)\})?"
_PLAIN = r"\[[-+\d.e, ]*\]|-?\d[-+\d.e]*"
_OTHER_LIST = r"\[[^\]]*\]|\{[^{}=]*\}"  # in an attribute or a type; its commas stand between no inputs
_CONSTANT = re.compile(rf"(?<=[(,])\s*(?:{_TYPED}|(?P<plain>{_PLAIN}))(?=\s*[,)])|{_OTHER_LIST}")
_MOST_SHOWN = 10  # elements of a constant
_DEFAULT_LISTS = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


def _random(shape: list[int], dtype: np.dtype[Any], random: np.random.Generator) -> Array:
    if dtype.kind in "iub":
        return random.integers(0, 100, shape).astype(dtype)
    if len(shape) < 2:
        return np.asarray(random.uniform(0.5, 1.5, shape), dtype)
    return np.asarray(random.standard_normal(shape) / math.sqrt(math.prod(shape[1:])), dtype)


def _array(match: re.Match[str], random: np.random.Generator) -> Array:
    if match["plain"]:
        array = np.array(ast.literal_eval(match["plain"]))
        return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(match["type"].upper())))
    shape = [int(size) for size in re.findall(r"\d+", match["shape"] or "")]
    if match["values"] is None:
        return _random(shape, dtype, random)
    values = np.array(match["values"].split(","), np.float64).astype(dtype)
    return np.full(shape, values[0]) if values.size == 1 else values.reshape(shape)


def parse(inputs: str, nodes: str, opset: int) -> ModelProto:
    """The model that an `Example` describes."""
    random = np.random.default_rng(0)
    constants: list[TensorProto] = []

    def stored(match: re.Match[str]) -> str:
        if not (match["type"] or match["plain"]):
            return match[0]
        constants.append(numpy_helper.from_array(_array(match, random), f"constant{len(constants)}"))
        return constants[-1].name

    body = _CONSTANT.sub(stored, nodes).replace(";", "\n")
    taken, _, given = inputs.partition("=>")
    version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    runtime = ', "com.microsoft" : 1' if "com.microsoft." in nodes else ""
    header = f'<ir_version: {version}, opset_import: ["" : {opset}{runtime}]>'
    try:
        model = onnx.parser.parse_model(f"{header} example ({taken}) => ({given}) {{\n{body}\n}}")
    except onnx.parser.ParseError as error:
        [message] = error.args
        raise ValueError(message.decode() if isinstance(message, bytes) else message) from error
    graph = model.graph
    graph.initializer.extend(constants)
    if not graph.output:
        inferred = _inferred(model)
        names = [name for node in graph.node for name in node.output if name.startswith("y")]
        graph.output.extend(inferred.get(name, ValueInfoProto(name=name)) for name in names)
    if not graph.output:
        raise ValueError("no tensor's name begins with y, so there is no output")
    onnx.checker.check_model(model)
    return model


def _inferred(model: ModelProto) -> dict[str, ValueInfoProto]:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {value.name: value for value in (*graph.value_info, *graph.output)}


def _number(value: object) -> str:
    return repr(float(f"{value:.4g}")) if isinstance(value, float) else str(value)


def _constant(array: Array) -> str:
    """Values are shown unless they are many, or look like weights."""
    kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    typed = kind + (f"[{','.join(map(str, array.shape))}]" if array.ndim else "")
    values = array.ravel().tolist()
    is_finite = all(map(math.isfinite, values))
    is_round = array.size == 1 or all(value * 64 % 1 == 0 for value in values)
    if array.size <= _MOST_SHOWN and is_round:
        listed = ",".join(_number(int(value) if kind == "bool" else value) for value in values)
        if kind in ("float", "int64") and array.ndim < 2 and is_finite:
            return f"[{listed}]" if array.ndim else listed
        return f"{typed}{{{listed}}}"
    return f"{typed}{{{_number(values[0])}}}" if len(set(values)) == 1 else typed


def _shape(value: ValueInfoProto | None) -> str:
    if value is None or not value.type.tensor_type.HasField("shape"):
        return "?"
    dims = value.type.tensor_type.shape.dim
    sizes = (str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param for dim in dims)
    return f"[{','.join('?' if not size or size.startswith('unk__') else size for size in sizes)}]"


def _letters() -> Iterator[str]:
    for round_ in itertools.count(1):
        yield from (f"{letter}{round_ if round_ > 1 else ''}" for letter in string.ascii_lowercase[:23])


class _Writer:
    def __init__(self, model: ModelProto) -> None:
        self.opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self.names = {"": '""'} | {value.name: value.name for value in (*model.graph.input, *model.graph.output)}
        taken = set(self.names)
        self.letters = (letter for letter in _letters() if letter not in taken)

    def name(self, tensor: str) -> str:
        if tensor not in self.names:
            self.names[tensor] = next(self.letters)
        return self.names[tensor]

    def is_implied(self, node: NodeProto, attribute: AttributeProto) -> bool:
        if attribute.name == "kernel_shape":
            return node.op_type in ("Conv", "ConvTranspose")
        if attribute.name in _DEFAULT_LISTS:
            return set(attribute.ints) <= {_DEFAULT_LISTS[attribute.name]}
        if not onnx.defs.has(node.op_type, self.opset, node.domain):
            return False
        known = onnx.defs.get_schema(node.op_type, self.opset, node.domain).attributes.get(attribute.name)
        if known is None or not known.default_value.type:
            return False
        return bool(helper.get_attribute_value(known.default_value) == helper.get_attribute_value(attribute))

    def value(self, value: object) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(self.value, value))}]"
        if isinstance(value, GraphProto):
            return f"{{{'; '.join(self.lines(value))}}}"
        if isinstance(value, TensorProto):
            return _constant(numpy_helper.to_array(value))
        return f'"{value.decode()}"' if isinstance(value, bytes) else _number(value)

    def lines(self, graph: GraphProto) -> list[str]:
        self.names |= {tensor.name: self.value(tensor) for tensor in graph.initializer}
        return [self.line(node) for node in graph.node]

    def line(self, node: NodeProto) -> str:
        stated = sorted((each for each in node.attribute if not self.is_implied(node, each)), key=lambda a: a.name)
        attributes = ", ".join(f"{each.name}={self.value(helper.get_attribute_value(each))}" for each in stated)
        operator = ".".join(filter(None, (node.domain, node.op_type))) + (f"<{attributes}>" if attributes else "")
        inputs = ", ".join(map(self.name, node.input))
        return f"{', '.join(map(self.name, node.output))} = {operator}({inputs})"


def written(model: ModelProto) -> list[tuple[str, str]]:
    """Each node as a line that does not depend on the tensors' names, and the shapes of its outputs."""
    inferred = _inferred(model)
    shapes = [", ".join(_shape(inferred.get(name)) for name in node.output) for node in model.graph.node]
    return list(zip(_Writer(model).lines(model.graph), shapes, strict=True))
