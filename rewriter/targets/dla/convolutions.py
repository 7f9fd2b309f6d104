"""The DLA's rules for Conv and ConvTranspose."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rewriter.graph.geometry import Convolution
from rewriter.graph.tensors import Shape
from rewriter.targets.dla import cbuf
from rewriter.targets.dla.hardware import Hardware
from rewriter.targets.dla.layer import Layer, is_per_channel
from rewriter.targets.dla.rules import Obstacle

_LONG_DECONVS = (64, 96, 128)  # allowed on one axis if the other is 1
_DISABLED_SQUARES = range(23, 33)
_MAX_DENSE_WEIGHTS = 2**24  # up to which the groups can be merged into one


def quantized_weights(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    sources = (layer.view.definition(name) for name in layer.node.inputs[1:] if name)
    if not dla.strongly_typed and any(source and source.op == "DequantizeLinear" for source in sources):
        yield Obstacle("qdq", f"its weights are behind Q/DQ nodes, which TensorRT {dla.release} keeps off the DLA")


def obstacles(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    conv, limits = layer.view.convolution(layer.node), dla.limits
    parameters = [name for name in layer.node.inputs[1:] if name]
    if conv is None or not all(map(layer.is_fixed, parameters)):
        yield Obstacle("weights", "its weights or its geometry are not known when the engine is built")
        return
    yield from quantized_weights(layer, dla)
    if len(conv.axes) > 2:
        yield Obstacle("conv3d", f"it has {len(conv.axes)} spatial axes; the DLA takes 2")
        return
    for side, count in (("input", conv.inputs), ("output", conv.outputs)):
        if count > limits["channels"]:
            repairable = max(conv.inputs, conv.outputs) // conv.groups <= limits["channels"] or conv.groups == 1
            message = f"{count} {side} channels > {limits['channels']}"
            yield Obstacle("channels", message, int(repairable and not conv.transposed))
    if conv.transposed:
        yield from _transposed(conv, limits)
    else:
        yield from _forward(conv, layer.data, limits)


def _forward(conv: Convolution, shape: Shape, limits: Mapping[str, int]) -> Iterator[Obstacle]:
    for name, axis in zip("HW", conv.axes, strict=False):
        if axis.kernel > limits["kernel"]:
            yield Obstacle("kernel", f"kernel {axis.kernel} on {name} > {limits['kernel']}", 1)
        if axis.stride > limits["stride"]:
            yield Obstacle("stride", f"stride {axis.stride} on {name} > {limits['stride']}")
        if axis.dilation > limits["dilation"]:
            yield Obstacle("dilation", f"dilation {axis.dilation} on {name} > {limits['dilation']}")
        pad, most = max(axis.begin, axis.end), min(limits["pad"], axis.kernel - 1)
        if pad > most:
            yield Obstacle("pad", f"padding {pad} on {name} > {most}, the most for a kernel of {axis.kernel}", 1)
    if message := cbuf.excess(conv, shape, limits):
        yield Obstacle("cbuf-grouped" if conv.groups > 1 else "cbuf", message, _splits_to_fit(conv, shape, limits))


def _splits_to_fit(conv: Convolution, shape: Shape, limits: Mapping[str, int]) -> int:
    """The most splits in a row that make a convolution fit the buffer; 0 if none does."""
    one_channel = replace(conv, inputs=1, groups=1)
    one_row = replace(one_channel, axes=(replace(conv.axes[0], kernel=1), *conv.axes[1:]))
    if cbuf.excess(one_row, shape, limits):
        return 0
    steps = 1  # by input channels
    if conv.groups > 1:
        steps += 1
    if cbuf.excess(one_channel, shape, limits):
        steps += 2  # by kernel rows, which may pad
    return steps


def _transposed(conv: Convolution, limits: Mapping[str, int]) -> Iterator[Obstacle]:
    spans, strides = [axis.span for axis in conv.axes], [axis.stride for axis in conv.axes]
    for what, sizes in (("kernel", spans), ("stride", strides)):
        least, most = sorted([*sizes, 1][:2])
        if most > limits["kernel"] and not (least == 1 and most in _LONG_DECONVS):
            yield Obstacle("deconv-kernel", f"{what} {most} > {limits['kernel']}")
        elif least == most and most in _DISABLED_SQUARES:
            yield Obstacle("deconv-kernel", f"a square {what} of {most}: 23 to 32 are disabled")
    if conv.groups > 1:
        dense = conv.inputs * conv.outputs * conv.taps <= _MAX_DENSE_WEIGHTS
        yield Obstacle("deconv-groups", f"{conv.groups} groups > 1", int(dense))
    if pad := max(max(axis.begin, axis.end, axis.output_padding) for axis in conv.axes):
        yield Obstacle("deconv-pad", f"padding {pad} > 0", 1)
    elif (dilation := max(axis.dilation for axis in conv.axes)) > 1:
        yield Obstacle("deconv-pad", f"dilation {dilation} > 1", 1)


def _has_bias_apart(layer: Layer) -> bool:
    """Whether the only reader adds a constant for each channel."""
    readers, result = layer.readers, layer.node.outputs[0]
    if len(readers) != 1 or readers[0].op != "Add" or layer.view.is_output(result):
        return False
    constants = [name for name in readers[0].inputs if layer.is_fixed(name)]
    return any(is_per_channel(layer.view.sample(name) or (), len(layer.result)) for name in constants)


def doubts(layer: Layer, dla: Hardware) -> Iterator[Obstacle]:
    """Why a convolution that is predicted to stay on the DLA may still not, or not in one piece with its neighbours."""
    conv = layer.view.convolution(layer.node)
    if conv is None:
        return
    if len(conv.axes) == 1:
        yield Obstacle("conv1d", "TensorRT wraps a 1D convolution in reshapes, which make it a subgraph of its own")
    if conv.transposed:
        if _has_bias_apart(layer):
            yield Obstacle("deconv-bias", "its bias is a separate Add, which broke a reported TensorRT 10.3 build")
        if message := cbuf.excess(conv, layer.data, dla.limits):
            yield Obstacle("cbuf-deconv", f"{message} by the formula for Conv; none is published for ConvTranspose")
    elif message := cbuf.excess(conv, layer.data, {**dla.limits, "cbuf_element_bytes": 2}):
        yield Obstacle("cbuf-fp16", f"it fits in INT8, but not if the build also allows FP16 ({message})")
