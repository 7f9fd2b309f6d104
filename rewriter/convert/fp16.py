"""The lossy conversion to FP16 or BF16."""

from __future__ import annotations

from onnx import GraphProto, ModelProto, TensorProto, checker, inliner

from rewriter.convert.few_casts import narrow_steps
from rewriter.convert.flow import Flow, Step
from rewriter.convert.full_precision import Kept, by_structure
from rewriter.convert.narrowing import narrowed
from rewriter.convert.signatures import signature
from rewriter.errors import restated
from rewriter.graph import opsets
from rewriter.graph.load import load
from rewriter.graph.serialize import copy_of, header, refill


def _inlined(proto: ModelProto) -> ModelProto:
    """Each call of a function may need other types. The weights stay out of it, as they may exceed 2 GB."""
    graph = proto.graph
    light = GraphProto(
        node=graph.node,
        input=graph.input,
        output=graph.output,
        value_info=graph.value_info,
        initializer=[header(tensor.name, tensor) for tensor in graph.initializer],
    )
    bare = ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, functions=proto.functions, graph=light
    )
    with restated((RuntimeError, checker.ValidationError), "the conversion cannot inline the model's functions"):
        flat = inliner.inline_local_functions(bare)
    copy = copy_of(proto)
    refill(copy.graph.node, flat.graph.node)
    refill(copy.graph.value_info, flat.graph.value_info)
    refill(copy.functions, flat.functions)
    refill(copy.opset_import, flat.opset_import)
    return copy


def _first_opset(step: Step, opset: int, narrow: int) -> int:
    """The opset from which a step that cannot become narrow in this one can; this one, if there is none."""
    if step.can_narrow or not any(tensor.dtype == TensorProto.FLOAT for tensor in step.outputs) or not step.op:
        return opset
    later = ((each, signature(step.node, each, narrow)) for each in range(opset + 1, opsets.NEWEST_RAISED + 1))
    return next((each for each, found in later if found and found.outputs[0] in found.narrowable), opset)


def flow_of(proto: ModelProto, narrow: int = TensorProto.FLOAT16) -> Flow:
    """For BF16, in the oldest opset in which all of the model's operators that ever take it do."""
    flow = Flow(load(_inlined(proto) if proto.functions else proto), narrow)
    opset = flow.model.graph.opset
    if narrow != TensorProto.BFLOAT16:
        return flow
    needed = max([opsets.FIRST_WITH_BF16, *(_first_opset(step, opset, narrow) for step in flow.steps)])
    return flow if needed <= opset else Flow(load(opsets.raised(flow.model, needed).proto), narrow)


def converted(flow: Flow, kept: Kept) -> ModelProto | None:
    """The model in the narrow type but for the kept steps; None if that leaves nothing to convert."""
    steps = narrow_steps(flow, kept)
    return narrowed(flow, steps, kept) if steps else None


def to_fp16(proto: ModelProto) -> ModelProto:
    """A copy that computes in FP16 and keeps its inputs and outputs. A model with nothing to convert is not copied."""
    flow = flow_of(proto)
    return converted(flow, by_structure(flow)) or proto
