"""A cut-out is tried at small sizes that fit each other."""

import numpy as np
from onnx_text import parsed

from rewriter.graph.cutout import Cutout
from rewriter.graph.draft import Draft
from rewriter.graph.load import load
from rewriter.graph.shrink import shrunk


def smallest(model):
    """The shapes of the inputs at which a change of the last node, an Add, is tried first."""
    scope = load(model).graph
    last = scope.nodes[-1]
    draft = Draft(scope, last, "swap")
    draft.replace("y", draft.clone(last, last.inputs[::-1])[0])
    cutout = Cutout(draft.finish(scope.nodes))
    graph = load(next(shrunk(cutout, cutout.samples))[0]).graph
    return {name: graph.sample(name) for name in graph.inputs}


def test_inputs_of_different_layouts_shrink_alike():
    text = """(float[1,8,1000] x, float[1,1000,8] skip) => (float[1,1000,8] y) {
        c = Conv(x, w)  t = Transpose<perm=[0,2,1]>(c)  y = Add(t, skip) }"""
    assert smallest(parsed(text, w=np.ones((8, 8, 1), np.float32))) == {"x": (1, 8, 256), "skip": (1, 256, 8)}


def test_tokens_are_shortened_where_their_channels_need_not_be():
    text = "(float[8,1000,64] x) => (float[8,1000,64] y) { m = MatMul(x, w)  y = Add(m, x) }"
    assert smallest(parsed(text, w=(64, 64))) == {"x": (1, 256, 64)}


def test_an_expand_follows_the_tensor_that_it_is_spread_over():
    text = """(float[4,8,1000] x, float[4,8,1] mean) => (float[4,8,1000] y) {
        c = Conv(x, w)  e = Expand(mean, s)  y = Add(c, e) }"""
    assert smallest(parsed(text, w=(8, 8, 1), s=[4, 8, 1000])) == {"x": (1, 8, 256), "mean": (1, 8, 1)}


def test_the_levels_of_a_pyramid_shrink_by_one_factor():
    text = """(float[4,8,128,128] x, float[4,8,32,32] small) => (float[4,8,128,128] y) {
        c = Conv(x, w)  r = Resize(small, , s)  y = Add(c, r) }"""
    assert smallest(parsed(text, w=(8, 8, 1, 1), s=[1.0, 1.0, 4.0, 4.0])) == {"x": (1, 8, 8, 8), "small": (1, 8, 2, 2)}
