"""The default target may be a Jetson's GPU, where added arithmetic costs far more than a launch saves."""

import pytest
from nets import Net
from onnx_text import parsed

import rewriter

_BLOCKS = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def _remarks(model, **options):
    report = rewriter.optimize(model, passes=["merge-chains"], verify=False, **options).report.to_dict()
    return [remark for remark in report["remarks"] if remark["pass"] == "merge-chains"]


def _pair(first, second, size=7, batch=1, attributes=""):
    inputs = first[0] if attributes else first[1]
    text = f"""(float[{batch},{inputs},{size},{size}] x) => (float[?,?,?,?] y) {{
        a = Conv{attributes}(x, u)  b = Conv(a, v)  y = Relu(b) }}"""
    return parsed(text, u=first, v=second)


@pytest.mark.parametrize(("inputs", "middle", "outputs", "size"), [(960, 320, 1280, 7), (32, 16, 96, 112)])
def test_a_bottleneck_is_left_to_the_tuner(inputs, middle, outputs, size):
    [remark] = _remarks(_pair((middle, inputs, 1, 1), (outputs, middle, 1, 1), size))
    assert remark["code"] == "worth-tuning" and "multiply-adds" in remark["message"]


def test_a_merge_that_saves_arithmetic_is_made():
    [remark] = _remarks(_pair((384, 64, 1, 1), (64, 384, 1, 1)))
    assert remark["code"] == "pays"


@pytest.mark.parametrize(("channels", "size", "code"), [(24, 56, "pays"), (96, 28, "worth-tuning")])
def test_a_separable_pair_is_merged_only_if_a_slow_card_gains_too(channels, size, code):
    model = _pair((channels, 1, 3, 3), (channels, channels, 1, 1), size, 4, f"<group={channels}, pads=[1,1,1,1]>")
    [remark] = _remarks(model)
    assert remark["code"] == code
    assert ("20 times slower" in remark["message"]) == (code == "worth-tuning")


def _mobilenet_v2(width, batch):
    net = Net()
    channels = max(round(32 * width / 8) * 8, 16)
    x = net.op("Relu", net.conv(net.input(batch, 3, 224, 224), channels, 3, strides=[2, 2], pads=[1] * 4))
    for expansion, outputs, repeats, stride in _BLOCKS:
        outputs = max(round(outputs * width / 8), 1) * 8
        for step in (stride, *[1] * (repeats - 1)):
            wide = channels * expansion
            y = net.op("Relu", net.conv(x, wide, 1)) if expansion > 1 else x
            y = net.op("Relu", net.conv(y, wide, 3, group=wide, strides=[step] * 2, pads=[1] * 4))
            y = net.conv(y, outputs, 1)
            x, channels = net.op("Add", x, y) if (step, channels) == (1, outputs) else y, outputs
    return net.model(net.op("Relu", net.conv(x, 1280, 1)))


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("width", [1, 0.5, 0.35])
def test_mobilenet_v2_keeps_its_bottlenecks(width, batch):
    codes = {remark["code"] for remark in _remarks(_mobilenet_v2(width, batch))}
    assert "worth-tuning" in codes and "pays" not in codes
