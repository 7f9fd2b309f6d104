"""Tells which forms of the table a node has, from its attributes and its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx import TensorProto

from rewriter.graph import arguments, operators
from rewriter.graph.change import Change, Side, scope_behind
from rewriter.graph.node import Node, attributes_of, bodies_of
from rewriter.graph.operators import LARGEST_WINDOW
from rewriter.graph.precisions import HALVES

LARGEST_K = 3840
_RESIZE_GRIDS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_INTERPOLATED_AXES = {"linear": 3, "cubic": 2}  # the last ones
_FUSED_HEADS = range(16, 257, 16)
_LONGEST_LRN = 15
_TAKE_SHAPES = frozenset({"ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile"})
_SHAPE_REACH = 8  # nodes


class Hit(NamedTuple):
    """A row's key, with a `reason` that says more than the row does."""

    key: str
    reason: str = ""
    is_doubtful: bool = False


Hits = Iterator[Hit | str]


def is_stored(side: Side, name: str) -> bool:
    """Whether the parser gets a tensor as weights. It takes an input's default as such."""
    if isinstance(side, Change) and name in side.constants:
        return True
    source = side.definition(name)
    if source is not None:
        return source.op == "Constant"
    return side.is_constant(name) or name in scope_behind(side).owner(name).initializers


def _is_computed(side: Side, node: Node, argument: str) -> bool:
    name = arguments.tensor(side, node, argument)
    return bool(name) and not is_stored(side, name)


def _rank(side: Side, node: Node, index: int = 0) -> int | None:
    return side.info(node.input(index)).rank


def _pool(side: Side, node: Node) -> Hits:
    kernel = node.attribute("kernel_shape", ())
    if len(kernel) > 3:
        yield "pool/axes"
    elif kernel and (size := math.prod(kernel)) > (most := LARGEST_WINDOW[len(kernel)]):
        yield Hit("pool/window", f"the window has {size:,} elements; TensorRT takes {most:,}")
    if max(node.attribute("dilations") or [1]) > 1:
        yield "pool/dilated"
    if any(node.outputs[1:]):
        yield "pool/indices"
    if node.attribute("p", 2) not in (1, 2):
        yield "pool/order"


def _convolution(side: Side, node: Node) -> Hits:
    rank = _rank(side, node, 1) or 0
    if rank > 5:
        yield "Conv/axes"
    if rank == 3 and node.attribute("output_shape") and node.attribute("auto_pad", "NOTSET") == "NOTSET":
        yield "ConvTranspose/output-shape"
    are_stored = all(is_stored(side, name) for name in node.inputs[1:] if name)
    if not node.attribute("kernel_shape") and not are_stored:
        yield "Conv/kernel-shape"


def _slice(side: Side, node: Node) -> Hits:
    count, rank = side.info(node.input(1)).size, _rank(side, node)
    if _is_computed(side, node, "axes"):
        yield "Slice/computed"
    if not node.input(3) and count and rank and count < rank:
        is_parsed_by_rtx = len(node.inputs) == 3 and side.info(node.input(1)).dtype == TensorProto.INT32
        yield Hit("Slice/no-axes", is_doubtful=is_parsed_by_rtx)


def _squeeze(side: Side, node: Node) -> Hits:
    data = side.info(node.input(0))
    if _is_computed(side, node, "axes"):
        yield "Squeeze/computed"
    elif arguments.listed(side, node, "axes") == [] and data.shape is not None and data.static is None:
        yield "Squeeze/no-axes"


def _reduction(side: Side, node: Node) -> Hits:
    if _is_computed(side, node, "axes"):
        yield "axes/computed"
    elif node.op != "ReduceSum" and (node.input(1) or node.attribute("noop_with_empty_axes")):
        yield "axes/input"


def _instance_normalization(side: Side, node: Node) -> Hits:
    if _rank(side, node) == 2:
        yield "InstanceNormalization/axes"
    elif not all(is_stored(side, name) for name in node.inputs[1:]):
        yield "InstanceNormalization/computed"


def _scatter_nd(side: Side, node: Node) -> Hits:
    if reduction := node.attribute("reduction"):
        yield "ScatterND/none" if reduction == "none" else "ScatterND/reduction"


def _scatter_elements(side: Side, node: Node) -> Hits:
    reduction = node.attribute("reduction", "none")
    sizes = zip(side.info(node.input(0)).shape or (), side.info(node.input(1)).shape or (), strict=False)
    if reduction != "none":
        yield "ScatterElements/mean" if reduction == "mean" else "ScatterElements/reduction"
    elif any(isinstance(places, int) and isinstance(count, int) and count > places for places, count in sizes):
        yield "ScatterElements/surplus"


