"""The small models that the tuner times."""

import numpy as np
import onnx
import oracle
import pytest
import zoo
from nets import Net

from rewriter.tune.blocks import Block
from rewriter.tune.stand_ins import StandIn


def blocks(model, *passes):
    """Of every legal candidate. None is applied."""
    found = []
    oracle.rewrite(model, *passes, choose=lambda site: found.extend(Block(change) for _, change in site.drafts()))
    return found


@pytest.mark.parametrize("name", zoo.MODELS)
def test_both_sides_of_a_block_are_valid_and_compute_the_same(name):
    distinct = {block.key: block for block in blocks(zoo.MODELS[name](), *oracle.ALL_PASSES) if block.is_sized}
    assert distinct
    for block in list(distinct.values())[::3]:
        before, after = (
            onnx.shape_inference.infer_shapes(block.model(side), strict_mode=True) for side in (False, True)
        )
        shapes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in before.graph.input}
        feeds = [{key: np.random.default_rng(0).standard_normal(shape, np.float32) for key, shape in shapes.items()}]
        assert oracle.difference(oracle.run(before, feeds)[0], oracle.run(after, feeds)[0]) < 1e-3


def between(first, last):
    """A grouped layer, which `merge-groups` offers to rewrite."""
    net = Net()
    x = first(net, net.input(2, 64, 16, 16))
    return net.model(last(net, net.op("Relu", net.same(x, 64, 3, group=16))))


NEIGHBOURS = {
    None: lambda net, x: x,
    StandIn.CONVOLUTION: lambda net, x: net.same(x, 64, 3),
    StandIn.NORM: lambda net, x: net.op("LayerNormalization", x, net.weight(16)),
    StandIn.PRODUCT: lambda net, x: net.op("MatMul", x, net.weight(16, 16)),
}


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_a_stand_in_is_of_its_neighbours_kind(kind):
    block = blocks(between(NEIGHBOURS[kind], NEIGHBOURS[kind]), "merge-groups")[0]
    assert list(block.stand_ins.values()) == ([kind] * 2 if kind else [])


def test_the_key_depends_on_the_neighbours_layouts_and_not_on_their_sizes():
    def key(first):
        return blocks(between(first, NEIGHBOURS[None]), "merge-groups")[0].key

    wide = key(lambda net, x: net.op("Relu", net.same(net.same(x, 256, 1), 64, 5)))
    assert wide == key(NEIGHBOURS[StandIn.CONVOLUTION]) != key(NEIGHBOURS[StandIn.NORM])


def test_a_stand_in_takes_on_no_norm_that_the_real_layer_could_not():
    net = Net()
    x = net.op("Relu", net.same(net.input(2, 64, 16, 16), 64, 1))
    x = net.op("Mul", x, net.weight(64, 1, 1))
    [block] = blocks(net.model(net.same(x, 64, 1)), "fold-affine-forward")
    assert list(block.stand_ins.values()) == [StandIn.ACTIVATED]
    assert [node.op_type for node in block.model(after=False).graph.node] == ["Conv", "Relu", "Mul", "Conv"]
