"""Each reader gives the same answer for every opset and index type, and None for what it cannot know."""

import math

import numpy as np
import onnx
import oracle
import pytest
from onnx import TensorProto
from onnx_text import noise, parsed

from rewriter.graph import arguments
from rewriter.graph.geometry import Axis
from rewriter.graph.load import load
from rewriter.pass_api import Candidate, Pass

END = 2**63 - 1
X = "float[1,4,6,8] x"


def model_of(call, opset, inputs=X, **constants):
    return parsed(f"({inputs}) => (float[a,b,c,d] y) {{ y = {call} }}", opset, **constants)


def read(reader, call, opset=17, inputs=X, **constants):
    graph = load(model_of(call, opset, inputs, **constants)).graph
    return reader(graph, graph.nodes[-1])


def int32(**lists):
    return {name: np.array(values, np.int32) for name, values in lists.items()}


@pytest.mark.parametrize(
    ("call", "opset", "constants", "expected"),
    [
        ("ReduceMean<axes=[-1,2]>(x)", 17, {}, [3, 2]),
        ("ReduceMean(x, a)", 18, {"a": [-1, 2]}, [3, 2]),
        ("ReduceSum<axes=[1]>(x)", 11, {}, [1]),
        ("ReduceSum(x, a)", 13, {"a": [1]}, [1]),
        ("ReduceSum(x)", 13, {}, [0, 1, 2, 3]),
        ("ReduceSum<noop_with_empty_axes=1>(x)", 13, {}, []),
        ("ReduceMean<axes=[4]>(x)", 17, {}, None),
        ("Softmax(x)", 11, {}, [1, 2, 3]),
        ("Softmax(x)", 13, {}, [3]),
        ("LayerNormalization<axis=-2>(x, s)", 17, {"s": (6, 8)}, [2, 3]),
        ("GlobalAveragePool(x)", 17, {}, [2, 3]),
        ("Concat<axis=-3>(x, x)", 17, {}, [1]),
        ("Flatten(x)", 17, {}, [1]),
        ("Unsqueeze<axes=[-1]>(x)", 11, {}, [4]),
        ("Unsqueeze(x, a)", 13, {"a": [0, -1]}, [0, 5]),
        ("Squeeze(x)", 13, {}, None),
    ],
)
def test_axes_are_counted_from_the_front(call, opset, constants, expected):
    assert read(arguments.axes, call, opset, **constants) == expected


def test_an_argument_is_empty_if_absent_and_none_if_it_comes_at_run_time():
    def axes(view, node):
        return arguments.tensor(view, node, "axes"), arguments.listed(view, node, "axes"), arguments.axes(view, node)

    assert read(axes, "ReduceSum(x)") == ("", [], [0, 1, 2, 3])
    assert read(axes, "ReduceSum(x, a)", inputs=f"{X}, int64[1] a") == ("a", None, None)
    assert read(axes, "ReduceSum(x, a)", inputs=f"{X}, int64[1] a", a=[1]) == ("a", None, None)  # only a default
    assert [arguments.place("ReduceMean", opset, "axes") for opset in (17, 18)] == [None, 1]
    with pytest.raises(ValueError, match="malformed"):
        arguments.required(None)


def test_a_transpose_without_an_order_reverses():
    assert read(arguments.permutation, "Transpose(x)") == [3, 2, 1, 0]
    assert read(arguments.permutation, "Transpose<perm=[0,2,3,1]>(x)") == [0, 2, 3, 1]
    assert read(arguments.permutation, "Transpose(x)", inputs="float[] x") == []


SLICES = [
    ("Slice<starts=[0,1], ends=[9,3]>(x)", 9, {}),
    ("Slice<starts=[1], ends=[3], axes=[1]>(x)", 9, {}),
    ("Slice(x, s, e)", 10, {"s": [0, 1], "e": [END, 3]}),
    ("Slice(x, s, e, a)", 13, int32(s=[1], e=[3], a=[-3])),
    ('Slice(x, s, e, "", t)', 13, int32(s=[0, 1], e=[1, 3], t=[1, 1])),
]


@pytest.mark.parametrize(("call", "opset", "constants"), SLICES)
def test_every_spelling_of_a_slice_is_one_cut(call, opset, constants):
    assert read(arguments.cuts, call, opset, **constants) == {1: slice(1, 3, 1)}


@pytest.mark.parametrize(
    ("start", "end", "step"), [(-1, -END, -1), (-99, -END, -1), (99, 2, -2), (-3, END, 2), (5, 2, 1)]
)
def test_a_cut_picks_what_onnx_runtime_does(start, end, step):
    constants, x = {"s": [start], "e": [end], "a": [3], "t": [step]}, noise(1, 4, 6, 8).astype(np.float32)
    [[expected]] = oracle.run(model_of("Slice(x, s, e, a, t)", 17, **constants), [{"x": x}])
    assert np.array_equal(x[..., read(arguments.cuts, "Slice(x, s, e, a, t)", **constants)[3]], expected)


