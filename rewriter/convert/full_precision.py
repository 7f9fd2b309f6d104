"""Decides which steps of a model stay in FP32, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import Enum

from onnx import TensorProto

from rewriter.convert import magnitudes
from rewriter.convert.exact_integers import integer_arithmetic
from rewriter.convert.flow import MOVES, Flow, Step, Steps, data_of, downstream, outputs_of, upstream
from rewriter.convert.front_ends import front_ends
from rewriter.graph import operators
from rewriter.graph.node import Node, proto_of
from rewriter.graph.operators import RECURRENT
from rewriter.support.types import lacks

KEPT_KEY = "trt_rewriter.kept_in_fp32"  # in a node's metadata, so that a second conversion leaves the node alone
_ALIGNMENT = 8  # channels
# What TensorRT fuses into a quantized layer ahead of the next quantizer.
_EPILOGUE = MOVES | operators.POOLS | operators.GLOBAL_POOLS | operators.where(lambda operator: operator.is_epilogue)


class Reason(Enum):
    """Each value completes "kept in FP32, as ..."."""

    ASKED = "--keep-fp32 says so"
    ERROR = "they make the error too large in FP16"
    DIGITS = "BF16 has too few digits for their sums and squares"
    EARLIER = "an earlier conversion did"
    FRONT_END = "a spectrogram or a square of the input would overflow FP16"
    NORM = "the squares in a spelled-out norm would overflow FP16"
    INTEGERS = "they compute sizes, indices or positions"
    CONSTANT = "a constant would overflow or underflow FP16"
    MASK = "FP16 would lose the scores that a mask is added to"
    RATIO = "a sum or an exponential could overflow FP16 before it is divided"
    OPERATOR = "their operators are not fit for FP16"
    QUANTIZED = "a cast would part a quantizer from the layer that TensorRT fuses it with"
    RECURRENCE = "TensorRT needs a layer between a cast and a recurrent one in FP32"
    BRANCH = "TensorRT may not build an FP16 convolution with unaligned channels ahead of an If"
    MEASURED = "their values would overflow or underflow FP16"
    BRIGHT = "their values would overflow FP16 on pixels from 0 to 255"
    OFFSET = "FP16 blurs small differences between pixels"
    ROUNDED = "a rounding or a comparison behind them would tip"
    SUBGRAPH = "the error was too large with subgraphs in FP16"

    def of(self, half: str) -> str:
        """For the type "fp16" or "bf16"."""
        return self.value.replace("FP16", half.upper())


Kept = dict[Step, Reason]


def also(kept: Mapping[Step, Reason], steps: Iterable[Step], reason: Reason) -> Kept:
    """With these steps too. One that is kept already keeps its reason."""
    return {**kept, **{step: reason for step in steps if step.can_narrow and step not in kept}}


def is_marked_as_kept(node: Node) -> bool:
    """Whether a conversion has left it in FP32."""
    return any(each.key == KEPT_KEY for each in proto_of(node).metadata_props)


def _is_unsuited(step: Step, narrow: int) -> bool:
    """TensorRT builds no TensorScatter behind a cast, and no recurrent layer with lengths in FP16."""
    has_lengths = step.op in RECURRENT and step.input(4) is not None
    return operators.describe(step.op).needs_fp32 or lacks(step.op, narrow) or step.op == "TensorScatter" or has_lengths


def _unaligned_convolutions_ahead_of_branches(flow: Flow) -> list[Step]:
    """In FP16, TensorRT for RTX 1.6 fails or crashes on many whose channels it would have to pad."""
    ahead = upstream(data_of(step for step in flow.steps if step.node.op == "If"), lambda step: True)
    found = []
    for step in ahead:
        if step.op in operators.CONVOLUTIONS and step.data and (weights := step.data[1].info.static):
            is_depthwise = step.node.attribute("group", 1) == weights[0] > 1
            if any(size % _ALIGNMENT for size in weights[: 1 if is_depthwise else 2]):
                found.append(step)
    return found


def by_structure(flow: Flow, is_asked: Callable[[Node], bool] = lambda node: False) -> Kept:
    """What must stay in FP32 as far as the user, the graph and its constants tell. BF16 has the range of FP32."""
    norms, ratios = magnitudes.norms(flow), list(magnitudes.ratios(flow))
    marked = [step for step in flow.steps if is_marked_as_kept(step.node)]
    kept = also({}, marked, Reason.EARLIER)
    kept = also(kept, (step for step in flow.steps if is_asked(step.node)), Reason.ASKED)
    if flow.narrow == TensorProto.BFLOAT16:
        kept = also(kept, [*front_ends(flow, norms), *norms, *ratios], Reason.DIGITS)
    else:
        kept = also(kept, front_ends(flow, norms), Reason.FRONT_END)
        kept = also(kept, norms, Reason.NORM)
        kept = also(kept, magnitudes.around_huge_constants(flow), Reason.CONSTANT)
        kept = also(kept, magnitudes.around_tiny_constants(flow), Reason.CONSTANT)
    kept = also(kept, magnitudes.masked_softmaxes(flow), Reason.MASK)
    kept = also(kept, integer_arithmetic(flow), Reason.INTEGERS)
    kept = also(kept, ratios, Reason.RATIO)
    kept = also(kept, (step for step in flow.steps if _is_unsuited(step, flow.narrow)), Reason.OPERATOR)
    kept = also(kept, _unaligned_convolutions_ahead_of_branches(flow), Reason.BRANCH)
    return completed(flow, kept)


def quantized_layers(flow: Flow) -> Steps:
    """The quantizers of activations, the steps that TensorRT fuses them with, and those steps' quantized weights."""
    own = [step for step in flow.steps if step.op in operators.QUANTIZERS and not step.outputs[0].is_fixed]
    readers = downstream(outputs_of(own), lambda step: True, lambda step, _: step.op not in MOVES)
    behind = downstream(outputs_of(readers), lambda step: step.op in _EPILOGUE)
    activations = downstream(outputs_of(readers), lambda step: step.op in ("Relu", "Clip"))
    weights = upstream(data_of(readers), lambda step: step.op in MOVES | operators.QUANTIZERS)
    sources = (each.maker for step in weights for each in step.inputs[:1] if each and each.maker)
    quantizers = [step for step in (*weights, *sources) if step.op in operators.QUANTIZERS]
    return dict.fromkeys([*own, *quantizers]) | readers | activations | upstream(data_of(own), behind.__contains__)


