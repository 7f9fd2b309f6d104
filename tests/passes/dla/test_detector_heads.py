"""Detectors' heads and attention on the DLA, in the forms that exporters write."""

import numpy as np
import pytest
from dla_models import Net, declined, left_on_gpu, ops, placed, rewritten, weight_shapes
from hypothesis import given, settings
from hypothesis import strategies as st

import rewriter

GRIDS = ((8, 12), (4, 6), (2, 3))
ALONE = {"passes": ["decode-by-level"]}
POSITIONS = sum(h * w for h, w in GRIDS)


def pyramid(net):
    levels = [net.op("Relu", net.conv("x", 4, 8, 1, 1))]
    for _ in GRIDS[1:]:
        levels.append(net.conv(levels[-1], 8, 8, 2, 2, strides=[2, 2]))
    return levels


def mean_of_bins(net, bins, batch, form):
    bins = net.reshape(bins, batch, 4, 6, POSITIONS)
    if form == "matmul":
        odds = net.op("Softmax", net.op("Transpose", bins, perm=[0, 1, 3, 2]), axis=-1)
        return net.op("MatMul", odds, net.const(np.arange(6)))
    if form == "sum":
        weighted = net.op("Mul", net.op("Softmax", bins, axis=2), net.const(np.arange(6).reshape(6, 1)))
        return net.op("ReduceSum", weighted, net.ints(2), keepdims=0)
    odds = net.op("Transpose", bins, perm=[0, 2, 1, 3])
    if net.opset < 13:
        turned = net.op("Softmax", net.op("Transpose", odds, perm=[0, 3, 2, 1]), axis=3)
        odds = net.op("Transpose", turned, perm=[0, 3, 2, 1])
    else:
        odds = net.op("Softmax", odds, axis=1)
    return net.reshape(net.op("Conv", odds, net.const(np.arange(6).reshape(1, 6, 1, 1))), batch, 4, POSITIONS)


def distribution_head(batch=1, opset=17, form="conv", apart=False):
    net = Net(batch, 4, *GRIDS[0], opset=opset)
    batch = batch if isinstance(batch, int) else 0
    branches = [(net.conv(x, 8, 24, 1, 1), net.conv(x, 8, 5, 1, 1)) for x in pyramid(net)]

    def flat(maps, channels):
        return net.op("Concat", *(net.reshape(each, batch, channels, -1) for each in maps), axis=2)

    if apart:
        bins, scores = flat([box for box, _ in branches], 24), flat([kind for _, kind in branches], 5)
    else:
        bins, scores = net.split(flat([net.op("Concat", *pair, axis=1) for pair in branches], 29), 1, 24, 5)
    sides = mean_of_bins(net, bins, batch, form)
    middle = net.op("Div", net.op("Gather", net.op("Shape", sides), net.ints(1)), net.ints(2))
    before = net.op("Slice", sides, net.ints(0), middle, net.ints(1))
    after = net.op("Slice", sides, middle, net.ints(4), net.ints(1))
    centres = net.weight(1, 2, POSITIONS)
    low, high = net.op("Sub", centres, before), net.op("Add", centres, after)
    box = net.op("Concat", net.op("Div", net.op("Add", low, high), net.const(2)), net.op("Sub", high, low), axis=1)
    net.op("Concat", net.op("Mul", box, net.weight(1, POSITIONS)), net.op("Sigmoid", scores), axis=1)
    return net.model()


def anchor_head(batch=1):
    net, rows = Net(batch, 4, *GRIDS[0]), []
    for x, grid in zip(pyramid(net), GRIDS, strict=True):
        last = net.op("Transpose", net.reshape(net.conv(x, 8, 21, 1, 1), batch, 3, 7, *grid), perm=[0, 1, 3, 4, 2])
        centre, size, scores = net.split(net.op("Sigmoid", last), 4, 2, 2, 3)
        centre = net.op("Add", net.op("Mul", centre, net.const(2)), net.weight(1, 1, *grid, 2))
        size = net.op("Mul", net.op("Pow", size, net.const(2)), net.weight(1, 3, 1, 1, 2))
        rows.append(net.reshape(net.op("Concat", centre, size, scores, axis=4), batch, -1, 7))
    net.op("Concat", *rows, axis=1)
    return net.model()


@pytest.mark.parametrize(
    "model",
    [
        distribution_head(),
        distribution_head(batch=2, apart=True),
        distribution_head(opset=12),
        distribution_head(form="matmul"),
        distribution_head(form="sum"),
        anchor_head(),
        anchor_head(batch=2),
    ],
    ids=["joined", "apart", "opset-12", "matmul", "sum", "anchors", "anchors-batch"],
)
def test_only_the_last_reshapes_and_concat_are_left(model):
    result = rewritten(model, **ALONE)
    assert placed(result) == (1, 4)
    assert left_on_gpu(result) == ["Concat", "Reshape", "Reshape", "Reshape"]


def test_no_other_pass_undoes_it():
    assert placed(rewritten(anchor_head())) == (1, 4)


def test_without_shuffles_on_the_dla_the_transposes_come_last():
    result = rewritten(anchor_head(), "xavier-dla", **ALONE)
    assert placed(result)[0] == 1
    assert set(left_on_gpu(result)) == {"Concat", "Reshape", "Transpose"}


def test_a_head_stays_where_the_dla_has_no_softmax():
    assert declined(distribution_head(), "decode-by-level", "xavier-dla") == ["dla-no-gain"]


