"""What TensorRT's parser and builder refuse, node by node. docs/building.md has the evidence for each rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.disputes import dispute
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, bodies_of, proto_of
from rewriter.graph.shapes import schema
from rewriter.pass_api.target import Target

_KINDS = ("operator", "plugin", "attribute", "type", "quantization", "branches", "size", "disputed")
CODES = tuple(f"build-{kind}" for kind in _KINDS)

_OPERATORS_PAGE = "https://github.com/onnx/onnx-tensorrt/blob/main/docs/operators.md"
_RELEASE_NOTES = "https://docs.nvidia.com/deeplearning/tensorrt/latest/getting-started/release-notes-10"
_INTEGER_OPERATORS = frozenset(
    {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
)
_NEVER = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence Det ImageDecoder MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss
    Optional OptionalGetElement OptionalHasElement RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit TfIdfVectorizer Unique""".split()  # noqa: SIM905
)
_SINCE = {
    **dict.fromkeys(("GridSample", "Mod", "NonZero", "RandomNormal", "RandomUniform", "RoiAlign", "Trilu"), (8, 5)),
    **dict.fromkeys(("GroupNormalization", "IsInf", "LayerNormalization"), (8, 6)),
    "CastLike": (9, 0),
    "Hardmax": (9, 2),
    "Gelu": (10, 0),
    "Mish": (10, 0),
    "DeformConv": (10, 1),
    "STFT": (10, 5),
    "Attention": (10, 14),
    "DFT": (11, 2),
}
_NOT_ON_RTX = ("DeformConv", "DFT", "NonZero")
_MISSING_TYPES = ("INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128")
_TYPE_NAMES = {TensorProto.DataType.Value(name): name for name in _MISSING_TYPES}
_RESIZE_GRIDS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_LARGEST_WINDOW = {1: 99_999, 2: 99_999, 3: 31_622_776}  # elements, by rank
_MOST_ELEMENTS, _MOST_AXES, _LARGEST_K = 2**31 - 1, 8, 3840
_SYMMETRIC = "quantize to Q/DQ nodes with symmetric INT8 (in ONNX Runtime: quantize_static, ActivationSymmetric, QInt8)"


@dataclass(frozen=True)
class Blocker:
    """`until` is the first classic release that takes it, if any does. `on_rtx`: TensorRT for RTX refuses it too."""

    kind: str
    reason: str
    fix: str = ""
    until: tuple[int, int] | None = None
    on_rtx: bool = True
    is_certain: bool = True
    source: str = _OPERATORS_PAGE

    @property
    def code(self) -> str:
        return f"build-{self.kind}"


def _needs(kind: str, what: str, release: tuple[int, int]) -> Blocker:
    name = f"TensorRT {release[0]}.{release[1]}"
    return Blocker(
        kind, f"{what} needs {name} or later", f"build with {name}, or export without it", release, on_rtx=False
    )


def _operator(scope: Scope, node: Node, target: Target) -> Iterator[Blocker]:
    proto = proto_of(node)
    if scope.model.callee(node) is not None:
        yield _needs("operator", "a local function", (9, 0))
    elif proto.domain not in ("", "ai.onnx") or schema(proto.op_type, scope.opset) is None:
        is_tensorrts_own = proto.op_type.startswith("TRT_") or proto.op_type.endswith("_TRT")
        if not is_tensorrts_own and proto.domain not in scope.model.imports:
            reason = f"{node.op} is no standard operator, so TensorRT needs a plugin of that name"
            yield Blocker("plugin", reason, "load the plugin when you build", is_certain=False)
    elif node.op in _INTEGER_OPERATORS:
        yield Blocker("quantization", f"TensorRT has no {node.op}; it reads quantization from Q/DQ nodes", _SYMMETRIC)
    elif node.op in _NEVER:
        yield Blocker("operator", f"TensorRT has no {node.op}", "export without it, or write a plugin")
    elif node.op in _NOT_ON_RTX and target.name == "tensorrt-rtx":
        yield Blocker("operator", f"TensorRT for RTX has no {node.op}", "export without it, or use classic TensorRT")
    elif node.op in _SINCE:
        yield _needs("operator", node.op, _SINCE[node.op])


def _pool(scope: Scope, node: Node) -> Iterator[Blocker]:
    kernel = node.attribute("kernel_shape", ())
    if len(kernel) > 3:
        yield Blocker("attribute", f"TensorRT pools over at most 3 axes, not {len(kernel)}")
    elif kernel and math.prod(kernel) > _LARGEST_WINDOW[len(kernel)]:
        reason = f"the window has {math.prod(kernel):,} elements; TensorRT takes {_LARGEST_WINDOW[len(kernel)]:,}"
        yield Blocker("size", reason, "pool in several steps", source="https://github.com/NVIDIA/TensorRT/issues/2094")
    if max(node.attribute("dilations") or [1]) > 1:
        yield Blocker("attribute", f"TensorRT has no dilated {node.op}")
    if any(node.outputs[1:]):
        yield Blocker("attribute", "TensorRT's MaxPool gives no indices")


def _resize(scope: Scope, node: Node) -> Iterator[Blocker]:
    if node.attribute("antialias"):
        yield Blocker("attribute", "TensorRT's Resize has no antialiasing", "export with antialias=False")
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield Blocker("attribute", "TensorRT's Resize has no keep_aspect_ratio_policy", "give the sizes themselves")
    if (grid := node.attribute("coordinate_transformation_mode", "half_pixel")) not in _RESIZE_GRIDS:
        yield Blocker("attribute", f"TensorRT's Resize has no coordinate_transformation_mode {grid}")