def _resize(side: Side, node: Node) -> Hits:
    resize = arguments.resizing(side, node)
    if node.attribute("antialias") and resize.mode != "nearest":
        yield "Resize/antialias"
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" and resize.by == "sizes":
        yield "Resize/aspect"
    if resize.grid not in _RESIZE_GRIDS:
        yield Hit("Resize/grid", f"TensorRT's Resize has no coordinate_transformation_mode {resize.grid}")
    if most := _INTERPOLATED_AXES.get(resize.mode):
        before, after = (side.info(name).shape or () for name in (node.input(0), node.outputs[0]))
        sizes = zip(before[:-most], after, strict=False)
        is_changed = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in sizes)
        if is_changed or any(scale != 1 for scale in (resize.scales or [])[:-most]):
            yield "Resize/leading"
    if node.attribute("axes"):
        yield "Resize/axes"
        shape = side.info(node.input(0)).shape or ()
        named = {axis % len(shape) for axis in node.attribute("axes")} if shape else set()
        if resize.by == "sizes" and not all(isinstance(size, int) or axis in named for axis, size in enumerate(shape)):
            yield "Resize/dynamic-rest"


def _top_k(side: Side, node: Node) -> Hits:
    count = max(arguments.listed(side, node, "K") or [node.attribute("k", 0)])
    if count > LARGEST_K:
        yield Hit("TopK/large", f"TopK keeps {count} elements; TensorRT keeps at most {LARGEST_K}")
    if _is_computed(side, node, "K"):
        yield "TopK/computed"
    if not node.attribute("sorted", 1):
        yield "TopK/unsorted"


def _pad(side: Side, node: Node) -> Hits:
    if node.input(3):
        yield "Pad/axes"
    if crops := arguments.padding(side, node).crops:
        yield "Pad/negative"
    if node.attribute("mode") == "wrap":
        yield "Pad/cropped-wrap" if crops else "Pad/wrap"


def _grid_sample(side: Side, node: Node) -> Hits:
    if (rank := _rank(side, node)) not in (None, 4):
        yield "GridSample/3d" if rank == 5 else "GridSample/axes"
    elif node.attribute("mode") in ("linear", "cubic"):
        yield "GridSample/mode"


def _stft(side: Side, node: Node) -> Hits:
    if (side.info(node.input(0)).shape or ())[2:] == (2,):
        yield "STFT/complex"
    if not all(is_stored(side, name) for name in node.inputs[1:] if name):
        yield "STFT/computed"
    if side.info(node.input(1)).dtype == TensorProto.INT32:
        yield "STFT/int32"


def _branches(side: Side, node: Node) -> Hits:
    outputs = [[body.info(name).shape for name in body.outputs] for body in bodies_of(node)]
    for first, second in zip(*outputs, strict=False) if len(outputs) == 2 else ():
        if first is None or second is None:
            continue
        if len(first) != len(second):
            reason = f"the branches of the If give {len(first)} and {len(second)} axes; TensorRT needs one rank"
            yield Hit("If/ranks", reason)
        elif any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)):
            yield "If/shapes"


def _attention(side: Side, node: Node) -> Hits:
    query, key, value = (side.info(node.input(index)) for index in range(3))
    has_extras = attributes_of(node).keys() - {"is_causal", "scale", "q_num_heads", "kv_num_heads"}
    stated = (node.attribute(name) not in (0, -1) for name in has_extras)
    if query.rank == 3 or any(node.inputs[4:]) or any(node.outputs[1:]) or any(stated):
        yield "Attention/extras"
        return
    head = (query.shape or (0,))[-1]
    is_plain = not node.input(3) and query.shape == key.shape == value.shape
    if query.dtype not in HALVES or not isinstance(head, int) or head not in _FUSED_HEADS or not is_plain:
        yield "Attention/unfused"


def _einsum(side: Side, node: Node) -> Hits:
    equation = node.attribute("equation", "").replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    if equation != equation.lower():
        yield "Einsum/capitals"
    if len(terms) > 2 or "." in equation or any(len(set(term)) < len(term) for term in terms):
        yield "Einsum/general"


