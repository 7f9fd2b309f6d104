"""fold-outputs, fold-resize and gather-taps: every candidate against ONNX Runtime, and the forms to be reached."""

import oracle
import pytest
from folding import SEEDS, activation, candidates, chosen, copies
from hypothesis import given
from nets import FP32, Net
from random_graphs import random_input, random_net, random_window

import rewriter


def resized(net, x, scales, **attributes):
    scales = net.constant([1, 1, *scales], FP32)
    if net.opset < 11:
        return net.op("Upsample" if net.opset < 10 else "Resize", x, scales)
    return net.op("Resize", x, net.constant([], FP32) if net.opset < 13 else "", scales, **attributes)


@given(SEEDS)
def test_a_thin_layer_of_any_geometry_is_computed_in_blocks(rng):
    net, rank = random_net(rng), rng.choice([1, 2, 2, 3])
    kernel, attributes, least = random_window(rng, rank, False)
    x = random_input(rng, net, rng.choice([1, 3, 5]), least)
    y = activation(rng, net, net.conv(x, rng.choice([1, 2, 3, 8]), kernel, rng.random() < 0.7, **attributes))
    for _, after in candidates(net, y, "fold-outputs"):
        (conv,) = oracle.nodes(after, "Conv")
        assert conv.input[0] == x
        assert oracle.weight_shapes(after)[0][0] > net.shape(y)[1]


@given(SEEDS)
def test_random_stacks(rng):
    net, rank = random_net(rng), rng.choice([1, 2])
    y = net.input(rng.choice([2, (1, 3)]), 3, *[rng.choice([32, 48, 36]) for _ in range(rank)])
    if rng.random() < 0.3:
        stride = rng.choice([1, 2, 4])
        y = net.conv(y, 4, stride + 2, transposed=True, strides=[stride] + [1] * (rank - 1), pads=[1] * 2 * rank)
    for _ in range(3):
        kernel, dilation = rng.choice([1, 2, 3]), rng.choice([1, 1, 2])
        total = (kernel - 1) * dilation
        begins = [rng.randint(0, total) for _ in range(rank)]
        ends = [total - begin if rng.random() < 0.9 else 0 for begin in begins]
        window = {"pads": begins + ends, "dilations": [dilation] * rank, "strides": [rng.choice([1, 1, 1, 2])] * rank}
        y = activation(rng, net, net.conv(y, rng.choice([2, 3, 10]), kernel, **window))
        if rng.random() < 0.25:
            y = net.op("Add", y, net.same(net.op("Tanh", y), net.shape(y)[1]))
        if rng.random() < 0.3 and min(net.shape(y)[2:]) > 15:
            y = net.op("MaxPool", y, kernel_shape=[2] * rank, strides=[2] * rank)
    for _, after in candidates(net, y, "fold-outputs"):
        assert not oracle.nodes(after, "Pad", "Where")
        assert oracle.counts(after)["Transpose"] <= oracle.counts(net.model(y))["Transpose"] + 1


def test_a_stack_is_entered_by_a_stride_and_left_by_a_transposed_convolution():
    net = Net()
    y = net.input((1, 2), 16, 64)
    for _ in range(3):
        y = net.op("Relu", net.same(y, 16, 7))
    after = chosen(net, y, "fold-outputs", block="4", last="1")
    assert [node.op_type for node in after.graph.node] == ["Conv", "Relu", "Conv", "Relu", "ConvTranspose", "Relu"]
    assert oracle.weight_shapes(after) == [(64, 16, 10), (64, 64, 3), (64, 16, 10)]


def test_max_pools_leave_the_fold():
    net = Net()
    y = net.input(2, 1, 128)
    for width in (16, 32, 64, 128):
        y = net.op("MaxPool", net.op("Relu", net.same(y, width, 9)), kernel_shape=[2], strides=[2])
    after = chosen(net, y, "fold-outputs", block="8", last="2")
    assert not copies(after)
    assert (oracle.counts(after)["Max"], oracle.counts(after)["MaxPool"]) == (3, 1)


