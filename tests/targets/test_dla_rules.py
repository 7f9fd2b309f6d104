"""What is predicted for single nodes and whole graphs, by chip, release and precision."""

import numpy as np
import pytest
from dla_models import Net, one_conv
from onnx import TensorProto, helper

import rewriter
from rewriter.engine import discovery
from rewriter.targets.dla.rules import RULES


def predicted(model, target="orin-dla", **settings):
    return rewriter.check(model, target=target, passes=[], **settings).dla


def codes(model, **settings):
    return [code.removeprefix("dla-") for node in predicted(model, **settings)["nodes"] for code in node["codes"]]


@pytest.mark.parametrize(
    ("code", "inside", "outside"),
    [
        ("kernel", ((1, 1, 1, 40), 1, (1, 32), {}), ((1, 1, 1, 40), 1, (1, 33), {})),
        ("stride", ((1, 1, 9, 9), 1, (1, 1), {"strides": [8, 8]}), ((1, 1, 9, 9), 1, (1, 1), {"strides": [1, 9]})),
        ("pad", ((1, 1, 9, 9), 1, (3, 3), {"pads": [2] * 4}), ((1, 1, 9, 9), 1, (3, 3), {"pads": [0, 0, 3, 0]})),
        (
            "dilation",
            ((1, 1, 1, 40), 1, (1, 2), {"dilations": [1, 32]}),
            ((1, 1, 1, 40), 1, (1, 2), {"dilations": [1, 33]}),
        ),
        ("channels", ((1, 1, 1, 1), 8192, (1, 1), {}), ((1, 1, 1, 1), 8193, (1, 1), {})),
        ("dimension", ((1, 1, 8192, 1), 1, (1, 1), {}), ((1, 1, 8193, 1), 1, (1, 1), {})),
        ("batch", ((4096, 1, 1, 1), 1, (1, 1), {}), ((4097, 1, 1, 1), 1, (1, 1), {})),
    ],
)
def test_each_limit_of_a_convolution_at_its_boundary(code, inside, outside):
    for (shape, outputs, kernel, attributes), expected in ((inside, []), (outside, [code])):
        assert codes(one_conv(shape, outputs, *kernel, **attributes)) == expected


def single(build):
    net = Net(2, 4, 8, 8)
    build(net)
    return net.model()


def sliced(net, axis=1):
    return net.op("Slice", "x", net.ints(0), net.ints(1), net.ints(axis))


def quantized(net, name="x"):
    scale = net.const(0.1), net.const(0, np.int8)
    return net.op("DequantizeLinear", net.op("QuantizeLinear", name, *scale), *scale)


def compared(net):
    return net.op("Cast", net.op("Greater", "x", net.const(0)), to=TensorProto.FLOAT)