def test_a_bound_at_run_time_leaves_the_axis_and_the_step_known():
    given = {"call": "Slice(x, s, e, a)", "inputs": f"{X}, int64[1] e", "s": [1], "a": [-1]}
    assert read(arguments.spans, **given) == [(3, 1, None, 1)]
    assert read(arguments.cuts, **given) is None


@pytest.mark.parametrize("fault", [{"t": [0]}, {"a": [4]}, {"e": [3, 3]}, {"t": [1, 1]}])
def test_a_malformed_slice_is_not_read(fault):
    constants = {"s": [1], "e": [3], "a": [1], "t": [1]} | fault
    assert read(arguments.spans, "Slice(x, s, e, a, t)", **constants) is None
    assert read(arguments.cuts, "Slice(x, s, e, a, t)", **constants) is None


PADS = [
    ("Pad<pads=[0,0,1,0,0,0,2,-1]>(x)", 9, {}),
    ("Pad(x, p)", 11, {"p": [0, 0, 1, 0, 0, 0, 2, -1]}),
    ("Pad(x, p, v)", 13, {"p": [0, 0, 1, 0, 0, 0, 2, -1], "v": 0.0}),
    ('Pad(x, p, "", a)', 18, {"p": [0, 1, -1, 2], **int32(a=[-1, 2])}),
]


@pytest.mark.parametrize(("call", "opset", "constants"), PADS)
def test_every_spelling_of_a_pad_has_amounts_for_all_axes(call, opset, constants):
    pad = read(arguments.padding, call, opset, **constants)
    assert (pad.amounts, pad.axes, pad.is_zeros, pad.crops) == ([(0, 0), (0, 0), (1, 2), (0, -1)], [2, 3], True, True)


def test_a_pad_with_another_filling_or_unknown_amounts():
    assert not read(arguments.padding, "Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x)", 9).is_zeros
    assert not read(arguments.padding, 'Pad<mode="edge">(x, p)', p=[1] * 8).is_zeros
    assert read(arguments.padding, "Pad(x, p, v)", inputs=f"{X}, float v", p=[1] * 8).fill is None
    assert read(arguments.padding, "Pad(x, p)", inputs=f"{X}, int64[8] p").amounts is None
    assert read(arguments.padding, "Pad(x, p)", p=[1] * 6).amounts is None


@pytest.mark.parametrize(
    ("call", "opset", "scales", "grid", "rounding"),
    [
        ("Upsample(x, s)", 9, [1.0, 1, 2, 3], "asymmetric", "floor"),
        ("Resize(x, s)", 10, [1.0, 1, 2, 3], "asymmetric", "floor"),
        ('Resize(x, "", s)', 13, [1.0, 1, 2, 3], "half_pixel", "round_prefer_floor"),
        ('Resize<axes=[-1,2], nearest_mode="ceil">(x, "", s)', 18, [3.0, 2], "half_pixel", "ceil"),
    ],
)
def test_a_resize_has_the_defaults_of_its_opset(call, opset, scales, grid, rounding):
    expected = arguments.Resizing("nearest", grid, rounding, "scales", [1, 1, 2, 3], True)
    assert read(arguments.resizing, call, opset, s=scales) == expected


def test_a_resize_without_constant_scales():
    by_sizes = read(arguments.resizing, "Resize(x, e, e, n)", 11, e=np.zeros(0), n=[1, 4, 12, 16])
    assert (by_sizes.by, by_sizes.scales) == ("sizes", None)
    assert read(arguments.resizing, 'Resize(x, "", s)', inputs=f"{X}, float[4] s").scales is None
    assert read(arguments.resizing, 'Resize(x, "", s)', s=[2.0, 2]).scales is None
    kept = 'Resize<keep_aspect_ratio_policy="not_larger">(x, "", "", n)'
    assert not read(arguments.resizing, kept, 18, n=[1, 4, 12, 16]).is_plain


def test_the_bounds_of_a_clip():
    assert read(arguments.bounds, "Clip<min=0.0, max=6.0>(x)", 9) == (0, 6)
    assert read(arguments.bounds, "Clip(x, a, b)", a=0.0, b=6.0) == (0, 6)
    assert read(arguments.bounds, 'Clip(x, "", b)', b=6.0) == (-math.inf, 6)
    assert read(arguments.bounds, "Clip(x)", 9) == (-math.inf, math.inf)
    assert read(arguments.bounds, "Clip(x, a)", inputs=f"{X}, float a") is None
    assert read(arguments.bounds, "Clip(x, a)", a=[0.0, 1]) is None