def test_a_layer_too_wide_to_stay_folded_leaves_before_its_pool():
    net = Net()
    y = net.same(net.op("Relu", net.same(net.input(1, 2, 32), 32)), 96)
    found = candidates(net, net.op("MaxPool", y, kernel_shape=[2], strides=[2]), "fold-outputs")
    assert [params for params, _ in found] == [{"block": "4", "last": "1"}, {"block": "2", "last": "1"}]
    assert not any(copies(after) for _, after in found)


def test_a_strided_layer_leaves_the_fold_and_a_later_pool_stays_as_it_is():
    net = Net()
    y = net.same(net.op("Relu", net.same(net.input(1, 2, 32), 32)), 16, strides=[2])
    after = chosen(net, net.op("MaxPool", y, kernel_shape=[3]), "fold-outputs", block="2", last="1")
    assert [node.op_type for node in after.graph.node] == ["Conv", "Relu", "Conv", "MaxPool"]


def test_a_stack_ends_at_a_tensor_that_is_also_an_output():
    net = Net()
    middle = net.same(net.op("Relu", net.same(net.input(1, 2, 32), 16)), 16)
    after = oracle.checked(net, [middle, net.same(middle, 16)], "fold-outputs")
    assert [node.op_type for node in after.graph.node] == ["Conv", "Relu", "ConvTranspose", "Conv"]


def test_one_model_with_blocks_serves_every_size():
    net = Net()
    before = net.model(net.same(net.input(1, 4, (8, 9), (8, 11), name="x"), 3))
    feeds = [{"x": net.random.standard_normal((1, 4, n, 11 - n), "float32")} for n in range(1, 11)]
    found = {params["block"]: after for params, after in oracle.every_candidate(before, "fold-outputs")}
    assert list(found) == ["2x2", "2x4", "4x4"]
    for after in found.values():
        oracle.assert_equivalent(before, after, feeds)


def test_quantized_layers_keep_their_quantizers():
    net = Net()
    y = net.qdq(net.input(1, 4, 16, 16))
    for outputs, inputs in ((16, 4), (16, 16)):
        weights = net.quantized_weight((outputs, inputs, 3, 3), axis=0)
        y = net.qdq(net.op("Relu", net.op("Conv", y, weights, pads=[1] * 4)))
    after = chosen(net, y, "fold-outputs", block="1x4", last="1x1")
    makers = {node.output[0]: node.op_type for node in after.graph.node}
    layers = oracle.nodes(after, "Conv", "ConvTranspose")
    assert {makers[name] for node in layers for name in node.input} == {"DequantizeLinear"}


@given(SEEDS)
def test_a_nearest_resize_is_merged_into_a_layer_of_any_geometry(rng):
    net, rank = random_net(rng), rng.choice([1, 2])
    net.dtype = FP32  # sums of taps are rounded to the weights' type
    kernel, attributes, least = random_window(rng, rank, False)
    scales = [rng.choice([2, 2, 3, 4]), rng.choice([1, 2])][:rank]
    y = activation(rng, net, resized(net, random_input(rng, net, 3, least), scales))
    y = activation(rng, net, net.conv(y, rng.choice([2, 9]), kernel, rng.random() < 0.7, **attributes))
    y = net.same(y, 3) if rng.random() < 0.5 else y
    found = candidates(net, y, "fold-resize")
    assert found or oracle.refusals(net.model(y), "fold-resize")
    assert not any(oracle.nodes(after, "Resize", "Upsample") for _, after in found)


