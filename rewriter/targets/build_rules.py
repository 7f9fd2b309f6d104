"""What TensorRT's parser and builder refuse, node by node. docs/building.md has the evidence for each rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnx import TensorProto

from rewriter.graph import arguments, operators
from rewriter.graph.change import Side, scope_behind
from rewriter.graph.disputes import dispute
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.operators import EVERY_RELEASE, LARGEST_WINDOW, Release, describe, schema
from rewriter.pass_api.target import Target

_KINDS = ("operator", "plugin", "attribute", "type", "quantization", "branches", "size", "disputed")
CODES = tuple(f"build-{kind}" for kind in _KINDS)

_OPERATORS_PAGE = "https://github.com/onnx/onnx-tensorrt/blob/main/docs/operators.md"
_RELEASE_NOTES = "https://docs.nvidia.com/deeplearning/tensorrt/latest/getting-started/release-notes-10"
_INTEGER_OPERATORS = frozenset(
    {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
)
_MISSING_TYPES = ("INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128")
_TYPE_NAMES = {TensorProto.DataType.Value(name): name for name in _MISSING_TYPES}
_RESIZE_GRIDS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_INTERPOLATED_AXES = {"linear": 3, "cubic": 2}  # the last ones
# For each operator, the last input, which the parser reads even if its name is empty.
_ALWAYS_READ = {
    **dict.fromkeys(("Split", "Squeeze", "Trilu"), 1),
    **dict.fromkeys(("Conv", "Gemm", *operators.QUANTIZERS), 2),
    "Slice": 4,
}
_MOST_ELEMENTS, _MOST_AXES, _LARGEST_K = 2**31 - 1, 8, 3840
_SYMMETRIC = "quantize to Q/DQ nodes with symmetric INT8 (in ONNX Runtime: quantize_static, ActivationSymmetric, QInt8)"


@dataclass(frozen=True)
class Blocker:
    """`until` is the first classic release that takes it, if any does. `on_rtx`: TensorRT for RTX refuses it too."""

    kind: str
    reason: str
    fix: str = ""
    until: Release | None = None
    on_rtx: bool = True
    is_certain: bool = True
    source: str = _OPERATORS_PAGE

    @property
    def code(self) -> str:
        return f"build-{self.kind}"


def _needs(kind: str, what: str, release: Release) -> Blocker:
    name = f"TensorRT {release[0]}.{release[1]}"
    return Blocker(
        kind, f"{what} needs {name} or later", f"build with {name}, or export without it", release, on_rtx=False
    )


def _is_stored(side: Side, name: str) -> bool:
    """Whether the parser gets a tensor as weights. It takes an input's default as such."""
    source = side.definition(name)
    if source is not None:
        return source.op == "Constant"
    return side.is_constant(name) or name in scope_behind(side).owner(name).initializers


def _operator(side: Side, node: Node, target: Target) -> Iterator[Blocker]:
    proto, model, operator = proto_of(node), scope_behind(side).model, describe(node.op)
    if model.callee(node) is not None:
        yield _needs("operator", "a local function", (9, 0))
    elif proto.domain not in ("", "ai.onnx") or schema(proto.op_type, side.opset) is None:
        is_tensorrts_own = proto.op_type.startswith("TRT_") or proto.op_type.endswith("_TRT")
        if not is_tensorrts_own and proto.domain not in model.imports:
            reason = f"{node.op} is no standard operator, so TensorRT needs a plugin of that name"
            yield Blocker("plugin", reason, "load the plugin when you build", is_certain=False)
    elif node.op in _INTEGER_OPERATORS:
        yield Blocker("quantization", f"TensorRT has no {node.op}; it reads quantization from Q/DQ nodes", _SYMMETRIC)
    elif not operator.in_tensorrt:
        yield Blocker("operator", f"TensorRT has no {node.op}", "export without it, or write a plugin")
    elif not operator.in_rtx and target.name == "tensorrt-rtx":
        yield Blocker("operator", f"TensorRT for RTX has no {node.op}", "export without it, or use classic TensorRT")
    elif operator.first_release != EVERY_RELEASE:
        yield _needs("operator", node.op, operator.first_release)


def _pool(side: Side, node: Node) -> Iterator[Blocker]:
    kernel = node.attribute("kernel_shape", ())
    if len(kernel) > 3:
        yield Blocker("attribute", f"TensorRT pools over at most 3 axes, not {len(kernel)}")
    elif kernel and math.prod(kernel) > LARGEST_WINDOW[len(kernel)]:
        reason = f"the window has {math.prod(kernel):,} elements; TensorRT takes {LARGEST_WINDOW[len(kernel)]:,}"
        yield Blocker("size", reason, "pool in several steps", source="https://github.com/NVIDIA/TensorRT/issues/2094")
    if max(node.attribute("dilations") or [1]) > 1:
        yield Blocker("attribute", f"TensorRT has no dilated {node.op}")
    if any(node.outputs[1:]):
        yield Blocker("attribute", "TensorRT's MaxPool gives no indices")
    if node.attribute("p", 2) not in (1, 2):
        yield Blocker("attribute", "TensorRT's LpPool takes only a p of 1 or 2")