def _batch_normalization(scope: Scope, node: Node) -> Iterator[Blocker]:
    if node.attribute("training_mode") or any(node.outputs[1:]):
        yield Blocker("attribute", "TensorRT has no BatchNormalization in training mode", "export in evaluation mode")


def _top_k(scope: Scope, node: Node) -> Iterator[Blocker]:
    value = scope.info(node.input(1)).known
    count = node.attribute("k", 0) if value is None else value.max(initial=0)
    if count > _LARGEST_K:
        yield Blocker("size", f"TopK keeps {count} elements; TensorRT keeps at most {_LARGEST_K}", "lower K")


def _pad(scope: Scope, node: Node) -> Iterator[Blocker]:
    if node.attribute("mode") == "wrap":
        yield _needs("attribute", "Pad in the mode wrap", (10, 0))


def _grid_sample(scope: Scope, node: Node) -> Iterator[Blocker]:
    if scope.info(node.input(0)).rank == 5:
        yield _needs("attribute", "GridSample in 3D", (11, 2))


def _stft(scope: Scope, node: Node) -> Iterator[Blocker]:
    if (scope.info(node.input(0)).shape or ())[2:] == (2,):
        yield Blocker("attribute", "TensorRT has no STFT of a complex signal")


def _branches(scope: Scope, node: Node) -> Iterator[Blocker]:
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


def _quantizer(scope: Scope, node: Node, target: Target) -> Iterator[Blocker]:
    dtype = scope.info(node.input(0) if node.op == "DequantizeLinear" else node.outputs[0]).dtype
    zero = scope.constant(node.input(2))
    until = (10, 11) if target.dla_limits else None  # with a flag of the parser, and only on the DLA
    if dtype == TensorProto.INT32:
        fix = "keep the bias in floating point (in ONNX Runtime: QuantizeBias=False)"
        yield Blocker("quantization", "TensorRT dequantizes no INT32", fix)
    elif zero is not None and zero.astype(float).any():
        yield Blocker("quantization", "the zero point is not 0; TensorRT quantizes symmetrically", _SYMMETRIC, until)
    elif dtype == TensorProto.UINT8:
        reason = "TensorRT quantizes to INT8 in place of UINT8, so it clips at 127 steps where ONNX clips at 255"
        yield Blocker("disputed", reason, _SYMMETRIC, until, is_certain=False)


def _tensor(scope: Scope, name: str) -> Iterator[Blocker]:
    info, sample = scope.info(name), scope.sample_info(name)
    if info.dtype in _TYPE_NAMES:
        yield Blocker("type", f"TensorRT has no tensors of type {_TYPE_NAMES[info.dtype]}")
    if (info.rank or 0) > _MOST_AXES:
        yield Blocker("size", f"a tensor has {info.rank} axes; TensorRT takes {_MOST_AXES}")
    if (sample.size or 0) > _MOST_ELEMENTS:
        reason = f"a tensor has {sample.size:,} elements; before 10.10, TensorRT takes fewer than 2^31"
        fix = "use a smaller batch or input, or build with TensorRT 10.10 or later"
        is_certain = info.size is not None
        yield Blocker("size", reason, fix, (10, 10), False, is_certain, f"{_RELEASE_NOTES}/10.10.0.html")


def _bytes(scope: Scope, node: Node) -> Iterator[Blocker]:
    """UINT8 is for the model's inputs and outputs, next to a Cast."""
    if node.op in operators.QUANTIZERS or node.op in ("Constant", "Identity") or "::" in node.op:
        return
    inner = [name for name in node.outputs if node.op != "Cast" or not scope.is_output(name)]
    if any(scope.info(name).dtype == TensorProto.UINT8 and not scope.is_constant(name) for name in inner):
        yield Blocker("type", "TensorRT takes UINT8 only at the model's inputs and outputs", "cast to float first")


_BY_OPERATOR: dict[str, Callable[[Scope, Node], Iterator[Blocker]]] = {
    **dict.fromkeys(operators.POOLS, _pool),
    "BatchNormalization": _batch_normalization,
    "GridSample": _grid_sample,
    "If": _branches,
    "Pad": _pad,
    "Resize": _resize,
    "STFT": _stft,
    "TopK": _top_k,
}


def of_input(scope: Scope, name: str) -> Iterator[Blocker]:
    return _tensor(scope, name)


def of_node(scope: Scope, node: Node, target: Target) -> Iterator[Blocker]:
    missing = list(_operator(scope, node, target))
    yield from missing
    if node.op in _BY_OPERATOR:
        yield from _BY_OPERATOR[node.op](scope, node)
    if node.op in operators.QUANTIZERS:
        yield from _quantizer(scope, node, target)
    if reason := dispute(node, scope.info(node.input(0)), scope.info(node.input(1))):
        fix = "export it with explicit pads, and without ceil_mode or output_shape"
        yield Blocker("disputed", f"runtimes disagree about this {node.op}: {reason}", fix, is_certain=False, source="")
    if not missing:
        yield from _bytes(scope, node)
    for name in filter(None, node.outputs):
        yield from _tensor(scope, name)