def test_class_scores_of_several_anchors_down_to_one_position():
    net, rows = Net(1, 4, 2, 2), []
    for x in ("x", net.conv("x", 4, 4, 2, 2)):
        rows.append(net.reshape(net.op("Transpose", net.conv(x, 4, 15, 1, 1), perm=[0, 2, 3, 1]), 1, -1, 5))
    net.op("Softmax", net.op("Concat", *rows, axis=1))
    assert left_on_gpu(rewritten(net.model())) == ["Concat", "Reshape", "Reshape"]


def test_a_softmax_over_positions_is_no_work_for_one_position():
    net = Net(1, 4, 3, 3)
    net.op("Softmax", net.reshape(net.conv("x", 4, 4, 1, 1), 1, 4, 9))
    assert declined(net.model(), "decode-by-level", force=True) == []


def test_a_dynamic_head_needs_static():
    model = distribution_head(batch="n")
    assert declined(model, "decode-by-level") == ["dynamic-shape"]
    assert placed(rewritten(model, static=True, shapes={"x": (2, 4, *GRIDS[0])}, **ALONE)) == (1, 4)


def test_in_int8_the_shared_scale_is_pointed_out():
    notes = rewritten(anchor_head(), precision="int8", **ALONE).report.to_dict()["notes"]
    assert any("share one scale" in note for note in notes)


def test_a_shape_that_is_still_needed_survives_a_replaced_split():
    net = Net(1, 4, 3, 3)
    kept, measured = net.split(net.op("Tanh", net.reshape(net.conv("x", 4, 4, 1, 1), 1, 4, 9)), 1, 2, 2)
    net.op("Add", net.op("Erf", kept), net.op("ConstantOfShape", net.op("Shape", net.op("Relu", measured))))
    assert rewritten(net.model(), force=True, **ALONE).changed


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_any_chain_of_moves_and_work_is_rewritten_exactly_or_left(data):
    batch = data.draw(st.integers(1, 2))
    net = Net(batch, 12, 2, 3)
    shape = data.draw(st.sampled_from([(12, 6), (3, 4, 6), (3, 4, 2, 3), (2, 36), (4, 9, 2)]))
    x, shape = net.reshape("x", batch, *shape), [batch, *shape]
    for _ in range(data.draw(st.integers(1, 6))):
        op = data.draw(st.sampled_from(["Transpose", "Reshape", "Softmax", "Mul", "Gather", "Concat", "Tanh"]))
        axis = data.draw(st.integers(1, len(shape) - 1))
        if op == "Transpose":
            order = [0, *data.draw(st.permutations(range(1, len(shape))))]
            x, shape = net.op(op, x, perm=order), [shape[each] for each in order]
        elif op == "Reshape":
            shape[axis : axis + 2] = [int(np.prod(shape[axis : axis + 2]))]
            x = net.reshape(x, *shape)
        elif op == "Mul":
            x = net.op(op, net.weight(*(data.draw(st.sampled_from([1, size])) for size in shape)), x)
        elif op == "Gather":
            x, shape[axis] = net.op(op, x, net.ints(-1, 0), axis=axis), 2
        elif op == "Concat":
            x, shape[axis] = net.op(op, x, net.op("Neg", x), axis=axis), 2 * shape[axis]
        else:
            x = net.op(op, x, axis=axis) if op == "Softmax" else net.op(op, x)
    rewritten(net.model(), force=True, **ALONE)


def attention(cut_axis=2, sizes=(2, 2, 4)):
    net = Net(1, 8, 4, 4)
    x = net.conv("x", 8, 8, 1, 1)
    queries, keys, values = net.split(net.reshape(net.conv(x, 8, 16, 1, 1), 1, 2, 8, 16), cut_axis, *sizes)
    if cut_axis != 2:
        return net.model(queries, keys, values)
    scores = net.op("MatMul", net.op("Transpose", queries, perm=[0, 1, 3, 2]), keys)
    weights = net.op("Transpose", net.op("Softmax", net.op("Mul", scores, net.const(0.7))), perm=[0, 1, 3, 2])
    mixed = net.reshape(net.op("MatMul", values, weights), 1, 8, 4, 4)
    position = net.conv(net.reshape(values, 1, 8, 4, 4), 8, 8, 3, 3, group=8, pads=[1] * 4)
    net.op("Add", x, net.conv(net.op("Add", mixed, position), 8, 8, 1, 1))
    return net.model()


def test_attention_leaves_only_its_products():
    result = rewritten(attention())
    assert result.report.to_dict()["dla"]["subgraphs"] == [5, 3]
    assert left_on_gpu(result) == ["MatMul", "MatMul"]
    assert "Split" not in ops(result.model)
    assert weight_shapes(result.model)[1:4] == [(4, 8, 1, 1), (4, 8, 1, 1), (8, 8, 1, 1)]
    assert declined(attention(3, (4, 4, 8)), "split-before-reshape") == ["not-by-channels"]


def test_check_suggests_a_cut_that_leaves_nothing_on_the_gpu():
    model = distribution_head()
    dla = rewriter.optimize(model, target="orin-dla", verify=False, **ALONE).report.to_dict()["dla"]
    maps = [node.output[0] for node in model.graph.node if node.op_type == "Concat"][:3]
    assert dla["suggested_outputs"][0] == maps
    fixes = {f.code: f.fix for f in rewriter.check(model, target="orin-dla", **ALONE).findings}
    assert fixes["dla-outputs"] == f"give --outputs {','.join(maps)}"
    assert placed(rewriter.optimize(model, target="orin-dla", outputs=maps, verify=False, **ALONE)) == (1, 0)
