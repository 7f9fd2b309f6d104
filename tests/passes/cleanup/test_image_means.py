"""The mean over an image gets one spelling."""

import oracle
import pytest
from idioms import form, is_left, model, tidied

import rewriter

_FLAT = "m = ReduceMean<axes=[-1,-2]>(x); f = Reshape(m, [-1])"
_STRIDED = f"""{_FLAT}; l = Shape<end=1>(x); b = Squeeze(l); r = Range(0, b, 1); s = Mul(r, 4)
    u = Unsqueeze(s, [1,2,3]); c = Add(u, int64[1,4,1,1]{{0,1,2,3}}); i = Add(c, int64[1,1,1,1]{{0}})
    o = Gather(f, i)"""
KEPT = {
    "TorchScript": "o = GlobalAveragePool(x)",
    "dynamo": "o = ReduceMean<axes=[-1,-2]>(x)",
    "in turn": "r = ReduceMean<axes=[2]>(x); o = ReduceMean<axes=[3]>(r)",
    "pool": "o = AveragePool<kernel_shape=[5,6], strides=[5,6]>(x)",
    "as_strided": _STRIDED,
}
DROPPED = {
    "TorchScript": "m = GlobalAveragePool(x); y = Flatten(m)",
    "mean": "y = ReduceMean<axes=[2,3], keepdims=0>(x)",
    "last twice": "r = ReduceMean<axes=[-1], keepdims=0>(x); y = ReduceMean<axes=[-1], keepdims=0>(r)",
    "third twice": "r = ReduceMean<axes=[2], keepdims=0>(x); y = ReduceMean<axes=[2], keepdims=0>(r)",
}


@pytest.mark.parametrize("name", KEPT)
def test_a_mean_that_keeps_its_axes(name):
    after = tidied(model(f"{KEPT[name]}; y = Relu(o)", "float[n,4,5,6] x => float[n,4,1,1] y"))
    assert form(after) == ["Relu(GlobalAveragePool(x))"]


@pytest.mark.parametrize("name", DROPPED)
def test_a_mean_that_drops_its_axes(name):
    assert form(tidied(model(DROPPED[name], "float[n,4,h,w] x"))) == ["Flatten(GlobalAveragePool(x))"]


def test_axes_as_an_input_and_a_volume():
    assert form(tidied(model("y = ReduceMean(x, [2,3,4])", "float[n,4,3,h,w] x", 18))) == ["GlobalAveragePool(x)"]


def test_constant_indices():
    before = model(f"{_FLAT}; o = Gather(f, int64[2,4,1,1]{{0,1,2,3,4,5,6,7}}); y = Relu(o)", "float[2,4,5,6] x")
    assert form(tidied(before)) == ["Relu(GlobalAveragePool(x))"]


@pytest.mark.parametrize(
    ("nodes", "batch"),
    [
        (f"{_FLAT}; o = Gather(f, int64[2,4,1,1]{{0,2,4,6,1,3,5,7}})", 2),
        (f"{_FLAT}; o = Gather(f, int64[2,4,1,1]{{0,1,2,3,4,5,7,6}})", 2),
        (_STRIDED.replace("Mul(r, 4)", "Mul(r, 3)"), "n"),
        (_STRIDED.replace("{0}", "{-1}"), "n"),
        (_STRIDED.replace("Range(0, b, 1)", "Range(b, 0, -1)"), "n"),
    ],
)
def test_a_gather_that_moves_elements_stays(nodes, batch):
    before = model(f"{nodes}; y = Relu(o)", f"float[{batch},4,5,6] x => float[{batch},4,1,1] y")
    assert is_left(before, "drop-strided-gathers")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceMean<axes=[1,2]>(x)",
        "y = ReduceMean<axes=[1,2,3]>(x)",
        "y = ReduceMean<axes=[3]>(x)",
        "r = ReduceMean<axes=[3], keepdims=0>(x); y = ReduceMean<axes=[1], keepdims=0>(r)",
        "r = ReduceMean<axes=[3]>(x); y = ReduceMean<axes=[2]>(r); y2 = Relu(r)",
        "y = AveragePool<kernel_shape=[4,6], strides=[4,6]>(x)",
        "y = AveragePool<kernel_shape=[5,6], strides=[5,6], pads=[1,0,0,0]>(x)",
    ],
)
def test_another_mean_stays(nodes):
    assert is_left(model(nodes), "unify-image-means")


@pytest.mark.parametrize("name", ["dynamo", "pool", "as_strided"])
def test_the_dla_gets_its_pool(name):
    nodes = f"x = Conv(z, float[4,4,1,1]); {KEPT[name]}; y = Conv(o, float[4,4,1,1])"
    after = rewriter.optimize(model(nodes, "float[1,4,5,6] z => float[1,4,1,1] y"), target="orin-dla").model
    assert oracle.counts(after) == {"Conv": 2, "AveragePool": 1}


def test_a_window_that_does_not_build_still_fails_check():
    assert not rewriter.check(model("y = AveragePool<kernel_shape=[400,400]>(x)", "float[1,2,400,400] x")).passed
