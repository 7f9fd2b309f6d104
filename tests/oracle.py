"""Applies passes, and judges the result on ONNX Runtime alone, with no help from the product's verifier."""

from __future__ import annotations

import functools
import os
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rewriter.api.settings import Settings
from rewriter.engine import choosers, discovery, driver
from rewriter.engine.site import Decision
from rewriter.graph.load import load
from rewriter.graph.sampling import assume
from rewriter.graph.save import to_proto

os.environ.setdefault("ALLOW_RELEASED_ONNX_OPSET_ONLY", "0")
import onnxruntime

ALL_PASSES = tuple(discovery.select())
TOLERANCE = 1e-4  # of an output's largest value
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_KEEP_THEIR_CONSTANTS = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")
_select = functools.cache(discovery.select)


def rewrite(model, *passes, choose=choosers.by_force, **settings):
    """The rewritten model, and the driver's outcome."""
    work, chosen = load(model), Settings(**settings)
    assume(work, None)
    outcome = driver.run(work, _select(passes), chosen.context(chosen.judge()), choose)
    return to_proto(work), outcome


def forced(model, *passes, **settings):
    return rewrite(model, *passes, **settings)[0]


def refusals(model, *passes, **settings):
    return {remark.code for remark in rewrite(model, *passes, **settings)[1].remarks if remark.kind == "refused"}


def every_candidate(model, name, **settings):
    """For each legal candidate of each site: its parameters, and the model with it alone applied."""
    offered = []
    rewrite(model, name, choose=lambda s: offered.extend((s.id, c.params) for c, _ in s.drafts()), **settings)
    for place, params in (each for i, each in enumerate(offered) if each not in offered[:i]):
        pending = [place]

        def choose(site, params=params, pending=pending):
            candidate = next((each for each in site.candidates if each.params == params), None)
            if site.id not in pending or candidate is None:
                return None
            pending.clear()
            return Decision("chosen", "chosen", candidate, site.draft(candidate))

        yield params, forced(model, name, choose=choose, **settings)


def bodies(model):
    pending = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        pending += [a.g for node in body.node for a in node.attribute if a.HasField("g")]


def nodes(model, *ops):
    return [node for body in bodies(model) for node in body.node if not ops or node.op_type in ops]


def counts(model):
    return Counter(node.op_type for node in nodes(model))


