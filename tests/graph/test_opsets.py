"""A model that is raised to a later opset is valid there, and computes the same."""

import numpy as np
import onnx
import oracle
import pytest
from building import noise
from onnx_text import parsed

from rewriter.graph import opsets
from rewriter.graph.load import load


@pytest.mark.parametrize("target", [13, 17, 22])
@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)", {}),
        (9, "y, i = TopK<k=2>(x)", {}),
        (9, 'y = Upsample<mode="linear">(x, s)', {"s": [1, 1, 2, 1.5]}),
        (9, "y = Scatter(x, i, u)", {"i": [[[[1]]]], "u": (1, 1, 1, 1)}),
        (10, "y = Resize(x, s)", {"s": [1, 1, 1.5, 2.5]}),
        (10, "y = Resize(x, s)", {"s": [1, 1, 0.7, 0.6]}),
        (10, "c = Clip<max=0.5>(x)  y = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(c)", {}),
        (10, "d = Dropout<ratio=0.3>(x)  y = RoiAlign<sampling_ratio=2>(d, r, b)", {"r": [[0.5, 1, 4, 3]], "b": [1]}),
        (11, "s = Softmax(x)  l = LogSoftmax<axis=3>(s)  y = Hardmax<axis=2>(l)", {}),
        (11, "u = Unsqueeze<axes=[0]>(x)  s = Squeeze<axes=[0]>(u)  y = ReduceSum<axes=[1]>(s)", {}),
        (11, "a, b = Split<axis=1, split=[1,3]>(x)  c, y = Split<axis=3>(b)", {}),
        (12, "m = ReduceMean<axes=[1]>(x)  y = ReduceMax(m)", {}),
        (16, 'y = GridSample<mode="bicubic">(x, g)', {"g": (2, 3, 3, 2)}),
        (17, "u = Unsqueeze(x, a)  d = DFT<axis=2>(u)  y = ReduceL2<axes=[4], keepdims=0>(d)", {"a": [4]}),
        (
            11,
            "y = If(c) <then_branch = a () => (p) { p = Softmax(x) }, else_branch = b () => (q) { q = Neg(x) }>",
            {"c": True},
        ),
    ],
)
def test_each_operator_that_changed_its_form(opset, body, constants, target):
    before = parsed(f"(float[2,4,5,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **constants)
    before.graph.node[0].metadata_props.add(key="kept", value="yes")
    after = opsets.raised(load(before), max(target, opset)).proto
    onnx.checker.check_model(after, full_check=True)
    assert any(node.metadata_props for node in after.graph.node)
    if target == 22 and "RoiAlign" in body:  # ONNX Runtime has no kernel, and the operator only gained BF16 there
        after.opset_import[0].version = 21
    np.testing.assert_allclose(oracle.run(after, noise(before)), oracle.run(before, noise(before)), atol=1e-5)


def test_weights_of_ir_version_3_stay_constant():
    before = parsed("(float[2,4] x, float[4] w) => (float[2,4] y) { y = Mul(x, w) }", 9, ir=3, w=(4,))
    assert load(opsets.raised(load(before), 17).proto).graph.is_constant("w")
