"""A dynamic size brings no shape arithmetic where a constant can do, and keeps no layers from being merged."""

import numpy as np
import oracle
import pytest
from onnx_text import parsed
from tidying import cleaned, feeds, ops

import rewriter

RESIZE = 's = Shape(a)  l = Slice(s, i0, i2)  z = Concat<axis=0>(l, hw)  y = Resize<mode="linear"{}>(a, , , z)'
IMAGES = feeds((2, 4, 3, 5), (1, 4, 3, 5))


def resized(sizes, attributes=""):
    body = f"a = Relu(x)  {RESIZE.format(attributes)}"
    return parsed(f"(float[n,4,3,5] x) => (float[n,4,h,w] y) {{ {body} }}", i0=[0], i2=[2], hw=sizes)


@pytest.mark.parametrize("grid", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_a_resize_by_whole_numbers_gets_scales(grid):
    after = cleaned(resized([9, 10], f', coordinate_transformation_mode="{grid}"'), IMAGES)
    assert ops(after) == ["Relu", "Resize"]


@pytest.mark.parametrize("sizes", [[7, 10], [3, 1]])
def test_any_other_resize_reads_the_batch_from_the_input(sizes):
    after = cleaned(resized(sizes), IMAGES)
    assert [node.input for node in after.graph.node if node.op_type == "Shape"] == [["x"]]


def test_one_shape_serves_all_layers():
    steps = "".join(
        f"a{i} = Relu(x{i})  s{i} = Shape(a{i})  n{i} = Gather(s{i}, first)  f{i} = Cast<to=1>(n{i})"
        f"  x{i + 1} = Add(a{i}, f{i})  "
        for i in range(3)
    )
    model = parsed(f"(float[n,8] x) => (float[n,8] x3) {{ x0 = Neg(x)  {steps} }}", first=0)
    assert ops(cleaned(model, feeds((3, 8), (1, 8)))).count("Shape") == 1


@pytest.mark.parametrize(
    ("inputs", "source"),
    [("float[n,8] x", "NonZero(x)"), ("float[n,t] x", "Concat<axis=1>(x, x)")],
    ids=["from the data", "computed"],
)
def test_a_size_that_no_input_has_is_read_where_it_was(inputs, source):
    model = parsed(f"({inputs}) => (int64 y) {{ a = {source}  s = Shape(a)  y = Gather(s, second) }}", second=1)
    assert oracle.forced(model, "trace-sizes") == model


def test_a_size_is_read_from_the_input_that_the_tensor_comes_from():
    nodes = "a = Relu(x)  s = Shape(a)  y = Gather(s, first)  z = Neg(mask)"
    model = parsed(f"(float[n] mask, float[n,8] x) => (int64 y, float[n] z) {{ {nodes} }}", first=0)
    after = oracle.forced(model, "trace-sizes")
    assert [node.input for node in after.graph.node if node.op_type == "Shape"] == [["x"]]


def test_a_dynamic_batch_gets_the_operators_of_a_static_one():
    def rewritten(batch):
        nodes = f"a = Conv(x, u)  {RESIZE.format('').replace('y =', 'r =')}  y = Conv(r, v)"
        constants = {"i0": [0], "i2": [2], "hw": [128, 128], "u": (256, 64, 1, 1), "v": (64, 256, 1, 1)}
        model = parsed(f"(float[{batch},64,32,32] x) => (float[{batch},64,128,128] y) {{ {nodes} }}", **constants)
        return ops(rewriter.optimize(model, shapes={"x": (4, 64, 32, 32)}).model)

    assert rewritten("n") == rewritten(4) == ["Conv", "Resize"]


def test_an_upsampler_of_any_image_size_computes_no_shape():
    body = """r = Resize<mode="nearest">(x, , twice)  a = Conv<pads=[1,1,1,1]>(r, u)  b = LeakyRelu(a)
        s = Resize<mode="nearest">(b, , twice)  c = Conv<pads=[1,1,1,1]>(s, u)  y = Conv<pads=[1,1,1,1]>(c, v)"""
    constants = {"twice": np.float32([1, 1, 2, 2]), "u": (64, 64, 3, 3), "v": (3, 64, 3, 3)}
    model = parsed(f"(float[n,64,h,w] x) => (float[n,3,p,q] y) {{ {body} }}", **constants)
    after = rewriter.optimize(model, shapes={"x": (1, 64, 128, 128)}).model
    assert set(ops(after)) - {"Conv", "ConvTranspose", "LeakyRelu"} == {"DepthToSpace"}
    assert not rewriter.optimize(after, shapes={"x": (1, 64, 128, 128)}, verify=False).changed


def folded(perm):
    nodes = f"""s = Shape(x)  h = Slice(s, i2, i3)  w = Slice(s, i3, i4)  p = Div(h, i2)  q = Div(w, i2)
        t = Concat<axis=0>(lead, p, i2, q, i2)  a = Reshape(x, t)  b = Transpose<perm={perm}>(a)
        v = Concat<axis=0>(wide, p, q)  y = Reshape(b, v)"""
    constants = {"i2": [2], "i3": [3], "i4": [4], "lead": [1, 3], "wide": [1, 12]}
    return parsed(f"(float[1,3,h,w] x) => (float[1,12,k,l] y) {{ {nodes} }}", **constants)


def test_a_fold_over_two_dynamic_lengths_is_a_space_to_depth():
    assert ops(cleaned(folded([0, 3, 5, 1, 2, 4]), feeds((1, 3, 4, 6), (1, 3, 2, 2)))) == ["SpaceToDepth"]


def test_a_fold_with_another_order_of_channels_stays():
    model = folded([0, 1, 3, 5, 2, 4])
    assert oracle.forced(model, "unify-pixel-shuffles") == model


def test_a_size_behind_a_crop_of_all_that_there_is_stays_right():
    nodes = (
        "c = Slice(x, i0, end)  a = Pad(c, pads)  s = Shape(a)  n = Gather(s, first)  f = Cast<to=1>(n)  y = Mul(a, f)"
    )
    model = parsed(f"(float[t] x) => (float[u] y) {{ {nodes} }}", i0=[0], end=[-3], pads=[3, 0], first=0)
    assert oracle.forced(model, "trace-sizes") == model


def test_sums_that_lead_back_to_a_size_are_dropped():
    nodes = "s = Shape(x)  a = Sub(s, one)  b = Add(a, one)  y = Expand(v, b)  z = Neg(x)"
    model = parsed(f"(float[t] x, float[1] v) => (float[t] y, float[t] z) {{ {nodes} }}", one=[1])
    data = [each | {"v": np.float32([2])} for each in feeds((5,), (1,))]
    assert ops(cleaned(model, data)) == ["Expand", "Neg", "Shape"]
