"""A cut-out is tried at small sizes that fit each other."""

import numpy as np
from onnx_text import parsed

from rewriter.graph.cutout import Cutout
from rewriter.graph.draft import Draft
from rewriter.graph.load import load
from rewriter.graph.shrink import shrunk


def test_inputs_of_different_layouts_shrink_alike():
    text = """(float[1,8,1000] x, float[1,1000,8] skip) => (float[1,1000,8] y) {
        c = Conv(x, w)  t = Transpose<perm=[0,2,1]>(c)  y = Add(t, skip) }"""
    scope = load(parsed(text, w=np.ones((8, 8, 1), np.float32))).graph
    draft = Draft(scope, scope.nodes[-1], "swap")
    draft.replace("y", draft.clone(scope.nodes[-1], ["skip", "t"])[0])
    cutout = Cutout(draft.finish(scope.nodes))
    smallest = load(next(shrunk(cutout, cutout.samples))[0]).graph
    assert (smallest.sample("x"), smallest.sample("skip")) == ((1, 8, 256), (1, 256, 8))