def _convolution(side: Side, node: Node) -> Iterator[Blocker]:
    rank = side.info(node.input(1)).rank or 0
    if rank > 5:
        yield Blocker("attribute", "TensorRT convolves over at most 3 axes")
    if rank == 3 and node.attribute("output_shape") and node.attribute("auto_pad", "NOTSET") == "NOTSET":
        yield Blocker("attribute", "TensorRT misreads the output_shape of a 1D ConvTranspose", "give the pads")


def _slice(side: Side, node: Node) -> Iterator[Blocker]:
    count, rank = side.info(node.input(1)).size, side.info(node.input(0)).rank
    if node.input(3) or not count or not rank or count >= rank:
        return
    reason = "TensorRT's Slice needs its axes, unless it has a start for each"
    is_known = len(node.inputs) > 3 or side.info(node.input(1)).dtype != TensorProto.INT32  # RTX takes that one form
    yield Blocker("attribute", reason, "give the axes", on_rtx=is_known, is_certain=is_known)


def _squeeze(side: Side, node: Node) -> Iterator[Blocker]:
    data = side.info(node.input(0))
    if arguments.listed(side, node, "axes") == [] and data.shape is not None and data.static is None:
        reason = "TensorRT's Squeeze needs its axes if the shape is dynamic"
        yield Blocker("attribute", reason, "give the axes", is_certain=False)  # its parser may know more sizes


def _reduction(side: Side, node: Node) -> Iterator[Blocker]:
    axes = arguments.tensor(side, node, "axes")
    if axes and not side.is_constant(axes) and not _is_stored(side, axes):
        yield Blocker("attribute", f"TensorRT's {node.op} needs constant axes")


def _instance_normalization(side: Side, node: Node) -> Iterator[Blocker]:
    if side.info(node.input(0)).rank == 2:
        yield Blocker("attribute", "TensorRT's InstanceNormalization needs at least 3 axes")


def _layer_normalization(side: Side, node: Node) -> Iterator[Blocker]:
    if any(node.outputs[1:]):
        yield Blocker("attribute", "TensorRT's LayerNormalization gives no mean and no deviation")


def _scatter(side: Side, node: Node) -> Iterator[Blocker]:
    if node.attribute("reduction", "none") != "none":
        yield Blocker("attribute", "TensorRT's ScatterND has no reduction")


def _resize(side: Side, node: Node) -> Iterator[Blocker]:
    if node.attribute("antialias"):
        yield Blocker("attribute", "TensorRT's Resize has no antialiasing", "export with antialias=False")
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield Blocker("attribute", "TensorRT's Resize has no keep_aspect_ratio_policy", "give the sizes themselves")
    resize = arguments.resizing(side, node)
    if resize.grid not in _RESIZE_GRIDS:
        yield Blocker("attribute", f"TensorRT's Resize has no coordinate_transformation_mode {resize.grid}")
    most = _INTERPOLATED_AXES.get(resize.mode)
    if most and any(scale != 1 for scale in (resize.scales or [])[:-most]):
        yield Blocker("attribute", f"TensorRT's {resize.mode} Resize scales only the last {most} axes")


def _batch_normalization(side: Side, node: Node) -> Iterator[Blocker]:
    if node.attribute("training_mode") or any(node.outputs[1:]):
        yield Blocker("attribute", "TensorRT has no BatchNormalization in training mode", "export in evaluation mode")


def _top_k(side: Side, node: Node) -> Iterator[Blocker]:
    count = max(arguments.listed(side, node, "K") or [node.attribute("k", 0)])
    if count > _LARGEST_K:
        yield Blocker("size", f"TopK keeps {count} elements; TensorRT keeps at most {_LARGEST_K}", "lower K")


def _pad(side: Side, node: Node) -> Iterator[Blocker]:
    if node.attribute("mode") == "wrap":
        yield _needs("attribute", "Pad in the mode wrap", (10, 0))


def _grid_sample(side: Side, node: Node) -> Iterator[Blocker]:
    if side.info(node.input(0)).rank == 5:
        yield _needs("attribute", "GridSample in 3D", (11, 2))


def _stft(side: Side, node: Node) -> Iterator[Blocker]:
    if (side.info(node.input(0)).shape or ())[2:] == (2,):
        yield Blocker("attribute", "TensorRT has no STFT of a complex signal")
    if not all(_is_stored(side, name) for name in node.inputs[1:] if name):
        yield Blocker("attribute", "TensorRT's STFT needs a stored hop, window and frame length")
    if side.info(node.input(1)).dtype == TensorProto.INT32:
        yield Blocker("type", "TensorRT's STFT misreads a hop and a frame length of type INT32", "store them as INT64")


