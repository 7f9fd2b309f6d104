"""An If with a constant condition, and a sequence with constant positions, become plain nodes."""

import numpy as np
import oracle
import pytest
from building import needs_parser, noise, parser_error
from onnx_text import parsed

import rewriter

pytestmark = needs_parser


def _rewritten(before, name, feeds, **settings):
    after = rewriter.optimize(before, passes=[name], **settings).model
    oracle.assert_equivalent(before, after, feeds)
    assert parser_error(after) is None
    return after


def _codes(model, **settings):
    remarks = rewriter.optimize(model, verify=False, **settings).report.to_dict()["remarks"]
    return [remark["code"] for remark in remarks if remark["pass"] == "inline-if"]


def _squeeze(channels):
    text = f"""(float[n,{channels},h,w] x) => (float[n,h,w] y) {{ s = Shape(x)  d = Gather(s, one)  e = Equal(d, one)
        y = If(e) <then_branch = a () => (t) {{ t = Squeeze(x, one) }},
            else_branch = b () => (u) {{ u = Identity(x) }}> }}"""
    return parsed(text, one=[1])


def test_the_if_that_pytorch_writes_for_squeeze():
    before = _squeeze(1)
    assert oracle.counts(_rewritten(before, "inline-if", noise(before, n=2, h=3, w=4))) == {"Squeeze": 1}
    assert _codes(before) == ["required"]
    assert _codes(before, target="tensorrt-rtx") == ["neutral"]


def test_a_condition_on_a_dynamic_size_needs_static():
    assert _codes(_squeeze("c")) == []
    after = rewriter.optimize(_squeeze("c"), static=True, shapes={"x": (1, 1, 4, 4)}).model
    assert oracle.counts(after) == {"Squeeze": 1}


def test_nested_branches_constants_and_names_that_another_branch_uses():
    text = """(float[2,3] x, float[1] k) => (float[2,3] y, float[2,3] z, float[2,3] v) { open = Greater(k, zero)
        y, z = If(no) <then_branch = a () => (p, q) { p = Neg(x)  q = Abs(x) },
            else_branch = b () => (m, o) <float[3] bias = {1, 2, 3}> { t = Add(x, bias)  m = Relu(t)
                o = If(open) <then_branch = c () => (r) { r = Mul(m, bias) }, else_branch = d () => (r) {
                    r = If(no) <then_branch = e () => (i) { i = Neg(m) },
                        else_branch = f () => (i) { i = Exp(m) }> }> }>
        v = If(open) <then_branch = g () => (t) { t = Sin(y) }, else_branch = h () => (t) { t = Cos(z) }> }"""
    before = parsed(text, no=np.array(False), zero=[0.0])
    feeds = [noise(before)[0] | {"k": np.array([k], np.float32)} for k in (-1, 1)]
    counts = oracle.counts(_rewritten(before, "inline-if", feeds))
    assert counts["If"] == 2 and not counts["Neg"]


def test_other_passes_then_work_across_the_branch():
    text = """(float[1,8,9,9] x) => (float[1,8,9,9] y) { p = Pad(x, pads)
        y = If(yes) <then_branch = a () => (t) { t = Conv(p, w) }, else_branch = b () => (u) { u = Identity(x) }> }"""
    before = parsed(text, yes=np.array(True), pads=[0, 0, 1, 1, 0, 0, 1, 1], w=(8, 8, 3, 3))
    assert oracle.counts(rewriter.optimize(before, passes=["inline-if", "fold-pad"], force=True).model) == {"Conv": 1}


@pytest.mark.parametrize(
    ("maker", "reader", "result"),
    [
        ("SplitToSequence<axis=1>(x, two)", "SequenceAt(s, last)", "n,1,4"),
        ("SplitToSequence<axis=-2>(x, lengths)", "SequenceAt(s, first)", "n,2,4"),
        ("SplitToSequence<axis=2, keepdims=0>(x)", "ConcatFromSequence<axis=0, new_axis=1>(s)", "4,n,5"),
        ("SequenceConstruct(x, x)", "ConcatFromSequence<axis=-1>(s)", "n,5,8"),
        ("SequenceConstruct(x, x)", "SequenceAt(s, last)", "n,5,4"),
    ],
)
def test_a_sequence_is_unpacked(maker, reader, result):
    text = f"(float[n,5,4] x) => (float[{result}] y) {{ s = {maker}  r = {reader}  y = Relu(r) }}"
    before = parsed(text, two=np.int64(2), lengths=[2, 3], first=np.int64(0), last=np.int64(-1))
    assert parser_error(before)
    after = _rewritten(before, "unpack-sequences", noise(before, n=3))
    assert not any("Sequence" in op for op in oracle.counts(after))


def test_a_ragged_sequence_that_is_read_at_a_varying_position_stays():
    text = "(float[5,4] x, int64 i) => (float[?,4] y) { s = SplitToSequence(x, lengths)  y = SequenceAt(s, i) }"
    assert oracle.refusals(parsed(text, lengths=[2, 3]), "unpack-sequences") == {"dynamic-sequence"}