def attribute(node, name, default=None):
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def stored(model):
    """The initializers and Constant nodes of all scopes, as arrays."""
    tensors = {t.name: t for body in bodies(model) for t in getattr(body, "initializer", ())}
    tensors |= {node.output[0]: attribute(node, "value") for node in nodes(model, "Constant")}
    return {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


def weight_shapes(model):
    """Of the convolutions whose weights are stored."""
    arrays = stored(model)
    return [arrays[node.input[1]].shape for node in nodes(model, "Conv", "ConvTranspose")]


OLD_RUNTIME = onnxruntime.__version__.startswith("1.23.")  # the oldest that we support


def miscounts_padding(model):
    """Whether that release gets one of the model's average pools wrong."""
    pools = [node for node in nodes(model, "AveragePool") if attribute(node, "count_include_pad", 0)]
    is_uneven = any(len(set(attribute(node, "pads", []))) > 1 for node in pools)
    return OLD_RUNTIME and model.opset_import[0].version >= 19 and is_uneven


def in_fp32(model):
    """Rewrites only move weights, so half-precision models can be held to the tolerance of FP32."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.ir_version = min(copy.ir_version, 10)
    for owner in (copy, *copy.functions):  # ONNX Runtime lags behind ONNX
        owner.opset_import[0].version = min(owner.opset_import[0].version, 22 if OLD_RUNTIME else 23)
    for body in bodies(copy):
        attributes = [a for node in body.node for a in node.attribute]
        for tensor in (*getattr(body, "initializer", ()), *(a.t for a in attributes if a.HasField("t"))):
            if tensor.data_type in _HALVES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for each in attributes:
            if each.name == "to" and each.i in _HALVES:
                each.i = TensorProto.FLOAT
        for value in (*body.input, *body.output, *body.value_info) if isinstance(body, onnx.GraphProto) else ():
            if value.type.tensor_type.elem_type in _HALVES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    return copy


def _round_results(body, floats, data):
    """`data` is the tensors that depend on the values of an input."""
    made = []
    for node in body.node:
        inner = [a.g for a in node.attribute if a.HasField("g")]
        for each in inner:
            _round_results(each, floats, data)
        if node.op_type == "Shape" or (data.isdisjoint(node.input) and not inner):
            made.append(node)
            continue
        data.update(filter(None, node.output))
        for place, name in enumerate(node.input):
            if name in floats and name not in data and node.op_type not in _KEEP_THEIR_CONSTANTS:
                node.input[place] = f"{node.output[0]}:{place}"
                made += _rounding(name, node.input[place])
        made.append(node)
        for place, name in enumerate(node.output):
            if name in floats:
                node.output[place] = f"{name}:exact"
                made += _rounding(node.output[place], name)
    made = [onnx.NodeProto.FromString(node.SerializeToString()) for node in made]
    del body.node[:]
    body.node.extend(made)


def _rounding(source, result):
    narrow = helper.make_node("Cast", [source], [f"{result}:half"], to=TensorProto.FLOAT16)
    return [narrow, helper.make_node("Cast", narrow.output, [result], to=TensorProto.FLOAT)]


def in_true_fp16(model):
    """An FP32 model that rounds each weight and each result to FP16. ONNX Runtime would not, even in an FP16 model."""
    copy = in_fp32(model)
    floats = {name for name, array in stored(copy).items() if array.dtype == np.float32}
    for body in bodies(onnx.shape_inference.infer_shapes(copy)):
        values = (*body.value_info, *body.output)
        floats.update(value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT)
    _round_results(copy.graph, floats, {value.name for value in copy.graph.input})
    return copy


def fp16_errors(reference, model, feeds):
    """For each feed, the relative L2 error of each output of `model` in true FP16, where the reference is finite."""
    feeds = [{n: v.astype("f2").astype("f") if v.dtype == np.float32 else v for n, v in f.items()} for f in feeds]

    def error(a, b):
        a, b = a[np.isfinite(a)].astype(np.float64), b[np.isfinite(a)]
        return np.nan_to_num(np.linalg.norm(b - a) / max(np.linalg.norm(a), 1e-6), nan=np.inf, posinf=np.inf)

    runs = zip(run(reference, feeds), run(model, feeds, in_true_fp16), strict=True)
    return np.array([list(map(error, *pair)) for pair in runs])


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_mem_reuse = False  # it is planned from inferred shapes, which a pool with ceil_mode may not have
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def _is_same_and_dilated(node):
    same = node.op_type == "Conv" and attribute(node, "auto_pad", b"").startswith(b"SAME")
    return same and max(attribute(node, "dilations", [1])) > 1


def _with_pads_spelled_out(model, feed):
    """ONNX Runtime refuses SAME padding with dilation, so work the pads out as the specification does."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for place, node in enumerate(model.graph.node):
        if _is_same_and_dilated(node):
            head = onnx.ModelProto.FromString(model.SerializeToString())
            del head.graph.node[place:], head.graph.output[:]
            head.graph.node.extend(helper.make_node("Shape", [node.input[i]], [f"shape:{i}"]) for i in (0, 1))
            head.graph.output.extend(onnx.ValueInfoProto(name=f"shape:{i}") for i in (0, 1))
            lengths, kernel = (shape[2:] for shape in _session(head).run(None, feed))
            strides = np.array(attribute(node, "strides", 1))
            reach = (-(-lengths // strides) - 1) * strides + (kernel - 1) * np.array(attribute(node, "dilations")) + 1
            total = np.maximum(reach - lengths, 0)
            begin = total // 2 if attribute(node, "auto_pad") == b"SAME_UPPER" else total - total // 2
            node.attribute.remove(next(a for a in node.attribute if a.name == "auto_pad"))
            node.attribute.append(helper.make_attribute("pads", [*begin.tolist(), *(total - begin).tolist()]))
    return model


def run(model, feeds, form=in_fp32):
    """The outputs for each feed."""
    model = form(model)
    if any(map(_is_same_and_dilated, model.graph.node)):
        return [_session(_with_pads_spelled_out(model, feed)).run(None, feed) for feed in feeds]
    session = _session(model)
    return [session.run(None, feed) for feed in feeds]


def difference(expected, actual):
    """The largest error of one run's outputs, each relative to its largest value. What is finite must stay so."""
    worst = 0.0
    for a, b in zip(expected, actual, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.float64), b.astype(np.float64)
        a, b = a[np.isfinite(a)], b[np.isfinite(a)]
        worst = max(worst, np.nan_to_num(abs(a - b).max(initial=0) / abs(a).max(initial=0.01), nan=np.inf))
    return worst


def assert_well_formed(before, after):
    onnx.checker.check_model(after, full_check=True)
    assert after.graph.input == before.graph.input
    assert after.graph.output == before.graph.output
    assert (after.ir_version, after.opset_import) == (before.ir_version, before.opset_import)


def assert_equivalent(before, after, feeds):
    assert_well_formed(before, after)
    for expected, actual in zip(run(before, feeds), run(after, feeds), strict=True):
        assert all(np.isfinite(value).all() for value in expected)
        assert difference(expected, actual) <= TOLERANCE


def checked(net, outputs, *passes, **settings):
    """Force the passes on a net, and return the result once it is shown to differ in form and not in value."""
    before = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    after = forced(before, *passes, **settings)
    assert after != before
    assert_equivalent(before, after, net.feeds())
    return after
