"""Ways in which graph optimizers have broken ordinary models, each tried on all our passes."""

import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, FP16, FP32, Net
from onnx import TensorProto, helper

import rewriter
from rewriter.graph import limits

ALL = oracle.ALL_PASSES


def survives(net, *outputs):
    """Every candidate of every pass keeps the net's values. Returns it with all passes forced."""
    before, feeds = net.model(*outputs), net.feeds()
    for name in ALL:
        for _, after in oracle.every_candidate(before, name, multiple=8):
            oracle.assert_equivalent(before, after, feeds)
    return oracle.checked(net, outputs, *ALL)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 1), (3, 2), (2, 2)])
@pytest.mark.parametrize("length", [22, (22, 23)])
def test_same_padding_counts_the_dilation(mode, kernel, stride, length):
    net = Net()
    y = net.conv(net.input(2, 3, length), 5, kernel, dilations=[2], strides=[stride], auto_pad=mode)
    assert oracle.run(survives(net, y), net.feeds())[0][0].shape == (2, 5, 22 // stride)


def test_pads_are_never_written_beside_auto_pad():
    net = Net()
    padded = net.listed("Pad", net.input(1, 5, 12, 12), {"pads": [0, 0, 1, 1, 0, 0, 1, 1]})
    y = net.conv(padded, 6, strides=[2, 2], auto_pad="VALID")
    for after in (survives(net, y), oracle.checked(net, y, "pad-channels")):
        assert all({"pads", "auto_pad"} - {a.name for a in node.attribute} for node in oracle.nodes(after, "Conv"))


def test_zero_padding_ahead_of_a_max_pool_still_counts():
    net = Net()
    low = net.op("Conv", net.input(2, 3, 9), net.weight(5, 3, 3), net.constant([-100] * 5))
    y = net.op("MaxPool", net.listed("Pad", low, {"pads": [0, 0, 1, 0, 0, 1]}), kernel_shape=[2])
    assert not oracle.run(survives(net, y), net.feeds())[0][0][..., 0].any()


@pytest.mark.parametrize("op", ["Softmax", "ReduceMean", "LayerNormalization", "LpNormalization"])
def test_extra_channels_never_reach_an_operator_that_mixes_channels(op):
    net = Net()
    x = net.op("Transpose", net.conv(net.input(2, 3, 9), 5), perm=[0, 2, 1])
    attributes = {"axes": [-1]} if op == "ReduceMean" else {"axis": -1}
    y = net.op(op, x, *[net.weight(5)] * (op == "LayerNormalization"), **attributes)
    assert oracle.counts(survives(net, y))[op] == 1


def test_a_producer_with_a_second_consumer_stays():
    net = Net()
    padded = net.listed("Pad", net.input(2, 3, 8, 9), {"pads": [0, 0, 1, 1, 0, 0, 1, 1]})
    wide = net.conv(padded, 30, 3)
    after = survives(net, net.conv(padded, 4, 5), net.conv(wide, 4), net.op("Shape", wide))
    assert oracle.run(after, net.feeds())[0][2].tolist() == [2, 30, 8, 9]


def test_an_inner_tensor_that_is_an_output_keeps_its_name_and_shape():
    net = Net()
    inner = net.conv(net.input(2, 3, 11), 5)
    after = survives(net, inner, net.conv(net.op("Relu", inner), 4))
    assert (after.graph.output[0].name, oracle.run(after, net.feeds())[0][0].shape) == (inner, (2, 5, 9))


def test_outputs_keep_their_names_and_order():
    net = Net()
    x = net.input(2, 3, 11)
    outputs = [net.conv(x, 5), net.conv(x, 4, strides=[2]), x][::-1]
    assert [value.name for value in survives(net, *outputs).graph.output] == outputs


@pytest.mark.parametrize("aliased", [False, True])
def test_shared_weights_are_rewritten_once_and_stay_shared(aliased):
    net = Net()
    weights = net.weight(5, 3, 3)
    weights = net.op("Identity", weights) if aliased else weights
    outputs = [net.op("Conv", net.input(2, 3, 11), weights) for _ in range(2)]
    assert len({node.input[1] for node in oracle.nodes(survives(net, *outputs), "Conv")}) == 1


def test_shared_weights_are_not_edited_under_a_layer_that_keeps_them():
    net = Net()
    x, weights = net.input(2, 3, 11), net.weight(5, 3, 3)
    outputs = [net.op("Conv", x, weights, strides=[2]), net.op("Conv", x, weights)]
    survives(net, *outputs)
    after = oracle.checked(net, outputs, "fold-stride")
    assert net.values[weights] in after.graph.initializer
    assert oracle.nodes(after, "Conv")[1] == net.nodes[1]


def test_new_names_avoid_those_in_the_model():
    def build(taken):
        net = Net()
        y = net.conv(net.conv(net.input(2, 3, 11), 5), 4)
        for name in taken:
            y = net.op("Add", y, net.constant(net.random.random(), name=name))
        return net, y

    made = {name for node in oracle.checked(*build([]), *ALL).graph.node for name in (*node.input, *node.output)}
    taken = sorted(name for name in made if "/" in name)
    net, y = build(taken)
    after = oracle.checked(net, y, *ALL)
    assert taken
    assert len(oracle.stored(after)) == len(after.graph.initializer)
    oracle.assert_equivalent(after, oracle.forced(after, *ALL, multiple=64), net.feeds())


@pytest.mark.parametrize(("inputs", "outputs", "group"), [(16, 16, 2), (6, 10, 1), (6, 6, 1), (6, 9, 3)])
def test_transposed_weights_are_read_in_their_own_layout(inputs, outputs, group):
    net = Net()
    y = net.conv(net.input(2, inputs, 3, 7), outputs, [1, 5], transposed=True, group=group, strides=[1, 2])
    assert not oracle.nodes(survives(net, y), "ConvTranspose")


def test_groups_are_padded_one_by_one():
    net = Net()
    y = net.op("Add", net.conv(net.input(1, 136, 4, 4), 136, 1, group=4), net.weight(1, 136, 4, 4))
    survives(net, y)
    assert oracle.weight_shapes(oracle.checked(net, y, "pad-channels")) == [(160, 40, 1, 1)]


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [-1, -2])
def test_negative_axes_keep_their_meaning(opset, axis):
    net = Net(opset)
    x = net.conv(net.input(1, 3, 9), 7)
    ends = net.op("Softmax", x, axis=axis), net.op("Concat", x, x, axis=axis), net.op("ReduceMean", x, axes=[axis])
    assert oracle.run(survives(net, *ends, net.op("Squeeze", x, shapes=[(7, 7)] * 2)), net.feeds())[0][3].ndim == 2