@pytest.mark.parametrize("grid", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_only_resizes_that_repeat_pixels_are_merged(grid, rounding):
    net = Net()
    x = net.input(1, 2, 5, 4)
    y = net.same(resized(net, x, [2, 3], coordinate_transformation_mode=grid, nearest_mode=rounding), 9)
    repeats = (grid, rounding) == ("asymmetric", "floor") or ("half" in grid and "round" in rounding)
    assert bool(candidates(net, y, "fold-resize")) == repeats
    assert oracle.refusals(net.model(y), "fold-resize") == (set() if repeats else {"uneven-resize"})


def test_a_scale_that_only_rounds_to_a_whole_one_is_refused():
    net = Net()
    y = net.same(resized(net, net.input(1, 2, 9), [2.1]), 9)
    assert oracle.refusals(net.model(y), "fold-resize") == {"not-whole-scales"}


def test_a_resize_by_sizes_is_merged():
    net = Net()
    y = net.op("Resize", net.input(1, 3, 4, 5), "", "", net.ints([1, 3, 8, 15]))
    after = chosen(net, net.same(y, 9), "fold-resize", form="transposed", block="1x1")
    assert oracle.weight_shapes(after) == [(3, 9, 4, 5)]


@pytest.mark.parametrize(("lengths", "cuts"), [((6, 8), []), (((6, 7), (8, 5)), ["Slice"])])
def test_an_upsampler_stays_folded_through_its_output_layer(lengths, cuts):
    net = Net()
    y = net.op("LeakyRelu", net.same(resized(net, net.input(1, 16, *lengths), [2, 2]), 16))
    after = chosen(net, net.same(y, 3), "fold-resize", form="folded", block="4x4")
    assert oracle.weight_shapes(after) == [(64, 16, 3, 3), (48, 64, 4, 4)]
    assert copies(after) == ["Transpose", *cuts]


@given(SEEDS)
def test_the_taps_of_any_filter_bank_are_gathered_with_no_copy(rng):
    net, kernel = random_net(rng), rng.choice([64, 65, 100, 256])
    pads = [rng.choice([0, 1, 16, kernel // 2, rng.randrange(kernel)]) for _ in range(2)]
    length = max(kernel - sum(pads), 1) + rng.randrange(70)
    x = net.input(2, rng.choice([1, 2, 3]), rng.choice([length, (length, length + rng.randrange(1, 40))]))
    y = net.conv(x, 5, kernel, rng.random() < 0.5, strides=[rng.choice([1, 2, 5, 12, 16, 48, 128])], pads=pads)
    found = candidates(net, y, "gather-taps")
    assert found
    for _, after in found:
        assert not copies(after)
        assert oracle.weight_shapes(after)[1][1] % 8 == 0


@given(SEEDS)
def test_the_taps_of_any_stem_are_gathered_with_no_copy(rng):
    net, kernel = random_net(rng), [rng.choice([5, 7, 8, 16]) for _ in range(2)]
    pads = [rng.randrange(size) for size in kernel * 2]
    x = random_input(rng, net, rng.choice([3, 4]), kernel)
    found = candidates(net, net.conv(x, 5, kernel, strides=[rng.choice([2, 4, 6]), 2], pads=pads), "gather-taps")
    assert found
    assert not any(copies(after) for _, after in found)


def test_one_model_with_gathered_taps_serves_every_length():
    net = Net()
    before = net.model(net.conv(net.input(1, 1, (40, 41), name="x"), 3, 70, strides=[24], pads=[35, 34]))
    feeds = [{"x": net.random.standard_normal((1, 1, length), "float32")} for length in range(1, 60)]
    found = {params["block"]: after for params, after in oracle.every_candidate(before, "gather-taps")}
    assert list(found) == ["8", "16", "32"]
    for after in found.values():
        oracle.assert_equivalent(before, after, feeds)


def test_a_patch_embedding_stays_on_the_dla_in_two_strides():
    net = Net()
    before = net.model(net.conv(net.input(1, 3, 64, 64), 32, 16, strides=[16, 16]))
    after = rewriter.optimize(before, target="orin-dla").model
    assert [node.op_type for node in after.graph.node] == ["Conv", "Conv"]
    assert max(max(oracle.attribute(node, "strides")) for node in after.graph.node) <= 8


def test_the_filters_of_an_stft_share_their_gathered_taps():
    net = Net()
    x = net.input(2, 1, 400)
    y = net.op("Mul", *(net.conv(x, 9, 128, strides=[32]) for _ in range(2)))
    assert oracle.weight_shapes(chosen(net, y, "gather-taps", block="32")) == [(32, 1, 32), (9, 32, 4), (9, 32, 4)]


def test_gathered_taps_and_split_kernels_are_not_merged_again():
    net = Net()
    before = net.model(net.conv(net.input(2, 1, 400), 9, 128, strides=[32]))
    assert oracle.counts(oracle.forced(before, "gather-taps", "merge-chains")) == {"Conv": 2}
    net = Net()
    split = chosen(net, net.conv(net.input(1, 2, 90), 3, 40, pads=[39, 39]), "fold-width", taps=32)
    assert not oracle.rewrite(split, "merge-branches")[1].steps
