"""The forms that TensorRT 8.5 refuses or misreads though later releases take them. docs/building.md has the sources."""

import oracle
from onnx import TensorProto

from rewriter.graph import operators
from rewriter.graph.load import load
from rewriter.pass_api import Target
from rewriter.targets import blockers

# The inputs that must be stored in the file. That parser computes nothing ahead, not even an Identity.
_STORED_INPUTS = {
    **dict.fromkeys(operators.REDUCTIONS | {"CumSum", "OneHot", "Squeeze", "TopK", "Unsqueeze"}, (1,)),
    **dict.fromkeys(("InstanceNormalization", *operators.QUANTIZERS), (1, 2)),
    "Pad": (3,),
    "Slice": (3,),
}
_UNREAD_ATTRIBUTES = ("noop_with_empty_axes", "num_outputs", "select_last_index", "block_size", "output_dtype")
_RANKS = {
    **dict.fromkeys((*operators.CONVOLUTIONS, "InstanceNormalization"), (3, 4, 5)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), (4,)),
    "Gemm": (2,),
}


def _is_stored(scope, name):
    return not name or name in scope.owner(name).initializers or scope.owner(name).stored(name) is not None


def _convolution(scope, node):
    for name in node.inputs[1:]:
        source = scope.definition(name)
        if not name:
            yield "an empty bias input"
        elif not _is_stored(scope, name) and not (source and source.op == "DequantizeLinear"):
            yield "computed weights"
    conv = scope.convolution(node)
    if conv and conv.taps >= 100_000:
        yield "a kernel of 100,000 elements"


def _faults(scope, node):
    if not all(_is_stored(scope, node.input(index)) for index in _STORED_INPUTS.get(node.op, ())):
        yield "a computed input that must be stored"
    yield from (f"the attribute {name}" for name in _UNREAD_ATTRIBUTES if node.attribute(name))
    if node.op in _RANKS and scope.info(node.input(0)).rank not in (None, *_RANKS[node.op]):
        yield "another rank"
    if node.op in operators.CONVOLUTIONS:
        yield from _convolution(scope, node)
    if node.op in operators.QUANTIZERS and not node.input(2):
        yield "no zero point"
    if node.op == "Shape" and (node.attribute("start") or node.attribute("end") is not None):
        yield "start or end"
    if node.op == "Squeeze" and not node.input(1) and not node.attribute("axes"):
        yield "no axes"
    if node.op == "Resize" and node.attribute("axes"):
        yield "axes"
    if node.op == "Constant" and (node.attribute("value_int") is not None or node.attribute("value_ints")):
        yield "integers that are read as floats"
    if node.op in ("MatMul", "Pow") and scope.info(node.input(0)).dtype in (TensorProto.INT32, TensorProto.INT64):
        yield "integers"


def refused_forms(proto):
    """Each kind of form once. Conv and ConvTranspose count as one operator, as rewrites turn one into the other."""
    model = load(proto)
    found = {each.message.split(";")[0] for each in blockers.findings(model, Target("tensorrt", "tf32", {}, (8, 5)))}
    for scope in model.scopes():
        for node in scope.nodes:
            op = "Conv" if node.op in operators.CONVOLUTIONS else node.op
            found.update(f"{op}: {fault}" for fault in _faults(scope, node))
    return found


def brought_in(before, *passes, **settings):
    """The refused forms that forcing the passes adds to a model."""
    after, outcome = oracle.rewrite(before, *passes, tensorrt_version="8.5", **settings)
    return (refused_forms(after) - refused_forms(before)) if outcome.steps else set(), outcome.steps
