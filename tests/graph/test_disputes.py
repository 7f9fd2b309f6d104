"""Nothing is decided that ONNX, ONNX Runtime and TensorRT disagree about, and nothing else is refused."""

import itertools

import numpy as np
import oracle
import pytest
from building import needs_parser, noise, parser_error
from onnx_text import parsed

import rewriter
from rewriter.graph.load import load
from rewriter.graph.sampling import assume
from rewriter.pass_api import Candidate, Pass


def _pool(length, kernel, stride, pad, opset=22):
    window = f"kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}], ceil_mode=1"
    return parsed(f"(float[1,1,{length}] x) => (float[1,1,?] y) {{ y = MaxPool<{window}>(x) }}", opset, ir=10)


def _deconv(attributes, kernel=3):
    text = f"(float[1,8,5,5] x) => (float[1,2,?,?] y) {{ y = ConvTranspose<strides=[2,2], {attributes}>(x, w) }}"
    return parsed(text, w=(8, 2, kernel, kernel))


@pytest.mark.parametrize("opset", [17, 22])
def test_a_pools_size_is_unknown_just_where_onnx_runtime_drops_a_window(opset):
    for length, kernel, stride, pad in itertools.product((6, 7), (2, 3), (1, 2, 3), (0, 1)):
        proto = _pool(length, kernel, stride, pad, opset)
        rounded_up = -(-(length + 2 * pad - kernel) // stride) + 1  # as TensorRT counts
        agreed = oracle.run(proto, noise(proto))[0][0].shape[2] == rounded_up
        model = load(proto)
        assume(model, None)
        assert model.graph.info("y").static == ((1, 1, rounded_up) if agreed else None)
        assert model.graph.sample("y") == (1, 1, rounded_up)


@needs_parser
@pytest.mark.parametrize("settings", [{}, {"force": True}, {"target": "orin-dla"}])
def test_the_layers_behind_such_a_pool_still_parse(settings):
    text = """(float[1,4,31,31] x) => (float[1,4,H,W] y) {
        p = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        d = Conv<pads=[2,2,2,2]>(p, u)  e = Relu(d)  y = Conv<pads=[2,2,2,2]>(e, v) }"""
    before = parsed(text, 22, ir=10, u=(4, 4, 5, 5), v=(4, 4, 5, 5))
    after = rewriter.optimize(before, verify=False, **settings).model
    assert parser_error(after) is None
    oracle.assert_equivalent(before, after, noise(before))


@pytest.mark.parametrize(
    ("attributes", "kernel", "agreed"),
    [
        ("output_shape=[10,10]", 3, False),
        ("output_shape=[10,10]", 4, True),
        ("output_shape=[10,10], output_padding=[1,1]", 3, True),
        ('output_shape=[10,10], auto_pad="SAME_UPPER"', 3, True),
        ('output_shape=[11,11], auto_pad="SAME_UPPER"', 3, False),
        ('output_shape=[10,10], auto_pad="VALID"', 4, False),
        ('output_padding=[1,0], auto_pad="VALID"', 3, False),
        ('output_padding=[1,1], auto_pad="SAME_LOWER"', 3, False),
        ('auto_pad="VALID"', 3, True),
        ("output_padding=[1,1]", 3, True),
    ],
)
def test_a_deconvolution_is_refused_just_where_tensorrt_crops_otherwise(attributes, kernel, agreed):
    model = _deconv(attributes, kernel)
    assert oracle.refusals(model, "deconv-to-conv") == (set() if agreed else {"runtimes-disagree"})
    assert (oracle.forced(model, "deconv-to-conv") != model) == agreed


@pytest.mark.parametrize(("length", "agreed"), [(7, True), (8, False)])
def test_same_padding_that_would_be_negative(length, agreed):
    text = f'(float[1,1,{length}] x) => (float[1,1,2] y) {{ y = Conv<strides=[4], auto_pad="SAME_UPPER">(x, w) }}'
    model = parsed(text, w=np.ones((1, 1, 1)))
    starts_at = oracle.run(model, [{"x": np.arange(length, dtype=np.float32).reshape(1, 1, -1)}])[0][0][0, 0, 0]
    assert ("runtimes-disagree" not in oracle.refusals(model, "fold-stride")) == agreed
    assert starts_at == 0 or not agreed


class Restate(Pass):
    """Reads the attributes by itself, as a pass from another package may."""

    def __init__(self, **attributes):
        self.attributes = attributes

    def propose(self, graph, context):
        for node in graph.nodes:
            if not node.made_by:

                def build(edit, node=node):
                    edit.replace(node.outputs[0], edit.clone(node, node.inputs, **self.attributes)[0])

                yield Candidate([node], build, "restate it")


@pytest.mark.parametrize(
    ("model", "attributes", "is_refused"),
    [
        (_deconv("output_shape=[10,10]"), {"output_shape": None, "pads": [1, 1, 0, 0]}, True),
        (_deconv("pads=[1,1,0,0]"), {"output_shape": [10, 10], "pads": None}, True),
        (_deconv("output_shape=[10,10]"), {"group": 1}, False),
        (_pool(7, 2, 2, 1), {"ceil_mode": 0}, True),
    ],
)
def test_an_outside_pass_may_copy_a_disputed_node_but_not_decide_it(model, attributes, is_refused):
    result = rewriter.optimize(model, passes=[Restate(**attributes)], force=True, verify=False)
    codes = [remark["code"] for remark in result.report.to_dict()["remarks"]]
    assert codes == ["runtimes-disagree" if is_refused else "forced"]