@pytest.mark.parametrize(("version", "opset"), [(3, 9), (6, 11), (7, 13), (8, 18)])
def test_the_ir_version_and_the_opset_stay_and_new_nodes_fit_them(version, opset):
    net = Net(opset, storage="constant")
    before = net.model(net.conv(net.conv(net.input(2, 3, 11), 5, strides=[2]), 3))
    before.ir_version = version
    after = oracle.forced(before, *ALL)
    oracle.assert_equivalent(before, after, net.feeds())
    assert (after.ir_version, after.opset_import[0].version, after != before) == (version, opset, True)


@pytest.mark.parametrize("shape", [((2, 3), 3, (11, 14)), ((2, 3), 3, (4, 5), (5, 7), (6, 9))])
def test_sample_shapes_do_not_replace_dynamic_dimensions(shape):
    net = Net()
    before = net.model(net.conv(net.input(*shape, name="x"), 5))
    after = rewriter.optimize(before, passes=ALL, force=True, shapes={"x": net.shape("x")}).model
    assert after != before
    oracle.assert_equivalent(before, after, net.feeds())


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_half_precision_weights_are_rewritten_in_their_own_type(dtype):
    net = Net(22, dtype)
    y = net.same(net.batch_norm(net.op("Relu", net.same(net.input(2, 3, (11, 14)), 5))), 3)
    assert {tensor.data_type for tensor in survives(net, y).graph.initializer} == {dtype, TensorProto.INT64}