def _recurrent(side: Side, node: Node) -> Hits:
    if node.attribute("layout"):
        yield "recurrent/layout"
    if node.attribute("input_forget"):
        yield "LSTM/coupled"
    listed = [node.attribute(name, []) for name in ("activations", "activation_alpha", "activation_beta")]
    if node.attribute("direction") == "bidirectional" and any(v[: len(v) // 2] != v[len(v) // 2 :] for v in listed):
        yield "recurrent/activations"


def _reaches_a_shape(side: Side, name: str, reach: int = _SHAPE_REACH) -> bool:
    if not reach or side.info(name).dtype not in (TensorProto.INT32, TensorProto.INT64):
        return False
    return any(
        (reader.op in _TAKE_SHAPES and (name in reader.inputs[1:] or reader.op in ("ConstantOfShape", "Range")))
        or _reaches_a_shape(side, reader.outputs[0], reach - 1)
        for reader in side.consumers(name)
    )


def _is_uneven(side: Side, node: Node) -> bool:
    along, shape = arguments.axes(side, node), side.info(node.input(0)).shape
    if not node.attribute("num_outputs") or not along or shape is None:
        return False
    size = shape[along[0]]
    return isinstance(size, int) and size % len(node.outputs) > 0


def _dropout(side: Side, node: Node) -> Hits:
    if any(arguments.listed(side, node, "training_mode") or ()):
        yield "Dropout/training"
    elif any(name and (side.consumers(name) or side.is_output(name)) for name in node.outputs[1:]):
        yield "Dropout/mask"


def _has_infinite_bound(side: Side, node: Node) -> bool:
    stated = (arguments.listed(side, node, name) or () for name in ("min", "max"))
    return any(math.isinf(bound) for bounds in stated for bound in bounds)


def _is_dynamic(side: Side, node: Node) -> bool:
    data = side.info(node.input(0))
    return data.shape is not None and data.static is None


def _is_general_scatter(side: Side, node: Node) -> bool:
    is_usual = _rank(side, node) in (None, 4) and node.attribute("axis", -2) in (2, -2)
    return not is_usual or node.attribute("mode") == "circular"


# The forms that one test tells, by their keys.
_TESTS: dict[str, Callable[[Side, Node], object]] = {
    "BatchNormalization/training": lambda _, node: node.attribute("training_mode") or any(node.outputs[1:]),
    "Clip/infinite": _has_infinite_bound,
    "Constant/integers": lambda _, node: attributes_of(node).keys() & {"value_int", "value_ints"},
    "CumSum/computed": lambda side, node: _is_computed(side, node, "axis"),
    "EyeLike/dynamic": _is_dynamic,
    "Gemm/axes": lambda side, node: {_rank(side, node), _rank(side, node, 1)} - {None, 2},
    "GlobalLpPool/order": lambda _, node: node.attribute("p", 2) != 2,
    "GroupNormalization/channels": lambda side, _: side.opset >= 21,
    "HammingWindow/coefficients": lambda side, _: side.opset >= 29,
    "LayerNormalization/outputs": lambda _, node: any(node.outputs[1:]),
    "LRN/size": lambda _, node: node.attribute("size", 1) % 2 == 0 or node.attribute("size", 1) > _LONGEST_LRN,
    "MatMul/vector": lambda side, node: _rank(side, node) == 1 and (_rank(side, node, 1) or 0) > 2,
    "OneHot/shape": lambda side, node: _reaches_a_shape(side, node.outputs[0]),
    "Shape/part": lambda _, node: node.attribute("start") or node.attribute("end") is not None,
    "Softmax/vector": lambda side, node: _rank(side, node) == 1,
    "SpaceToDepth/mode": lambda _, node: node.attribute("mode") == "CRD",
    "Split/uneven": _is_uneven,
    "TensorScatter/general": _is_general_scatter,
    "Trilu/upper": lambda _, node: "upper" not in attributes_of(node),
}
_TESTED = {key.partition("/")[0]: key for key in _TESTS}
_BY_OPERATOR: dict[str, Callable[[Side, Node], Hits]] = {
    **dict.fromkeys(operators.POOLS, _pool),
    **dict.fromkeys(operators.CONVOLUTIONS, _convolution),
    **dict.fromkeys(operators.REDUCTIONS, _reduction),
    **dict.fromkeys(operators.RECURRENT, _recurrent),
    "Attention": _attention,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "GridSample": _grid_sample,
    "If": _branches,
    "InstanceNormalization": _instance_normalization,
    "Pad": _pad,
    "Resize": _resize,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "STFT": _stft,
    "TopK": _top_k,
    "Unsqueeze": _squeeze,
}


def of_arguments(side: Side, node: Node) -> Hits:
    if node.op in _BY_OPERATOR:
        yield from _BY_OPERATOR[node.op](side, node)
    if node.op in _TESTED and _TESTS[_TESTED[node.op]](side, node):
        yield _TESTED[node.op]
    if node.op in operators.ALWAYS_READ and node.inputs[operators.ALWAYS_READ[node.op] :] == ("",):
        yield Hit("inputs/empty", f"TensorRT's {node.op} takes no empty name as its last input")
