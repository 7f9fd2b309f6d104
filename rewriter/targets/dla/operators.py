"""The DLA's rules for every operator but the convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from rewriter.graph import arguments, operators
from rewriter.targets.dla.convolutions import quantized_weights
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer, is_per_channel
from rewriter.targets.dla.rules import AT_AN_END, Obstacle

Check = Callable[[Layer, Hardware], Iterator[Obstacle]]
_ELEMENTWISE = operators.where(lambda operator: operator.first_dla_release)
COMPARISONS = operators.COMPARISONS & _ELEMENTWISE
_CLIP_BOUNDS = (1, 127)
_RESIZES = "train with a nearest resize, or a bilinear one with half-pixel coordinates"


def _constant_parameters(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if layer.operands != [layer.node.input(0)]:
        yield Obstacle("weights", "its parameters are computed at run time")


def _broadcast(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    result = layer.result
    if len(result) != 4:
        return
    allowed = [result]
    if dla.orin:
        allowed += [(*result[:2], 1, 1), (result[0], 1, 1, 1)]
    for name in layer.node.inputs:
        shape = layer.view.sample(name)
        if shape is None:
            continue
        if name in layer.operands:
            fits = shape in allowed or len(shape) != 4
        else:  # a constant is a Scale layer's, or a whole operand
            fits = is_per_channel(shape, 4) or math.prod(shape[-3:]) == math.prod(result[1:]) or shape in allowed
        if not fits:
            yield Obstacle("broadcast", f"it broadcasts {list(shape)} to {list(result)}")


def _elementwise(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    op = layer.node.op
    first = operators.describe(op).first_dla_release or dla.version
    if dla.version < first == (10, 0):
        yield Obstacle("operator", f"{op} needs Orin and TensorRT 10")
    elif dla.version < first:
        message = f"the DLA has no {op} under TensorRT {dla.release}"
        if op == "Div" and dla.has_later_operators:
            message += " (sources conflict: NVIDIA's operator table has it from 8.6.12, but the 10.3 header does not)"
        yield Obstacle("operator", message)
    if op in COMPARISONS and not (dla.int8 and layer.readers and all(each.op == "Cast" for each in layer.readers)):
        yield Obstacle("type", "the DLA compares only in INT8, and only directly before a Cast")
    yield from _broadcast(layer, dla)


def _clip(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    low, high = arguments.bounds(layer, layer.node) or (math.nan, math.nan)
    is_open = arguments.listed(layer, layer.node, "max") == []
    if low != 0 or not (is_open or _CLIP_BOUNDS[0] <= high <= _CLIP_BOUNDS[1]):
        yield Obstacle("clip", "the DLA clips only from 0 to a constant between 1 and 127")


def _pool(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    node, limits, axes = layer.node, dla.limits, arguments.pool(layer, layer.node)
    if axes is None or any(axis.dilation > 1 for axis in axes) or any(node.outputs[1:]):
        yield Obstacle("pool", "the DLA pools with no dilation and gives no indices", advice="use a plain pool")
        return
    if node.op == "AveragePool" and not dla.orin and not node.attribute("count_include_pad"):
        advice = "set count_include_pad=1, which changes the result only if the pool pads"
        yield Obstacle("pool", "Xavier's DLA averages only with the padding counted", advice=advice)
    for what, size in (
        ("window", max(axis.kernel for axis in axes)),
        ("stride", max(axis.stride for axis in axes)),
        ("pad", max(max(axis.begin, axis.end) for axis in axes)),
    ):
        if size > limits[f"pool_{what}"]:
            yield Obstacle("pool", f"pooling {what} {size} > {limits[f'pool_{what}']}", advice=f"use a smaller {what}")


def _reduction(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    op, data, result = layer.node.op, layer.data, layer.result
    if op in operators.MAXIMA and dla.has_later_operators and len(result) == 4 and data[:1] == result[:1]:
        return
    axes = arguments.axes(layer, layer.node)
    spatial = len(data) == 4 and axes and min(axes) > 1
    message = f"{op} becomes a reduction, which TensorRT keeps off the DLA"
    yield Obstacle("global-pool", message, advice="" if spatial else AT_AN_END)


def _matrix_product(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    """TensorRT itself turns a fully connected layer into a 1x1 convolution."""
    node, most = layer.node, dla.limits["channels"]
    if node.input(1) in layer.operands:
        yield Obstacle("weights", "the DLA multiplies only by a constant matrix on the right", advice=AT_AN_END)
    elif layer.operands != [node.input(0)]:
        yield Obstacle("weights", "its bias is computed at run time", advice="add the bias in a node of its own")
    elif len(layer.data) != 2 or len(layer.result) != 2 or node.attribute("transA"):
        yield Obstacle("matmul", f"the DLA runs {node.op} only as a fully connected layer, on a batch of vectors")
    elif (widest := max(layer.data[1], layer.result[1])) > most:
        yield Obstacle("matmul", f"{widest} features > {most}", advice="use a convolution over the unflattened map")
    else:
        yield from quantized_weights(layer, dla)


def _concat(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if len(layer.result) == 4 and (axis := layer.node.attribute("axis", 1) % 4) != 1:
        yield Obstacle("concat", f"it joins along axis {axis}; the DLA joins only channels")


def _slice(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    steps = arguments.listed(layer, layer.node, "steps")
    if not dla.has_slice:
        what, release = ("INT8 Slice", "8.6") if dla.int8 else ("Slice", "8.4")
        message = f"the DLA has no {what} under TensorRT {dla.release}"
        yield Obstacle("slice", message, advice=f"split the layer ahead of it; Orin has one from TensorRT {release}")
    elif len(layer.operands) > 1 or steps is None or any(step != 1 for step in steps):
        yield Obstacle("slice", "the DLA slices only by constant bounds and a step of 1")
    elif layer.data[:1] != layer.result[:1]:
        yield Obstacle("slice", "it slices the batch")


def _shuffle(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    node = layer.node
    if not dla.has_shuffle:
        yield Obstacle("shuffle", f"{node.op} needs Orin and TensorRT 8.5 or later")
    elif layer.data[:1] != layer.result[:1] or (
        node.op == "Transpose" and arguments.permutation(layer, node)[:1] != [0]
    ):
        yield Obstacle("shuffle", "it changes the batch")
    elif node.op == "Reshape" and len(layer.data) == len(layer.result) == 4 and _is_beside_a_cut(layer):
        conflict = "sources conflict: build logs refuse it, but one 10.3 profile has it on the DLA"
        yield Obstacle("shuffle", f"a Reshape directly beside a Slice or a Concat is refused ({conflict})")


def _is_beside_a_cut(layer: Layer) -> bool:
    return any(each.op in ("Slice", "Split", "Concat") for each in layer.sources + layer.readers)


def _softmax(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    shape, axes = layer.data, arguments.axes(layer, layer.node)
    if not dla.has_shuffle:
        yield Obstacle("softmax", "Softmax needs Orin and TensorRT 8.5 or later")
    elif len(shape) == 4 and axes:
        axis, *further = axes
        alone = math.prod(shape[1:]) == shape[axis]
        if axis == 0 or any(shape[each] != 1 for each in further):
            yield Obstacle("softmax", "the DLA normalizes along one of C, H and W")
        elif not alone and shape[axis] > dla.limits["softmax_axis"]:
            yield Obstacle("softmax", f"axis of {shape[axis]} > {dla.limits['softmax_axis']}")


def _resize_advice(layer: Layer, resize: arguments.Resizing, dla: Hardware) -> str:
    """Empty if whole scales are all that it lacks."""
    data, result = layer.data, layer.result
    if data[2:] == (1, 1) and data[:2] == result[:2]:
        return f"repeat the 1x1 map by nearest resizes, with scales of at most {dla.limits['resize_nearest']}"
    if not resize.has_dla_grid:
        return _RESIZES
    most = dla.limits[f"resize_{resize.mode}"]
    if any(new > most * old for old, new in zip(data[2:], result[2:], strict=False)):
        return f"train with {resize.mode} resizes by whole scales of at most {most}"
    return ""


def _resize(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    resize = arguments.resizing(layer, layer.node)
    scales, mode, grid = resize.scales, resize.mode, resize.grid
    if not scales or len(scales) != 4 or 0 < len(layer.node.attribute("axes", ())) < 4:
        message = "the DLA resizes by 4 constant scales, not by sizes"
    elif not resize.has_dla_grid:
        message = f"the DLA has no {mode} resize with {grid} coordinates and this rounding"
    elif scales[:2] != [1, 1] or any(s % 1 or not 1 <= s <= dla.limits[f"resize_{mode}"] for s in scales):
        message = f"scales {scales}: the DLA takes whole ones from 1 to {dla.limits[f'resize_{mode}']}, on H and W"
    else:
        return
    yield Obstacle("resize", message, advice=_resize_advice(layer, resize, dla))


def _pad(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    pad = arguments.padding(layer, layer.node)
    if not pad.is_zeros:
        how = "with another value" if pad.mode == "constant" else f"in {pad.mode} mode"
        advice = "no release has this padding; the model would have to be trained without it"
        yield Obstacle("pad-layer", f"the DLA pads only with zeros, not {how}", advice=advice)
    elif len(layer.operands) > 1 or layer.data[:1] != layer.result[:1]:
        yield Obstacle("pad-layer", "the DLA pads only C, H and W, by constant amounts", advice=AT_AN_END)
    elif not dla.has_pad:
        yield Obstacle("pad-layer", "Pad needs TensorRT 10.4 or later")


def _lrn(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if layer.node.attribute("size") not in (3, 5, 7, 9):
        yield Obstacle("lrn", f"window {layer.node.attribute('size')} is none of 3, 5, 7 and 9")


def _quantizer(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if not dla.strongly_typed:
        yield Obstacle("qdq", f"TensorRT {dla.release} keeps Q/DQ nodes off the DLA")


_FAMILIES: dict[str, Check] = {
    "AveragePool MaxPool": _pool,
    "BatchNormalization PRelu": _constant_parameters,
    "Clip": _clip,
    "Concat": _concat,
    "DequantizeLinear QuantizeLinear": _quantizer,
    "Gemm MatMul": _matrix_product,
    "GlobalAveragePool GlobalMaxPool ReduceMax ReduceMean": _reduction,
    "LRN": _lrn,
    "Pad": _pad,
    "Reshape Transpose": _shuffle,
    "Resize Upsample": _resize,  # NVIDIA's operator table gives both the limits of the Resize layer
    "Slice Split": _slice,
    "Softmax": _softmax,
}
CHECKS: dict[str, Check] = dict.fromkeys(_ELEMENTWISE, _elementwise)
CHECKS |= {op: check for family, check in _FAMILIES.items() for op in family.split()}