@pytest.mark.parametrize("grows_past_the_limit", [False, True])
def test_external_weights_move_to_another_folder_with_no_orphans(tmp_path, monkeypatch, grows_past_the_limit):
    net = Net()
    before = net.model(net.conv(net.input(2, 17, 5, 5), 17))
    source, target = tmp_path / "in.onnx", tmp_path / "other" / "out.onnx"
    target.parent.mkdir()
    onnx.save(
        onnx.ModelProto.FromString(before.SerializeToString()), source, save_as_external_data=not grows_past_the_limit
    )
    if grows_past_the_limit:
        monkeypatch.setattr(limits, "MAX_PROTOBUF_BYTES", source.stat().st_size + 100)
    rewriter.optimize(source, passes=["pad-channels"], force=True, verify=False).save(target)
    after = onnx.load(target)
    oracle.assert_equivalent(before, after, net.feeds())
    assert len(list(target.parent.iterdir())) == 2
    assert {t.name for t in after.graph.initializer} <= {name for node in after.graph.node for name in node.input}


def test_a_plugin_in_the_default_domain_is_an_untouched_border():
    net = Net()
    x = net.same(net.input(2, 3, 11), 5)
    plugin = net.op("Strange_TRT", x, shapes=net.shapes[x], blob=b"\xff\xfe\x00")
    before = net.model(net.same(plugin, 3))
    after = rewriter.optimize(before, passes=ALL, force=True).model
    assert oracle.nodes(after, "Strange_TRT") == oracle.nodes(before, "Strange_TRT")
    assert {len(shape) for shape in oracle.weight_shapes(after)} == {4}
    for model in (before, after):
        oracle.nodes(model, "Strange_TRT")[0].CopyFrom(helper.make_node("Softmax", [x], [plugin], axis=1))
    oracle.assert_equivalent(before, after, net.feeds())


def test_a_convolution_with_no_attributes_and_an_empty_bias_name():
    net = Net(storage="constant")
    after = survives(net, net.op("Conv", net.input(2, 3, 11), net.weight(5, 3, 3), ""))
    assert len(oracle.weight_shapes(after)[0]) == 4


def test_weights_from_an_input_are_reshaped_in_the_graph():
    net = Net()
    after = survives(net, net.op("Conv", net.input(2, 3, 11), net.input(5, 3, 3)))
    assert oracle.counts(after)["Unsqueeze"] == 2


def test_an_initializer_that_is_also_an_input_can_still_be_overridden():
    net = Net()
    weights = net.input(5, 3, 3)
    net.constant(np.zeros((5, 3, 3)), FP32, weights)
    after = survives(net, net.op("Conv", net.input(2, 3, 11), weights))
    assert oracle.run(after, net.feeds())[0][0].any()


def test_slices_with_steps_beside_our_own_crops():
    net = Net()
    x = net.conv(net.input(2, 3, (18, 21)), 5, transposed=True, strides=[3])
    x = net.listed("Slice", x, {"starts": [1], "ends": [-3], "axes": [2], "steps": [2]})
    y = net.listed("Slice", x, {"starts": [1, 2], "ends": [-1, 2**62], "axes": [1, 2]})
    assert oracle.run(survives(net, net.conv(y, 2)), net.feeds())[0][0].shape == (2, 2, 21)


def test_a_tiny_addend_ahead_of_a_logarithm_stays():
    net = Net()
    x = net.conv(net.input(2, 3, 11, name="x"), 5, bias=False)
    after = survives(net, net.conv(net.op("Log", net.op("Add", net.op("Abs", x), net.constant(1e-10))), 3))
    assert np.isfinite(oracle.run(after, [{"x": np.zeros((2, 3, 11), np.float32)}])[0][0]).all()