def test_the_window_of_a_pool():
    same = 'MaxPool<kernel_shape=[2,3], strides=[1,2], auto_pad="SAME_LOWER">(x)'
    assert read(arguments.pool, same) == (Axis(2, begin=1), Axis(3, 2, begin=1))
    assert read(arguments.pool, "MaxPool<kernel_shape=[2,2], strides=[1]>(x)") is None


def test_exponents_and_fillings():
    assert [read(arguments.exponent, call, p=3.0) for call in ("Mul(x, x)", "Pow(x, p)", "Sqrt(x)")] == [2, 3, 0.5]
    assert [read(arguments.exponent, call, p=(8,)) for call in ("Mul(x, p)", "Pow(x, p)", "Relu(x)")] == [None] * 3
    calls = "ConstantOfShape(n)", "ConstantOfShape<value=float[1] {3}>(n)"
    assert [read(lambda _, node: arguments.fill(node).item(), call, n=[1] * 4) for call in calls] == [0, 3]


def test_a_quantizers_parameters_broadcast_over_its_data():
    zeros = np.arange(6, dtype=np.int8)
    along = read(arguments.quantizer, "QuantizeLinear<axis=-2>(x, s, z)", s=np.ones(6), z=zeros)
    assert (along.dtype, along.axis, along.has_blocks) == (TensorProto.INT8, -2, False)
    assert [each.shape for each in along.parameters(4)] == [(1, 1, 6, 1)] * 2
    whole = read(arguments.quantizer, "QuantizeLinear(x, s)", 10, s=0.5)
    assert (whole.dtype, whole.axis, whole.zero) == (TensorProto.UINT8, None, 0)
    for zero, undoes in ((0, True), (1, False)):
        back = read(arguments.quantizer, "DequantizeLinear(x, s, z)", 10, "uint8[1,4,6,8] x", s=0.5, z=np.uint8(zero))
        assert back.dtype == TensorProto.UINT8 and whole.is_undone_by(back) == undoes
    assert not along.is_undone_by(along)


def test_what_is_no_constant_quantizer_is_not_read():
    assert read(arguments.quantizer, "QuantizeLinear(x, s)", inputs=f"{X}, float s") is None
    assert read(arguments.quantizer, "Mul(x, s)", s=0.5) is None
    assert read(lambda *given: arguments.quantizer(*given, "DequantizeLinear"), "QuantizeLinear(x, s)", s=0.5) is None


class Restate(Pass):
    def __init__(self, values):
        self.values = values

    def propose(self, graph, context):
        node = graph.nodes[-1]

        def build(edit):
            edit.replace(node.outputs[0], edit.restated(node, node.inputs, **self.values)[0])

        if not node.made_by:
            yield Candidate([node], build, "restate it")


RESTATED = [
    ("Slice<starts=[1], ends=[3], axes=[1]>(x)", 9, {}, {"starts": [-3], "ends": [-1]}),
    ("Slice(x, s, e)", 13, int32(s=[0, 1], e=[1, 3]), {"starts": [1], "ends": [3], "axes": [1]}),
    ("Slice(x, s, e)", 10, {"s": [0, 1], "e": [1, 3]}, {"steps": [1, 1]}),
    ("ReduceMean<axes=[3]>(x)", 17, {}, {"axes": [-1]}),
    ("ReduceMean(x)", 18, {}, {"axes": [0, 1, 2, 3]}),
    ("Pad(x, p)", 18, {"p": [0, 0, 1, 0, 0, 0, 2, 0]}, {"pads": [1, 2], "axes": [2]}),
    ('Resize(x, "", s)', 18, {"s": [1.0, 1, 2, 2]}, {"scales": [2, 2], "axes": [2, 3]}),
    ("Softmax<axis=3>(x)", 13, {}, {"axis": -1}),
]


@pytest.mark.parametrize(("call", "opset", "constants", "values"), RESTATED)
def test_an_argument_is_written_where_and_as_its_opset_wants_it(call, opset, constants, values):
    before = model_of(call, opset, **constants)
    after = oracle.forced(before, Restate(values), tensorrt_version="10.16")
    onnx.checker.check_model(after, full_check=True)
    graph = load(after).graph
    assert {name: arguments.listed(graph, graph.nodes[-1], name) for name in values} == {
        name: np.ravel(value).tolist() for name, value in values.items()
    }
    oracle.assert_equivalent(before, after, [{"x": noise(1, 4, 6, 8).astype(np.float32)}])
