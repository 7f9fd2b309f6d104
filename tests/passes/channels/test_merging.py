"""merge-siblings and cancel-relayouts."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper, parser

import rewriter


def model_of(text, **weights):
    model = parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g ' + text)
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.standard_normal(value, np.float32) if isinstance(value, tuple) else np.array(value, np.int64)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def ops_after(model, *passes):
    """`optimize` raises unless the result is equivalent."""
    return [node.op_type for node in rewriter.optimize(model, passes=passes, force=True).model.graph.node]


def test_siblings_merge_whether_or_not_each_has_a_bias():
    text = """(float[n,3,l] x) => (float[n,4,?] a, float[n,5,?] b, float[n,4,?] c) {
        a = Conv<strides=[2], pads=[1,0]>(x, u)
        b = Conv<strides=[2], pads=[1,0]>(x, v, bias)
        c = Conv<strides=[2], pads=[0,1]>(x, u) }"""
    model = model_of(text, u=(4, 3, 3), v=(5, 3, 3), bias=(5,))
    assert ops_after(model, "merge-siblings") == ["Conv", "Slice", "Slice", "Conv"]


@pytest.mark.parametrize("length", ["12", "l"])
def test_a_pixel_shuffle_and_a_fold_cancel(length):
    text = f"""(float[n,64,{length}] x) => (float[n,16,?] y) {{
        t = ConvTranspose<strides=[4], pads=[2,2]>(x, u)
        y = Conv<pads=[1,1]>(t, v) }}"""
    model = model_of(text, u=(64, 16, 8), v=(16, 16, 3))
    passes = ("deconv-to-conv", "fold-width", "cancel-relayouts")
    assert ops_after(model, *passes).count("Transpose") == 1


@given(st.permutations(range(3)), st.permutations(range(3)), st.sampled_from(list(itertools.permutations((2, 3, 4)))))
def test_transposes_cancel_only_if_no_element_moves(first, second, middle):
    start = np.arange(24).reshape(2, 3, 4)
    end = start.transpose(first).reshape(middle).transpose(second)
    text = f"""(float[2,3,4] x) => (float{list(end.shape)} y) {{
        a = Transpose<perm={first}>(x)
        b = Reshape(a, shape)
        y = Transpose<perm={second}>(b) }}"""
    cancelled = "Transpose" not in ops_after(model_of(text, shape=list(middle)), "cancel-relayouts")
    assert cancelled == np.array_equal(end.ravel(), start.ravel())