def _branches(side: Side, node: Node) -> Iterator[Blocker]:
    fix = "if the condition depends on shapes, freeze them with --static and --shape"
    source = f"{_RELEASE_NOTES}/10.11.0.html"
    outputs = [[body.info(name).shape for name in body.outputs] for body in bodies_of(node)]
    if len(outputs) != 2:
        return
    for first, second in zip(*outputs, strict=False):
        if first is None or second is None:
            continue
        if len(first) != len(second):
            reason = f"the branches of the If give {len(first)} and {len(second)} axes; TensorRT needs one rank"
            yield Blocker("branches", reason, fix, on_rtx=False, source=source)
        elif any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)):
            reason = "the branches of the If give different shapes, which needs TensorRT 10.11 or later"
            yield Blocker("branches", reason, fix, (10, 11), on_rtx=False, source=source)


def _quantizer(side: Side, node: Node, target: Target) -> Iterator[Blocker]:
    dtype, zero = arguments.integer_type(side, node), side.constant(node.input(2))
    until = (10, 11) if target.dla_limits else None  # with a flag of the parser, and only on the DLA
    if dtype == TensorProto.INT32:
        fix = "keep the bias in floating point (in ONNX Runtime: QuantizeBias=False)"
        yield Blocker("quantization", "TensorRT dequantizes no INT32", fix)
    elif zero is not None and zero.astype(float).any():
        yield Blocker("quantization", "the zero point is not 0; TensorRT quantizes symmetrically", _SYMMETRIC, until)
    elif dtype == TensorProto.UINT8 and node.op == "DequantizeLinear" and _is_stored(side, node.input(0)):
        yield Blocker("quantization", "TensorRT dequantizes no stored UINT8 weights", _SYMMETRIC, until)
    elif dtype == TensorProto.UINT8:
        reason = "TensorRT quantizes to INT8 in place of UINT8, so it clips at 127 steps where ONNX clips at 255"
        yield Blocker("disputed", reason, _SYMMETRIC, until, is_certain=False)


def of_tensor(side: Side, name: str) -> Iterator[Blocker]:
    info, sample = side.info(name), side.sample_info(name)
    if info.dtype in _TYPE_NAMES:
        yield Blocker("type", f"TensorRT has no tensors of type {_TYPE_NAMES[info.dtype]}")
    if (info.rank or 0) > _MOST_AXES:
        yield Blocker("size", f"a tensor has {info.rank} axes; TensorRT takes {_MOST_AXES}")
    if (sample.size or 0) > _MOST_ELEMENTS:
        reason = f"a tensor has {sample.size:,} elements; before 10.10, TensorRT takes fewer than 2^31"
        fix = "use a smaller batch or input, or build with TensorRT 10.10 or later"
        is_certain = info.size is not None
        yield Blocker("size", reason, fix, (10, 10), False, is_certain, f"{_RELEASE_NOTES}/10.10.0.html")


def _bytes(side: Side, node: Node) -> Iterator[Blocker]:
    """UINT8 is for the model's inputs and outputs, next to a Cast."""
    if node.op in operators.QUANTIZERS or node.op in ("Constant", "Identity") or "::" in node.op:
        return
    inner = [name for name in node.outputs if node.op != "Cast" or not side.is_output(name)]
    if any(side.info(name).dtype == TensorProto.UINT8 and not side.is_constant(name) for name in inner):
        yield Blocker("type", "TensorRT takes UINT8 only at the model's inputs and outputs", "cast to float first")


_BY_OPERATOR: dict[str, Callable[[Side, Node], Iterator[Blocker]]] = {
    **dict.fromkeys(operators.POOLS, _pool),
    **dict.fromkeys(operators.CONVOLUTIONS, _convolution),
    **dict.fromkeys(operators.REDUCTIONS, _reduction),
    "BatchNormalization": _batch_normalization,
    "GridSample": _grid_sample,
    "If": _branches,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "Pad": _pad,
    "Resize": _resize,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "STFT": _stft,
    "TopK": _top_k,
}


def of_node(side: Side, node: Node, target: Target) -> Iterator[Blocker]:
    missing = list(_operator(side, node, target))
    yield from missing
    if node.op in _BY_OPERATOR:
        yield from _BY_OPERATOR[node.op](side, node)
    if node.op in _ALWAYS_READ and node.inputs[_ALWAYS_READ[node.op] :] == ("",):
        yield Blocker("attribute", f"TensorRT's {node.op} takes no empty name as its last input", "leave the name out")
    if node.op in operators.QUANTIZERS:
        yield from _quantizer(side, node, target)
    if reason := dispute(node, side.info(node.input(0)), side.info(node.input(1))):
        fix = "export it with explicit pads, and without ceil_mode or output_shape"
        yield Blocker("disputed", f"runtimes disagree about this {node.op}: {reason}", fix, is_certain=False, source="")
    if not missing:
        yield from _bytes(side, node)
    for name in filter(None, node.outputs):
        yield from of_tensor(side, name)