@pytest.mark.parametrize(
    ("build", "settings", "expected"),
    [
        (sliced, {}, []),
        (sliced, {"target": "xavier-dla", "tensorrt_version": "8.2.1"}, ["slice"]),
        (sliced, {"tensorrt_version": "8.5", "precision": "int8"}, ["slice"]),
        (sliced, {"tensorrt_version": "8.6", "precision": "int8"}, []),
        (lambda n: sliced(n, 0), {}, ["slice"]),
        (lambda n: n.op("Softmax", "x"), {}, []),
        (lambda n: n.op("Softmax", "x"), {"target": "xavier-dla"}, ["softmax"]),
        (lambda n: n.op("Pad", "x", n.ints(*[0, 0, 1, 1] * 2)), {}, ["pad-layer"]),
        (lambda n: n.op("Pad", "x", n.ints(*[0, 0, 1, 1] * 2)), {"tensorrt_version": "10.4"}, []),
        (lambda n: n.op("Concat", "x", "x", axis=-3), {}, []),
        (lambda n: n.op("Concat", "x", "x", axis=3), {}, ["concat"]),
        (lambda n: n.op("Clip", "x", n.const(0), n.const(6)), {}, []),
        (lambda n: n.op("Clip", "x", n.const(0), n.const(128)), {}, ["clip"]),
        (lambda n: n.op("LRN", "x", size=11), {}, ["lrn"]),
        (lambda n: n.op("Resize", "x", "", n.const([1, 1, 5, 5]), mode="linear"), {}, ["resize"]),
        (lambda n: n.op("Resize", "x", "", n.const([1, 1, 5, 5])), {}, []),
        (lambda n: n.op("Mul", "x", sliced(n)), {}, ["broadcast"]),
        (lambda n: n.op("Reshape", sliced(n), n.ints(2, 4, 4, 4)), {}, ["shuffle"]),
        (lambda n: n.op("Reshape", "x", n.ints(2, 16, 4, 4)), {}, []),
        (lambda n: n.op("Mul", "x", n.weight(8, 8)), {}, ["broadcast"]),
        (lambda n: n.op("Mul", "x", n.weight(4, 8, 8)), {}, []),
        (lambda n: n.op("GlobalMaxPool", "x"), {}, []),
        (lambda n: n.op("GlobalMaxPool", "x"), {"tensorrt_version": "8.6"}, ["global-pool"]),
        (lambda n: n.op("ReduceMax", "x", axes=[0]), {}, ["global-pool"]),
        (compared, {"precision": "int8"}, []),
        (compared, {"precision": "int8", "tensorrt_version": "8.6"}, ["operator"]),
        (lambda n: n.op("AveragePool", "x", kernel_shape=[2, 2]), {"target": "xavier-dla"}, ["pool"]),
        (lambda n: n.op("AveragePool", "x", kernel_shape=[2, 2], count_include_pad=1), {"target": "xavier-dla"}, []),
        (lambda n: n.op("Relu", "x"), {"tensorrt_version": "11.4"}, ["strong-types"]),
        (lambda n: n.op("Erf", "x"), {}, ["operator"]),
        (lambda n: n.deconv("x", 4, 1, 24, 24), {}, ["deconv-kernel"]),
        (lambda n: n.deconv("x", 4, 1, 64, 1), {}, []),
        (quantized, {"precision": "int8"}, ["qdq", "qdq"]),
        (quantized, {"precision": "int8", "tensorrt_version": "11.4.1"}, []),
    ],
)
def test_operators(build, settings, expected):
    assert codes(single(build), **settings) == expected


@pytest.mark.parametrize("product", ["Gemm", "MatMul"])
def test_a_plain_classifier_passes(product):
    net = Net(2, 3, 2, 2)
    x = net.op("Flatten", net.op("AveragePool", net.conv("x", 3, 16, 1, 1), kernel_shape=[2, 2]))
    net.op("Add", net.op(product, x, net.weight(16, 10)), net.weight(10))
    result = rewriter.check(net.model(), target="orin-dla")
    assert result.passed
    assert (result.dla["subgraphs"], result.dla["fallbacks"]) == (1, 0)
    assert [finding.code for finding in result.findings] == ["dla-border-reshape"]


def test_weights_that_are_listed_as_inputs_are_constants():
    net = Net(1, 4, 4, 4)
    net.op("Clip", net.conv("x", 4, 4, 1, 1), net.const(0), net.const(6))
    model = net.model()
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in net.constants)
    assert (predicted(model)["flops_share"], codes(model)) == (1, [])


def quantized_chain():
    net, x = Net(1, 4, 4, 4), "x"
    for _ in range(3):
        x = net.op("Conv", quantized(net, x), quantized(net, net.weight(4, 4, 1, 1)))
    return net.model()


def test_a_quantizer_of_weights_is_no_subgraph():
    found = predicted(quantized_chain(), precision="int8", tensorrt_version="11.4.1")
    assert (found["subgraphs"], found["flops_share"], len(found["nodes"])) == (1, 1, 9)


