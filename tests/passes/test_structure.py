"""What must hold for every pass beyond equal values: few nodes, stable output, and a reason for each refusal."""

import os
import subprocess
import sys

import onnx
import oracle
import pytest
from nets import Net

import rewriter

# For each pass: the input's shape, the output channels and the attributes of a convolution that it rewrites.
LAYERS = {
    "conv1d-to-conv2d": ((2, 4, (12, 15)), 6, {}),
    "deconv-to-conv": ((2, 4, 5, (6, 7)), 3, {"transposed": True, "strides": [2, 2]}),
    "fold-dilation": ((2, 4, (40, 45)), 6, {"dilations": [16]}),
    "fold-stride": ((2, 3, 9, (12, 15)), 6, {"strides": [2, 2]}),
    "conv3d-to-conv2d": ((2, 3, (5, 6), 4, 4), 6, {}),
    "fold-width": ((2, 3, 5, (12, 15)), 2, {}),
    "merge-groups": ((2, 8, 5, (6, 7)), 8, {"group": 4}),
    "pad-channels": ((2, 3, 5, (6, 7)), 6, {}),
}
each_pass = pytest.mark.parametrize("name", LAYERS)


def layer(name, **options):
    shape, outputs, attributes = LAYERS[name]
    net = Net(**options)
    return net, net.op("Relu", net.conv(net.input(*shape), outputs, **attributes))


def all_layers():
    net = Net()
    return net, [net.conv(net.input(*shape), outputs, **attributes) for shape, outputs, attributes in LAYERS.values()]


@each_pass
def test_a_second_forced_run_changes_nothing(name):
    once = oracle.checked(*layer(name), name)
    assert oracle.forced(once, name) == once


@pytest.mark.parametrize("force", [False, True])
def test_a_second_run_of_all_passes_changes_nothing(force):
    net, outputs = all_layers()
    stem = net.op("Relu", net.conv(net.input(32, 3, 224, 224), 45, 7, strides=[2, 2]))
    outputs.append(net.conv(net.same(stem, 90), 1, 2, transposed=True, strides=[2, 2]))
    options = {"passes": oracle.ALL_PASSES, "target": "tensorrt-rtx", "force": force, "verify": False}
    first = rewriter.optimize(net.model(*outputs), **options)
    assert first.changed
    assert not rewriter.optimize(first.model, **options).changed


def test_the_same_input_gives_the_same_bytes_whatever_the_hash_seed(tmp_path):
    net, outputs = all_layers()
    onnx.save(net.model(*outputs), tmp_path / "in.onnx")
    code = "import rewriter, sys; rewriter.optimize('in.onnx', force=True, verify=False).save(sys.argv[1])"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", code, f"{seed}.onnx"], cwd=tmp_path, env=environment, check=True)
    assert (
        (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes() != (tmp_path / "in.onnx").read_bytes()
    )


@each_pass
@pytest.mark.parametrize("storage", ["initializer", "constant", "subgraph"])
def test_no_old_weight_or_dead_node_is_left(name, storage):
    after = oracle.checked(*layer(name, storage=storage), name)
    read = {tensor for node in after.graph.node for tensor in node.input} | {after.graph.output[0].name}
    assert all(tensor.name in read for tensor in after.graph.initializer)
    assert all(read.intersection(node.output) for node in after.graph.node)


@pytest.mark.parametrize("width", [16, 18, (16, 19)])
def test_a_stack_folds_once(width):
    net = Net()
    x = net.op("Sigmoid", net.same(net.input(2, 3, 5, width), 4))
    y = net.same(net.op("Add", x, net.batch_norm(net.same(x, 4))), 2)
    after = oracle.checked(net, y, "fold-width")
    masks = int(width != 16)  # the mask of the surplus positions is folded too
    assert oracle.counts(after)["Transpose"] == 2 + masks
    assert oracle.counts(after)["Where"] == 2 * masks


def test_the_surplus_positions_of_a_folded_stack_are_masked():
    net = Net()
    sizes = net.op("Abs", net.conv(net.input(2, 3, 5, 13), 4, 1, bias=False))
    x = net.op("Log", net.op("Add", sizes, net.constant(1e-3)))
    assert oracle.counts(oracle.checked(net, net.conv(x, 2, 2), "fold-width"))["Where"] == 1


@pytest.mark.parametrize("opset", [13, 18])
def test_the_rank_stays_known_to_onnx_after_a_reshape_by_a_computed_shape(opset):
    net = Net(opset)
    x = net.input((1, 2), 4, (5, 6), (7, 9))
    skip = net.conv(x, 4, 2, transposed=True, strides=[2, 2])
    y = net.op("Resize", x, "", "", net.op("Shape", skip), shapes=net.shapes[skip])
    assert rewriter.verify(net.model(y), oracle.checked(net, y, "deconv-to-conv"))


def test_a_dilation_that_divides_the_length_folds_without_a_copy():
    net = Net()
    y = net.conv(net.input(2, 4, 64), 4, 7, dilations=[12], pads=[36, 36])
    assert oracle.counts(oracle.checked(net, y, "fold-dilation")) == {"Reshape": 2, "Conv": 1}


def test_a_quantized_dilation_is_not_folded():
    net = Net()
    model = net.model(net.conv(net.qdq(net.input(2, 4, 64)), 4, dilations=[16]))
    assert oracle.refusals(model, "fold-dilation") == {"quantization-would-change"}


def test_an_activation_stays_next_to_its_convolution():
    after = oracle.checked(*layer("deconv-to-conv"), "deconv-to-conv", multiple=4)
    assert oracle.nodes(after, "Relu")[0].input == oracle.nodes(after, "Conv")[0].output


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "conv1d-to-conv2d"])
def test_weights_from_an_input_are_refused(name):
    shape, outputs, attributes = LAYERS[name]
    net, attributes = Net(), dict(attributes)
    transposed, x = attributes.pop("transposed", False), net.input(*shape)
    weights = net.input(*net.conv_weights(x, outputs, 3, attributes.get("group", 1), transposed))
    model = net.model(net.op("ConvTranspose" if transposed else "Conv", x, weights, **attributes))
    assert oracle.refusals(model, name) == {"weights-not-constant"}
    assert oracle.forced(model, name) == model


@pytest.mark.parametrize(
    ("name", "code", "opset", "shape", "outputs", "attributes"),
    [
        ("pad-channels", "already-aligned", 17, (1, 8, 5, 5), 16, {}),
        ("merge-groups", "already-wide", 17, (1, 512, 3, 3), 512, {"group": 2}),
        ("fold-stride", "pad-exceeds-kernel", 17, (1, 3, 9), 4, {"strides": [2], "pads": [3, 0]}),
        ("fold-width", "pad-exceeds-kernel", 17, (1, 3, 9), 4, {"pads": [0, 3]}),
        ("fold-width", "opset-too-old", 9, (1, 3, (9, 10)), 4, {}),
        ("fold-dilation", "uneven-padding", 17, (1, 3, 40), 4, {"dilations": [16], "pads": [1, 0]}),
        ("conv3d-to-conv2d", "too-large", 17, (1, 1, 70, 2, 2), 1, {"kernel": [65, 1, 1]}),
        ("deconv-to-conv", "runtimes-disagree", 17, (1, 2, (8, 9)), 2, {"transposed": True, "output_shape": [10]}),
    ],
)
def test_a_refusal_has_a_code_and_changes_nothing(name, code, opset, shape, outputs, attributes):
    net = Net(opset)
    model = net.model(net.conv(net.input(*shape), outputs, **attributes))
    assert oracle.refusals(model, name) == {code}
    assert oracle.forced(model, name) == model
