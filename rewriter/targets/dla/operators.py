"""The DLA's rules for every operator but the convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from rewriter.graph.geometry import window
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer
from rewriter.targets.dla.rules import Obstacle

Check = Callable[[Layer, Hardware], Iterator[Obstacle]]
COMPARISONS = ("Equal", "Greater", "Less")
_CLIP_BOUNDS = (1, 127)
_NEAREST = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def _always(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    return iter(())


def _constant_parameters(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if layer.operands != [layer.node.input(0)]:
        yield Obstacle("weights", "its parameters are computed at run time")


def _elementwise(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    result = layer.result
    allowed = [result, (*result[:2], 1, 1), (*result[:1], 1, 1, 1)] if dla.orin else [result]
    for shape in map(layer.view.sample, layer.operands):
        if shape not in allowed and shape is not None and len(shape) == len(result) == 4:
            yield Obstacle("broadcast", f"it broadcasts {list(shape)} to {list(result)}")


def _since_11(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if not dla.strongly_typed:
        yield Obstacle("operator", f"the DLA has no {layer.node.op} under TensorRT {dla.release}")
    yield from _elementwise(layer, dla)


def _comparison(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if not dla.int8 or not layer.readers or any(reader.op != "Cast" for reader in layer.readers):
        yield Obstacle("type", "the DLA compares only in INT8, and only directly before a Cast")
    yield from _elementwise(layer, dla)


def _clip(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    low, high = layer.values(1, "min"), layer.values(2, "max")
    if low != [0] or high is None or (high and not _CLIP_BOUNDS[0] <= high[0] <= _CLIP_BOUNDS[1]):
        yield Obstacle("clip", "the DLA clips only from 0 to a constant between 1 and 127")


def _pool(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    node, limits = layer.node, dla.limits
    axes = window(node, node.attribute("kernel_shape", [1]), layer.data[2:])
    if axes is None or any(axis.dilation > 1 for axis in axes) or any(node.outputs[1:]):
        yield Obstacle("pool", "the DLA pools with no dilation and gives no indices")
        return
    for what, size in (
        ("window", max(axis.kernel for axis in axes)),
        ("stride", max(axis.stride for axis in axes)),
        ("pad", max(max(axis.begin, axis.end) for axis in axes)),
    ):
        if size > limits[f"pool_{what}"]:
            yield Obstacle("pool", f"pooling {what} {size} > {limits[f'pool_{what}']}")


def _global_pool(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    yield Obstacle("global-pool", f"{layer.node.op} becomes a reduction, which TensorRT keeps off the DLA")


def _matrix_product(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if len(layer.operands) > 1:
        yield Obstacle("weights", "the DLA multiplies only by constant matrices")
    else:
        yield Obstacle("matmul", f"the DLA runs {layer.node.op} only as a 1x1 convolution on NCHW tensors")


def _concat(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if len(layer.result) == 4 and (axis := layer.node.attribute("axis", 1) % 4) != 1:
        yield Obstacle("concat", f"it joins along axis {axis}; the DLA joins only channels")


def _slice(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    steps = layer.values(4) if layer.node.op == "Slice" else []
    if not dla.has_slice:
        yield Obstacle("slice", f"the DLA has no {'INT8 ' * dla.int8}Slice under TensorRT {dla.release}")
    elif len(layer.operands) > 1 or steps is None or any(step != 1 for step in steps):
        yield Obstacle("slice", "the DLA slices only by constant bounds and a step of 1")
    elif layer.data[:1] != layer.result[:1]:
        yield Obstacle("slice", "it slices the batch")


def _shuffle(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    node = layer.node
    if not dla.has_shuffle:
        yield Obstacle("shuffle", f"{node.op} needs Orin and TensorRT 8.5 or later")
    elif layer.data[:1] != layer.result[:1] or (node.op == "Transpose" and node.attribute("perm", [3])[:1] != [0]):
        yield Obstacle("shuffle", "it changes the batch")
    elif node.op == "Reshape" and any(n.op in ("Slice", "Split", "Concat") for n in layer.sources + layer.readers):
        yield Obstacle("shuffle", "a Reshape directly beside a Slice or a Concat is refused")


def _softmax(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    shape, flattens = layer.data, layer.view.opset < 13
    if not dla.has_shuffle:
        yield Obstacle("softmax", "Softmax needs Orin and TensorRT 8.5 or later")
    elif len(shape) == 4:
        axis = layer.node.attribute("axis", 1 if flattens else -1) % 4
        alone = math.prod(shape[1:]) == shape[axis]
        if axis == 0 or (flattens and math.prod(shape[axis:]) != shape[axis]):
            yield Obstacle("softmax", "the DLA normalizes along one of C, H and W")
        elif not alone and shape[axis] > dla.limits["softmax_axis"]:
            yield Obstacle("softmax", f"axis of {shape[axis]} > {dla.limits['softmax_axis']}")


def _resize(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    node, old = layer.node, layer.view.opset < 11
    scales, mode = layer.values(1 if old else 2), node.attribute("mode", "nearest")
    grid = "asymmetric" if old else node.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = "floor" if old else node.attribute("nearest_mode", "round_prefer_floor")
    if not scales or len(scales) != 4:
        yield Obstacle("resize", "the DLA resizes by 4 constant scales, not by sizes")
    elif not ((grid, rounding) in _NEAREST if mode == "nearest" else (mode, grid) == ("linear", "half_pixel")):
        yield Obstacle("resize", f"the DLA has no {mode} resize with {grid} coordinates and this rounding")
    elif scales[:2] != [1, 1] or any(s % 1 or not 1 <= s <= dla.limits[f"resize_{mode}"] for s in scales):
        most = dla.limits[f"resize_{mode}"]
        yield Obstacle("resize", f"scales {scales}: the DLA takes whole ones from 1 to {most}, on H and W")


def _pad(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    fill, constant = layer.values(2, "value"), layer.node.attribute("mode", "constant") == "constant"
    if not dla.has_pad:
        yield Obstacle("pad-layer", "Pad needs TensorRT 10.4 or later")
    elif not constant or fill is None or any(fill) or len(layer.operands) > 1 or layer.data[:1] != layer.result[:1]:
        yield Obstacle("pad-layer", "the DLA pads only C, H and W, by constant amounts, with zeros")


def _lrn(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if layer.node.attribute("size") not in (3, 5, 7, 9):
        yield Obstacle("lrn", f"window {layer.node.attribute('size')} is none of 3, 5, 7 and 9")


def _quantizer(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    if not dla.strongly_typed:
        yield Obstacle("qdq", f"TensorRT {dla.release} keeps Q/DQ nodes off the DLA")


_FAMILIES: dict[str, Check] = {
    "Abs Cast LeakyRelu Relu Sigmoid Tanh": _always,
    "Add Max Min Mul Sub Sum": _elementwise,
    "AveragePool MaxPool": _pool,
    "BatchNormalization PRelu": _constant_parameters,
    "Clip": _clip,
    "Concat": _concat,
    "DequantizeLinear QuantizeLinear": _quantizer,
    "Div Pow": _since_11,
    "Equal Greater Less": _comparison,
    "Gemm MatMul": _matrix_product,
    "GlobalAveragePool GlobalMaxPool ReduceMax ReduceMean": _global_pool,
    "LRN": _lrn,
    "Pad": _pad,
    "Reshape Transpose": _shuffle,
    "Resize": _resize,
    "Slice Split": _slice,
    "Softmax": _softmax,
}
CHECKS = {op: check for family, check in _FAMILIES.items() for op in family.split()}
