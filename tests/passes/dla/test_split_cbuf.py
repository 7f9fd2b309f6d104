"""The buffer's formula on the shapes known from Orin boards, and the splits."""

import numpy as np
import pytest
from dla_models import Net, declined, one_conv, ops, placed, rewritten, weight_shapes
from onnx import TensorProto, helper

import rewriter


def messages(model, **settings):
    return {f.code: f.message for f in rewriter.check(model, target="orin-dla", **settings).findings}


def test_1706_channels_stay_whole():
    model = one_conv((1, 1706, 3, 3), 3, 3, 3)
    assert messages(model) == {}
    assert not rewritten(model).changed


def test_1707_channels_are_split_in_two_with_one_bias():
    model = one_conv((1, 1707, 3, 3), 3, 3, 3)
    assert "CBUF: 16 weight banks + 1 data bank > 16" in messages(model)["dla-cbuf"]
    result = rewritten(model)
    assert weight_shapes(result.model) == [(3, 864, 3, 3), (3, 843, 3, 3)]
    assert [len(node.input) for node in result.model.graph.node if node.op_type == "Conv"] == [3, 2]
    assert placed(result) == (1, 0)
    assert any("INT8 scales" in note for note in result.report.to_dict()["notes"])


def test_a_wide_input_is_split_before_its_activation():
    net = Net(1, 512, 80, 160)
    net.op("Relu", net.conv("x", 512, 256, 3, 3, pads=[1] * 4))
    assert "5 weight banks + 15 data banks > 16" in messages(net.model())["dla-cbuf"]
    result = rewriter.optimize(net.model(), target="orin-dla", verify=False)
    assert weight_shapes(result.model) == [(256, 256, 3, 3)] * 2
    assert ops(result.model)[-2:] == ["Add", "Relu"]
    assert placed(result) == (1, 0)


def test_int8_halves_only_the_data():
    assert list(messages(one_conv((1, 512, 3, 160), 4, 3, 3), precision="int8")) == ["dla-cbuf-fp16"]
    assert list(messages(one_conv((1, 1707, 3, 3), 3, 3, 3), precision="int8")) == ["dla-cbuf"]


def test_the_limits_can_be_overridden():
    assert messages(one_conv((1, 1707, 3, 3), 3, 3, 3), dla_limits={"cbuf_banks": 17}) == {}
    assert len(weight_shapes(rewritten(one_conv((1, 1706, 3, 3), 3, 3, 3), dla_limits={"cbuf_banks": 15}).model)) == 2


def test_fewest_pieces_win_over_alignment():
    assert [shape[1] for shape in weight_shapes(rewritten(one_conv((1, 3412, 3, 3), 2, 3, 3)).model)] == [1706] * 2


@pytest.mark.parametrize("group", [4, 512])
def test_groups_are_split_and_concatenated(group):
    result = rewritten(one_conv((1, 512, 3, 160), 512, 3, 3, group=group), passes=["split-cbuf"])
    assert sorted(ops(result.model)) == ["Concat", "Conv", "Conv", "Slice", "Slice"]
    assert placed(result) == (1, 0)


def test_a_group_that_is_too_large_is_split_again():
    result = rewritten(one_conv((1, 3600, 3, 3), 4, 3, 3, group=2))
    assert len(weight_shapes(result.model)) == 4
    assert placed(result) == (1, 0)


@pytest.mark.parametrize(("channels", "pieces"), [(3, 2), (40, 4)])
def test_kernel_rows_where_channels_cannot_help(channels, pieces):
    result = rewritten(one_conv((1, channels, 12, 2048), 2, 9, 1, pads=[4, 0, 4, 0]))
    shapes = [shape for shape in weight_shapes(result.model) if shape[0] == 2]  # the others only pad
    assert pieces <= len(shapes) <= pieces + 1
    assert max(shape[2] for shape in shapes) < 9
    assert result.report.to_dict()["dla"]["flops_share"] == [0, 1]


def test_without_slice_the_producer_is_split():
    net = Net(1, 8, 3, 3)
    x = net.op("BatchNormalization", net.conv("x", 8, 1800, 1, 1), *[net.const(np.linspace(1, 2, 1800))] * 4)
    net.conv(net.op("Relu", x), 1800, 4, 3, 3)
    result = rewritten(net.model(), "xavier-dla", tensorrt_version="8.2")
    assert "Slice" not in ops(result.model)
    assert placed(result) == (1, 0)


def test_without_slice_a_shared_producer_is_concatenated_again():
    net = Net(1, 8, 3, 3)
    x = net.op("Relu", net.conv("x", 8, 1800, 1, 1))
    result = rewritten(net.model(net.conv(x, 1800, 4, 3, 3), net.op("Tanh", x)), "xavier-dla", tensorrt_version="8.2")
    assert ops(result.model).count("Concat") == 1
    assert placed(result) == (1, 0)


def test_an_existing_concat_is_the_cut():
    net = Net(1, 1000, 3, 3)
    net.conv(net.op("Concat", "x", net.conv("x", 1000, 800, 1, 1), axis=1), 1800, 4, 3, 3)
    assert sorted(ops(rewritten(net.model()).model)) == ["Add", "Conv", "Conv", "Conv"]


def test_a_1d_convolution_is_lifted_and_then_split():
    result = rewritten(one_conv((1, 2400, 16), 4, 7))
    assert weight_shapes(result.model) == [(4, 1216, 7, 1), (4, 1184, 7, 1)]


def test_a_dynamic_batch_stays_dynamic():
    result = rewritten(one_conv(("n", 1707, 3, 3), 3, 3, 3))
    assert len(weight_shapes(result.model)) == 2
    assert result.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "n"


def test_padding_never_pushes_a_convolution_over_the_limit():
    result = rewritten(one_conv((1, 1706, 3, 3), 3, 3, 3), force=True, passes=["pad-channels", "split-cbuf"])
    assert [shape[1] for shape in weight_shapes(result.model)] == [1706]


def test_refusals():
    model = one_conv((1, 1707, 3, 3), 3, 3, 3)
    assert declined(model, "split-cbuf", "tensorrt", force=True) == []
    assert declined(one_conv((1, 1, 1, 2048), 1, 1, 1), "split-cbuf", dla_limits={"cbuf_banks": 2}) == ["too-wide"]
    model.graph.input.append(helper.make_tensor_value_info("c0", TensorProto.FLOAT, (3, 1707, 3, 3)))
    assert declined(model, "split-cbuf") == ["weights-not-constant"]