def test_a_quantized_model_is_told_of_the_cache():
    findings = rewriter.check(quantized_chain(), target="orin-dla", precision="int8").findings
    whole = {finding.code: finding.fix for finding in findings if not finding.node}
    assert whole.keys() == {"dla-qdq", "dla-unused"}
    assert "--calibration-cache" in whole["dla-qdq"]


@pytest.mark.parametrize(
    ("build", "said", "unsaid"),
    [
        (lambda n: n.op("MatMul", "x", "x"), "either end", "constants"),
        (lambda n: n.op("Pad", "x", n.ints(*[0, 0, 1, 1] * 2), mode="reflect"), "reflect mode", "10.4"),
        (lambda n: n.op("ReduceMean", "x", axes=[1]), "either end", "pools"),
        (lambda n: n.op("Div", "x", "x"), "sources conflict", "constants"),
    ],
)
def test_advice_is_true_of_the_node(build, said, unsaid):
    (text,) = (f"{f.message} {f.fix}" for f in rewriter.check(single(build), target="orin-dla").findings if f.node)
    assert said in text
    assert unsaid not in text


def test_the_partition_is_in_running_order():
    net = Net(1, 4, 4, 4)
    x = net.conv(net.op("Exp", "x", name="first"), 4, 8, 1, 1, name="a")
    net.op("Add", net.op("Erf", net.op("Identity", x), name="between"), net.op("Relu", x, name="b"), name="c")
    dla = rewriter.optimize(net.model(), target="orin-dla", passes=[], verify=False).report.to_dict()["dla"]
    assert [tuple(segment.values()) for segment in dla["partition"][0]] == [
        ("gpu", ["first"], 0, 0),
        ("dla", ["a", "b"], 1024, 128),
        ("gpu", ["between"], 0, 256),
        ("dla", ["c"], 0, 256),
    ]
    assert [(each["node"], each["reasons"][0]["code"]) for each in dla["fallback_nodes"][0]] == [
        ("first", "dla-operator"),
        ("between", "dla-operator"),
    ]


def test_a_path_through_the_gpu_parts_neighbours():
    net = Net(1, 4, 4, 4)
    x = net.conv("x", 4, 4, 1, 1)
    net.op("Add", x, net.op("Erf", x))
    assert predicted(net.model())["subgraphs"] == 2


def test_subgraphs_beyond_the_limit_fall_back():
    net, x = Net(1, 4, 4, 4), "x"
    for _ in range(20):
        x = net.op("Erf", net.conv(x, 4, 4, 1, 1))
    found = predicted(net.model())
    assert (found["subgraphs"], found["subgraph_limit"], found["flops_share"]) == (20, 16, 0.8)


def test_dynamic_shapes_name_the_flags():
    result = rewriter.check(one_conv(("n", 4, 8, 8), 4, 1, 1), target="orin-dla")
    assert {f.code: f.fix for f in result.findings}["dla-dynamic-shape"] == "give --static --shape x:?x4x8x8"
    assert (result.dla["flops_share"], result.dla["optimized_static"]["flops_share"]) == (0, 1)
    assert result.passed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "tf32"}, "fp16 or int8"),
        ({"tensorrt_version": "11.1"}, "not known to support orin-dla"),
        ({"target": "xavier-dla", "tensorrt_version": "10.3"}, "8.2 to 8.5"),
        ({"tensorrt_version": "11.4.0"}, "11.4.1 does"),
        ({"tensorrt_version": "new"}, "cannot read the TensorRT version"),
        ({"dla_limits": {"cbuf_bank": 3}}, "did you mean 'cbuf_banks'"),
        ({"dla_limits": {"kernel": 0}}, "whole number from 1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(rewriter.InputError, match=message):
        predicted(single(sliced), **settings)


def test_every_rule_has_a_source_and_names_a_real_pass():
    assert all("https://" in rule.source for rule in RULES.values())
    assert discovery.repairers(discovery.select()).keys() <= {f"dla-{code}" for code in RULES}
