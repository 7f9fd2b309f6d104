"""On the blocks of the benchmark, the classic cost model decides as the engine was measured to."""

from collections import Counter

import chart
import numpy as np
import oracle
import pytest
from blocks import BLOCKS
from nets import Net
from samples import ROOT

import rewriter

REWRITES = {
    "convnext-56": {"flatten-products": 2},  # and no Transpose is moved: at Myelin's border they are free
    "convnext-14": {"flatten-products": 2},
    "mix-ffn": {"matmul-to-conv": 4},
    "odd-heads": {"pad-channels": 4},
    "odd-width": {"pad-channels": 2},
    "pooling": {"split-concat-conv": 1},
    "reflect-2d": {"pads-to-concat": 3},
    "reflect-1d": {"pads-to-concat": 3, "conv1d-to-conv2d": 2},  # gathering so many taps loses
    "res2": {"conv1d-to-matmul": 1},
    "residual-norm": {},
    "float-shortcut": {},
    "dense": {"nest-concats": 2},
    "pyramid": {"split-concat-conv": 1},
    "stack-32": {},
    "late-norm": {"fold-affine-forward": 3},
    "glu": {"conv1d-to-conv2d": 1},
}


def report_of(model, **options):
    return rewriter.optimize(model, verify=False, **options).report.to_dict()


def rewrites(report):
    return Counter(step["pass"] for step in report["rewrites"] if not step["tidies"])


@pytest.mark.parametrize("name", REWRITES)
def test_a_block_gets_the_rewrites_that_won_and_an_estimate_near_their_gain(name):
    results, report = chart.Results(), report_of(BLOCKS[name].model("original"))
    results.read(ROOT / "benchmarks" / "results" / "blocks.json")
    assert rewrites(report) == REWRITES[name]
    assert results.speedup(name, "static", "tensorrt") == pytest.approx(report["estimate"]["speedup"]["value"], rel=0.2)


@pytest.mark.parametrize("name", BLOCKS)
def test_the_twins_of_a_block_are_exact(name):
    original = BLOCKS[name].model("original")
    shape = [dim.dim_value for dim in original.graph.input[0].type.tensor_type.shape.dim]
    feeds = [{"input": np.random.default_rng(0).standard_normal(shape, np.float32)}]
    [expected] = oracle.run(original, feeds)
    for form in BLOCKS[name].twins:
        [actual] = oracle.run(BLOCKS[name].model(form), feeds)
        assert oracle.difference(expected, actual) <= 1e-3, form  # ONNX Runtime's long means lose digits


def residual_steps(net, x, kernel):
    for _ in range(3):
        x = net.op("Add", net.same(net.op("LeakyRelu", x), net.shape(x)[1], kernel), x)
    return x


def test_the_parsers_reshapes_are_free_where_they_break_no_fusion():
    net = Net()
    report = report_of(net.model(residual_steps(net, net.same(net.input(1, 80, 6400), 128), 7)))
    assert not rewrites(report)
    [lifting] = (remark for remark in report["remarks"] if remark["pass"] == "conv1d-to-conv2d")
    assert lifting["code"] == "not-profitable"


def test_stacks_that_would_add_arithmetic_to_save_launches_are_left_to_the_tuner():
    net = Net()
    x = net.same(net.input(1, 80, 200), 64)
    report = report_of(net.model(net.op("Sum", *(residual_steps(net, x, kernel) for kernel in (3, 7, 11)))))
    assert not rewrites(report)
    assert {each["code"] for each in report["remarks"] if each["pass"] == "group-stacks"} == {"worth-tuning"}


@pytest.mark.parametrize("unit", [[], [1]], ids=["1D", "2D"])
def test_layers_with_reflect_padding_and_late_norms_lose_both(unit):
    net = Net()
    x = net.conv(net.input(16, 32, 400, *unit), 256, 1)
    for _ in range(3):
        padded = net.op("Pad", x, net.ints([0, 0, 1, *[0] * len(unit)] * 2), mode="reflect")
        x = net.batch_norm(net.op("Relu", net.conv(padded, 256, [3, *unit])))
    found = rewrites(report_of(net.model(net.conv(x, 32, 1))))
    assert found["pads-to-concat"] == found["fold-affine-forward"] == 3


def test_gathering_the_taps_of_large_layers_is_known_to_lose():
    assert not rewrites(report_of(BLOCKS["reflect-1d"].model("original"), passes=["conv1d-to-matmul"]))
