"""Type, shape and value inference for one node.

ONNX's own inference forgets how a dynamic dimension relates to the input's, and loses the rank after a Reshape by a
computed shape. The operators around convolutions therefore have rules here; all others go to ONNX.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from rewriter.errors import brief
from rewriter.graph import arguments, operators
from rewriter.graph.arguments import FAR, Given, clamped, required
from rewriter.graph.dims import Dim, Symbolic, product, quotient, symbol
from rewriter.graph.disputes import WINDOWED, disputes
from rewriter.graph.evaluate import evaluate
from rewriter.graph.geometry import Convolution
from rewriter.graph.node import Node, bodies_of, proto_of, remembered
from rewriter.graph.operators import schema
from rewriter.graph.tensors import SMALL, Info, info_of_type, type_of_info

_Inputs = Sequence[Info]
_REJECTIONS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError, TypeError)


def _info(node: Node, dtype: int, dims: Sequence[Dim | None]) -> Info:
    """An output whose unknown dimensions each get a symbol of their own."""
    return Info(dtype, tuple(symbol(f"{node.outputs[0]}[{i}]") if d is None else d for i, d in enumerate(dims)))


def _dims(info: Info) -> list[Any]:
    if info.shape is None:
        raise ValueError("unknown rank")
    return list(info.shape)


def _values(inputs: _Inputs) -> list[Any]:
    return [info.value for info in inputs]


def _vector(info: Info) -> list[Any]:
    """The entries of a shape tensor, None where unknown."""
    [length] = _dims(info)
    return [None] * length if info.value is None else list(info.value.tolist())


def _broadcast(shapes: Sequence[Sequence[Dim | None]]) -> list[Dim | None]:
    result: list[Dim | None] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1}
        numbers = [d for d in sizes if isinstance(d, int)]
        if numbers:
            result.append(max(numbers))
        else:
            result.append(sizes.pop() if len(sizes) == 1 else None)
    return result


def _unary(node: Node, inputs: _Inputs) -> Info:
    dtype = node.attribute("to", TensorProto.BOOL if operators.describe(node.op).changes_type else inputs[0].dtype)
    return Info(int(dtype), inputs[0].shape)


def _elementwise(node: Node, inputs: _Inputs) -> Info:
    first = inputs[1] if node.op == "Where" else inputs[0]
    dtype = TensorProto.BOOL if node.op in operators.COMPARISONS else first.dtype
    if any(info.shape is None for info in inputs):
        return Info(dtype or (0 if node.op == "Pow" else inputs[-1].dtype))
    return _info(node, dtype, _broadcast([_dims(info) for info in inputs]))


def _without_geometry(node: Node, data: Info, weights: Info, dims: Sequence[Dim | None]) -> Info:
    """A convolution whose padding is open or disputed. Its channels, and often its lengths, are known all the same."""
    channels, lengths = None, [None] * (len(dims) - 2)
    if weights.static is not None:
        is_transposed = node.op == "ConvTranspose"
        channels = weights.static[1] * node.attribute("group", 1) if is_transposed else weights.static[0]
    if disputes(node, data, weights) and node.attribute("output_shape"):
        lengths = node.attribute("output_shape")[-len(lengths) :]
    return _info(node, data.dtype or weights.dtype, [dims[0], channels, *lengths])


def _convolution(node: Node, inputs: _Inputs) -> Info:
    data, weights = inputs[:2]
    conv = Convolution.of(node, data, weights)
    dims: list[Any] = [None] * len(_dims(weights)) if data.shape is None else _dims(data)
    if conv is None:
        return _without_geometry(node, data, weights, dims)
    lengths = [None if d is None else a.output(d, conv.transposed) for a, d in zip(conv.axes, dims[2:], strict=True)]
    return _info(node, data.dtype or weights.dtype, [dims[0], conv.outputs, *lengths])


def _pool(view: Given, node: Node, data: Info) -> Info:
    if node.attribute("ceil_mode"):
        raise ValueError("left to ONNX")
    dims, axes = _dims(data), required(arguments.pool(view, node))
    return _info(node, data.dtype, [*dims[:2], *(a.output(d) for a, d in zip(axes, dims[2:], strict=True))])


def _reshape(node: Node, inputs: _Inputs) -> Info:
    source, dims = inputs[0].shape, _vector(inputs[1])
    if not node.attribute("allowzero"):
        dims = [(None if source is None else source[i]) if d == 0 else d for i, d in enumerate(dims)]
    if -1 in dims:
        rest = [d for d in dims if d != -1]
        dims[dims.index(-1)] = None if source is None or None in rest else quotient(product(source), product(rest))
    return _info(node, inputs[0].dtype, dims)


def _flatten(node: Node, inputs: _Inputs) -> Info:
    dims, axis = _dims(inputs[0]), node.attribute("axis", 1)
    return _info(node, inputs[0].dtype, [product(dims[:axis]), product(dims[axis:])])


def _unsqueeze(view: Given, node: Node, data: Info) -> Info:
    dims = _dims(data)
    for axis in sorted(required(arguments.axes(view, node))):
        dims.insert(axis, 1)
    return _info(node, data.dtype, dims)


def _transpose(view: Given, node: Node, data: Info) -> Info:
    order = arguments.permutation(view, node) or _dims(data)  # a scalar has no axis, and an unknown rank raises
    return _info(node, data.dtype, [None if data.shape is None else data.shape[i] for i in order])


def _pixel_shuffle(node: Node, inputs: _Inputs) -> Info:
    (batch, channels, height, width), size = _dims(inputs[0]), node.attribute("blocksize")
    if node.op == "DepthToSpace":
        return _info(node, inputs[0].dtype, [batch, quotient(channels, size * size), height * size, width * size])
    return _info(node, inputs[0].dtype, [batch, channels * size * size, height // size, width // size])


def _sliced(size: Dim, start: Dim | None, end: Dim | None, step: int) -> Dim | None:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[clamped(start, end, step, size)])
    if step == 1 and start == 0 and (end == size or (isinstance(end, int) and end >= FAR)):
        return size
    if step == -1 and start == -1 and isinstance(end, int) and end <= -FAR:
        return size
    if step != 1 or not isinstance(start, int) or start < 0:
        return None
    if isinstance(end, int) and end >= FAR:
        return size - start
    if isinstance(end, int) and end < 0:
        return size + end - start
    return None


def _slice(view: Given, node: Node, data: Info) -> Info:
    dims = _dims(data)
    for axis, start, end, step in required(arguments.spans(view, node)):
        dims[axis] = _sliced(dims[axis], start, end, step)
    return _info(node, data.dtype, dims)


def _concat(node: Node, inputs: _Inputs) -> Info:
    shapes = [_dims(info) for info in inputs if info.shape is not None]
    axis = node.attribute("axis")
    dims: list[Any] = [
        next((d for d in column if isinstance(d, int)), column[0]) for column in zip(*shapes, strict=True)
    ]
    dims[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(inputs) else None
    return _info(node, inputs[0].dtype, dims)


def _pad(view: Given, node: Node, data: Info) -> Info:
    amounts = required(arguments.padding(view, node).amounts)
    return _info(node, data.dtype, [size + sum(pair) for size, pair in zip(_dims(data), amounts, strict=True)])


def _scaled(size: Dim, scale: float) -> Dim | None:
    if scale == int(scale):
        return size * int(scale)
    return int(np.float32(scale) * size) if isinstance(size, int) else None


def _resize(view: Given, node: Node, data: Info) -> Info:
    resize = arguments.resizing(view, node)
    if node.attribute("axes") or not resize.is_plain:
        raise ValueError("left to ONNX")
    if resize.by == "sizes":
        return _info(node, data.dtype, _vector(view.info(arguments.tensor(view, node, "sizes"))))
    return _info(node, data.dtype, list(map(_scaled, _dims(data), required(resize.scales))))


def _shape(node: Node, inputs: _Inputs) -> Info:
    dims = _dims(inputs[0])[node.attribute("start", 0) : node.attribute("end")]
    dtype = np.int64 if all(isinstance(d, int) for d in dims) else object
    return Info(TensorProto.INT64, (len(dims),), np.array(dims, dtype))


def _size(node: Node, inputs: _Inputs) -> Info:
    count = product(_dims(inputs[0]))
    return Info(TensorProto.INT64, (), np.array(count, np.int64 if isinstance(count, int) else object))


def _fill(node: Node, inputs: _Inputs) -> Info:
    value = node.attribute("value")
    return _info(node, TensorProto.FLOAT if value is None else value.data_type, _vector(inputs[0]))


def _gather(node: Node, inputs: _Inputs) -> Info:
    dims = _dims(inputs[0])
    axis = node.attribute("axis", 0) % len(dims)
    return _info(node, inputs[0].dtype, dims[:axis] + _dims(inputs[1]) + dims[axis + 1 :])


def _stft(node: Node, inputs: _Inputs) -> Info:
    """ONNX's inference takes no signal of rank 2, which PyTorch exports."""
    batch, length = _dims(inputs[0])[:2]
    frame = _values(inputs)[3].item() if node.input(3) else _dims(inputs[2])[0]
    frames = (length - frame) // _values(inputs)[1].item() + 1
    return _info(node, inputs[0].dtype, [batch, frames, frame // 2 + 1 if node.attribute("onesided", 1) else frame, 2])


def _range(node: Node, inputs: _Inputs) -> Info:
    """Counting from 0 up to a dynamic size gives that size. Any other range is left to ONNX."""
    start, limit, step = (value.item() for value in _values(inputs))
    if (start, step) != (0, 1) or not isinstance(limit, Symbolic) or min(factor for _, factor in limit.terms) < 0:
        raise ValueError("no count")
    return _info(node, inputs[0].dtype, [limit])


_RULES: dict[str, Callable[[Node, _Inputs], Info]] = {
    **dict.fromkeys(operators.UNARY | operators.SHAPE_PRESERVING | {"LayerNormalization"}, _unary),
    **dict.fromkeys(operators.BROADCASTING, _elementwise),
    **dict.fromkeys(operators.CONVOLUTIONS, _convolution),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _pixel_shuffle),
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Expand": lambda n, i: _info(n, i[0].dtype, _broadcast([_dims(i[0]), _vector(i[1])])),
    "Flatten": _flatten,
    "Gather": _gather,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "STFT": _stft,
}
_WITH_ARGUMENTS: dict[str, Callable[[Given, Node, Info], Info]] = {
    **dict.fromkeys(operators.POOLS, _pool),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}


def _onnx_types(node: Node, inputs: _Inputs, opset: int) -> dict[str, onnx.TypeProto]:
    """The outputs by name; none if the operator or an input's type is unknown. Raises if ONNX rejects the node."""
    found = schema(node.op, opset)
    given = {name: info for name, info in zip(node.inputs, inputs, strict=True) if name}
    if found is None or not all(info.dtype for info in given.values()):
        return {}
    types = {name: type_of_info(info) for name, info in given.items()}
    data = {name: numpy_helper.from_array(info.known) for name, info in given.items() if info.known is not None}
    imports = [onnx.helper.make_opsetid("", opset)]
    return onnx.shape_inference.infer_node_outputs(found, proto_of(node), types, data, opset_imports=imports)


def objection(node: Node, inputs: _Inputs, opset: int) -> str | None:
    """What ONNX's full check says against a node with these inputs: a type outside its constraints, or a shape."""

    def asked() -> str | None:
        try:
            _onnx_types(node, inputs, opset)
        except _REJECTIONS as error:
            return brief(error)
        return None

    if bodies_of(node) or not node.inputs:  # subgraphs capture tensors that ONNX is not told of here
        return None
    given = tuple((info.dtype, info.shape, None if info.known is None else info.known.tobytes()) for info in inputs)
    return remembered(node, (given, tuple(map(bool, node.inputs)), len(node.outputs), opset), asked)


def _ask_onnx(node: Node, inputs: _Inputs, opset: int) -> list[Info]:
    try:
        inferred = _onnx_types(node, inputs, opset)
    except _REJECTIONS:
        return [Info()] * len(node.outputs)
    symbols = {str(d): d for info in inputs for d in info.shape or () if not isinstance(d, int)}
    results = []
    for name in node.outputs:
        info = info_of_type(inferred[name], name) if name in inferred else Info()
        if info.shape is not None:
            pairs = zip(inferred[name].tensor_type.shape.dim, info.shape, strict=True)
            info = replace(info, shape=tuple(symbols.get(dim.dim_param, own) for dim, own in pairs))
        results.append(info)
    return results


def _without_disputed_sizes(node: Node, inputs: _Inputs, output: Info, sampling: bool) -> Info:
    """A length on which runtimes disagree is unknown, so that no rewrite builds on it. A sample takes TensorRT's."""
    found = disputes(node, inputs[0], inputs[1] if len(inputs) > 1 else Info())
    if not found or output.shape is None:
        return output
    dims: list[Dim | None] = list(output.shape)
    for place, (_, dispute) in found.items():
        if dispute.is_about_size and place < len(dims):
            dims[place] = dispute.size if sampling else None
    return _info(node, output.dtype, dims)


def _is_impossible(info: Info) -> bool:
    return any(isinstance(size, int) and size < 0 for size in info.shape or ())


def infer(node: Node, inputs: _Inputs, opset: int, sampling: bool = False) -> list[Info]:
    """What follows for a node's outputs from its inputs. A node that is malformed or unknown gives unknown outputs."""
    try:
        if len(node.outputs) == 1 and node.op in _WITH_ARGUMENTS:
            outputs = [_WITH_ARGUMENTS[node.op](Given.to(node, inputs, opset), node, inputs[0])]
        elif len(node.outputs) == 1 and node.op in _RULES:
            outputs = [_RULES[node.op](node, inputs)]
        else:
            outputs = _ask_onnx(node, inputs, opset)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        outputs = _ask_onnx(node, inputs, opset)
    if node.op in WINDOWED and inputs:
        outputs = [_without_disputed_sizes(node, inputs, output, sampling) for output in outputs]
    outputs = [Info(output.dtype) if _is_impossible(output) else output for output in outputs]
    given = all(info.value is not None for name, info in zip(node.inputs, inputs, strict=True) if name)
    if given and node.op not in ("Shape", "Size") and all(o.size is not None and o.size <= SMALL for o in outputs):
        values = evaluate(node, _values(inputs), [o.dtype for o in outputs], opset)
        if values is not None and all(v.shape == o.shape for v, o in zip(values, outputs, strict=True)):
            return [Info(o.dtype, o.shape, value) for o, value in zip(outputs, values, strict=True)]
    return outputs
