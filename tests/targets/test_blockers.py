"""What has no exact repair is named with no TensorRT, and the real parser agrees."""

import re

import numpy as np
import onnx
import pytest
from building import needs_parser, parser_error
from onnx_text import parsed

from rewriter.graph.load import load
from rewriter.graph.sampling import assume
from rewriter.support.table import rows
from rewriter.targets import blockers
from rewriter.targets.catalog import judge_for

_SCALES = np.array([1, 1, 2, 2.0])


def _model(body, opset=19, inputs="float[1,4,8,8] x", **constants):
    model = parsed(f"({inputs}) => (float y) {{ {body} }}", opset, ir=10, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def _found(proto, release=None, target="tensorrt", shapes=None):
    model = load(proto)
    assume(model, shapes)
    return blockers.findings(model, judge_for(target, "fp16", release).target)


def _severities(proto, *releases, **settings):
    return [[each.severity for each in _found(proto, release, **settings)] for release in releases]


@needs_parser
@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        (_model("n = Det(x)  y = Relu(n)"), "operator", "no Det"),
        (_model("n, s, z = DynamicQuantizeLinear(x)  y = Relu(s)"), "quantization", "no DynamicQuantizeLinear"),
        (_model("n = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)  y = Relu(n)"), "attribute", "dilated"),
        (_model("n, i = MaxPool<kernel_shape=[2,2]>(x)  y = Cast<to=1>(i)"), "attribute", "indices"),
        (_model('n = Resize<mode="linear", antialias=1>(x, , s)  y = Relu(n)', s=_SCALES), "attribute", "antialias"),
        (_model("n = Slice(x, a, b)  y = Relu(n)", a=[0, 0], b=[1, 2]), "attribute", "needs its axes"),
        (_model('n = Conv(x, w, "")  y = Relu(n)', w=(4, 4, 1, 1)), "attribute", "empty name"),
        (_model("n = Conv(x, w)  y = Relu(n)", inputs="float[1,1,2,2,2,2] x", w=(1,) * 6), "attribute", "3 axes"),
        (_model("n = ReduceMax(x, a)  y = Relu(n)", inputs="float[4,4] x, int64[1] a"), "attribute", "are computed"),
        (_model('n = Resize<mode="cubic">(x, , s)  y = Relu(n)', s=[1, 2, 2, 2.0]), "attribute", "last 2 axes"),
        (_model("n = LpPool<kernel_shape=[2,2], p=3>(x)  y = Relu(n)"), "attribute", "p of 1 or 2"),
        (_model("n, m = LayerNormalization(x, g)  y = Add(n, m)", g=(8,)), "attribute", "no mean"),
        (_model("n = InstanceNormalization(x, g, g)  y = Relu(n)", 19, "float[2,4] x", g=(4,)), "attribute", "3 axes"),
        (_model('n = ScatterND<reduction="add">(x, i, x)  y = Relu(n)', i=[[0]]), "attribute", "a reduction"),
        (_model("n = STFT(x, h, w)  y = Relu(n)", 19, "float[1,64,1] x, float[8] w", h=4), "attribute", "stored"),
        (_model("n = DequantizeLinear(w, s)  y = Add(x, n)", w=np.uint8([1]), s=0.1), "quantization", "UINT8 weights"),
        (_model("n = Cast<to=2>(x)  y = Cast<to=1>(n)"), "type", "UINT8"),
        (_model("y = Cast<to=1>(n)", inputs="int16[4] n"), "type", "INT16"),
        (_model("n = Reshape(x, s)  y = ReduceSum<keepdims=0>(n)", s=[1] + [2] * 8), "size", "9 axes"),
        (_model("n = MaxPool<kernel_shape=[100003]>(x)  y = Relu(n)", inputs="float[1,1,t] x"), "size", "100,003"),
        (
            _model("y = DequantizeLinear(x, s, z)", inputs="int8[4] x", s=0.1, z=np.int8(3)),
            "quantization",
            "zero point",
        ),
    ],
)
def test_a_blocker_names_its_node_and_the_parser_refuses_it(model, code, words):
    for target in ("tensorrt", "tensorrt-rtx"):
        [finding] = _found(model, "10.16", target)
        assert (finding.code, finding.severity, finding.fixable) == (f"build-{code}", "error", False)
        assert finding.node == ("y" if words == "zero point" else "n") and words in finding.message
        assert finding.code in blockers.CODES
    assert parser_error(model)


@needs_parser
def test_the_parser_knows_none_of_the_operators_that_are_called_missing():
    missing = [key for key, row in rows().items() if "/" not in key and not (row.first or row.rtx)]
    assert len(missing) > 40
    for op in missing:
        model = _model("y = Relu(x)", opset=21)
        model.graph.node[0].op_type = op
        assert re.search("is not supported|Plugin not found|failed to load|q_num_heads", parser_error(model)), op


@needs_parser
def test_tensorrt_for_rtx_lacks_an_operator_that_classic_tensorrt_has():
    model = _model("n = NonZero(x)  y = Cast<to=1>(n)")
    assert [each.message for each in _found(model, target="tensorrt-rtx")] == ["TensorRT for RTX has no NonZero"]
    assert parser_error(model) and not _found(model)


def test_the_release_decides():
    assert _severities(_model("y = Hardmax(x)"), "8.6", "10.3", None) == [["error"], [], []]
    assert _severities(_model("y = DFT(x)", inputs="float[1,8,1] x"), "10.3", "11.2", None) == [["error"], [], ["note"]]
    text = """y = If(c) <then_branch = a () => (t) { t = Concat<axis=1>(x, x) },
        else_branch = b () => (u) { u = Relu(x) }>"""
    assert _severities(_model(text, inputs="float[1,4] x, bool c"), "10.3", "10.11") == [["error"], []]


def test_a_tensor_of_2_to_the_31_elements_needs_10_10():
    large = _model("y = Concat<axis=0>(x, x)", inputs="float[1024,1024,1024] x")
    assert _severities(large, "10.9", "10.10", None) == [["error"], [], ["note"]]
    assert "2,147,483,648" in _found(large, "10.9")[0].message
    dynamic = _model("y = Concat<axis=0>(x, x)", inputs="float[n,1024,1024] x")
    assert _severities(dynamic, "10.9", shapes={"x": (1024, 1024, 1024)}) == [["note"]]
    assert _severities(dynamic, "10.9", shapes={"x": (1023, 1024, 1024)}) == [[]]


def test_a_top_k_above_the_builders_limit():
    text, inputs = "y, i = TopK(x, k)", "float[9000] x"
    assert [_severities(_model(text, inputs=inputs, k=[k]), None) for k in (3840, 3841)] == [[[]], [["error"]]]


def test_nodes_with_one_reason_share_a_finding_and_a_plugin_is_a_note():
    model = _model("a = mine.Warp(x)  b = mine.Warp(a)  y = mine.Warp(b)")
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    [finding] = _found(model)
    assert (finding.code, finding.severity, finding.node) == ("build-plugin", "note", "a")
    assert finding.message.endswith("likewise 'b', 'y'")