def _has_exact_scales(step: Step) -> bool:
    scale = step.input(1) if step.op in operators.QUANTIZERS else None
    values = scale.constant() if scale else None
    return values is None or bool((abs(values) >= magnitudes.SMALLEST).all())


def completed(flow: Flow, kept: Kept) -> Kept:
    """With the steps that TensorRT needs in the same type as those that are kept."""
    return _with_quantized_layers(flow, _with_layers_ahead_of_recurrences(kept))


def _with_layers_ahead_of_recurrences(kept: Kept) -> Kept:
    """TensorRT for RTX 1.6 builds no recurrent layer straight behind a cast to FP32, so another one comes between."""
    sequences = [step.data[0] for step in kept if step.op in RECURRENT]
    ahead = upstream(sequences, lambda step: not step.is_layer or step.op in RECURRENT)
    layers = [tensor.maker for tensor in (*sequences, *data_of(ahead)) if tensor.maker]
    return also(kept, [*ahead, *layers], Reason.RECURRENCE)


def _with_quantized_layers(flow: Flow, kept: Kept) -> Kept:
    """Quantized layers and their quantizers have one type, which is FP32 if one of them needs that."""
    steps = [step for step in quantized_layers(flow) if step.op not in MOVES]
    is_barred = any(not step.can_narrow for step in steps if step.op in operators.QUANTIZERS)
    is_barred |= flow.narrow == TensorProto.BFLOAT16  # it would round the scales to 8 bits
    if is_barred or not kept.keys().isdisjoint(steps) or not all(map(_has_exact_scales, steps)):
        return also(kept, steps, Reason.QUANTIZED)
    return kept
