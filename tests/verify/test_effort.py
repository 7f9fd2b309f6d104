"""Large inputs get few runs, and ONNX Runtime's own errors raise no alarm."""

import large_image
import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, Net
from onnx_text import parsed

import rewriter
from rewriter.runtime import runner
from rewriter.runtime.runner import Runner
from rewriter.verify import schedule

SHAPE = (1, 3, 180, 320)


@pytest.mark.parametrize("declared", [SHAPE, (1, 3, "h", "w")], ids=["static", "dynamic"])
def test_each_model_runs_twice_at_a_costly_size_and_the_rewrite_alone_at_a_small_one(declared, monkeypatch):
    sizes, run = [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda self, feed: sizes.extend(feed.values()) or run(self, feed))
    report = rewriter.optimize(large_image.upscaler(declared), shapes={"x": SHAPE}).report.to_dict()
    assert [step["evidence"] for step in report["rewrites"] if not step["tidies"]] == [["whole-model", "region"]]
    assert sum(np.prod(value.shape[2:]) >= 180 * 320 for value in sizes) == 4


def test_the_trials_of_a_costly_size_find_one_wrong_weight(monkeypatch):
    monkeypatch.setattr(schedule, "_COSTLY", 0)
    model = large_image.upscaler((1, 3, 24, 32))
    wrong = rewriter.optimize(model, verify=False).model
    tensor = max(wrong.graph.initializer, key=lambda each: len(each.raw_data))
    values = onnx.numpy_helper.to_array(tensor).copy()
    values.flat[np.argmax(abs(values))] *= 1.05
    tensor.raw_data = values.tobytes()
    assert rewriter.verify(model, wrong).outcome == "different"


def spectrum(frame, tail="y = Identity(s)"):
    return parsed(
        f"(float[1,16000,1] x) => (float[1,a,b,c] y) {{ s = STFT<onesided=1>(x, hop, window, size)  {tail} }}",
        hop=np.int64(160), window=np.hanning(frame + 1)[:-1], size=np.int64(frame), eps=1e-6, last=[-1],
    )  # fmt: skip


@pytest.mark.parametrize("frame", [400, 441, 512])
@pytest.mark.parametrize("tail", ["y = Identity(s)", "p = Mul(s, s) t = ReduceSum(p, last) e = Add(t, eps) y = Log(e)"])
def test_an_stft_of_any_length_agrees_with_its_convolution(frame, tail):
    result = rewriter.optimize(spectrum(frame, tail))
    assert not oracle.nodes(result.model, "STFT")
    assert result.report.to_dict()["verification"]["outcome"] == "equivalent"


def test_the_stft_is_held_to_the_usual_tolerance():
    model = spectrum(400)
    result = rewriter.optimize(model)
    [output] = result.report.to_dict()["verification"]["outputs"]
    assert output["tolerance"] == 1e-4 and output["error"] < 2e-5
    wrong = result.model
    basis = max(wrong.graph.initializer, key=lambda each: len(each.raw_data))
    basis.raw_data = (onnx.numpy_helper.to_array(basis) * np.float32(1.001)).tobytes()
    assert rewriter.verify(model, wrong).outcome == "different"


@pytest.mark.parametrize("storage", ["initializer", "constant"])
def test_half_weights_that_must_stay_in_a_file_are_widened_too(storage, monkeypatch):
    monkeypatch.setattr(runner, "MAX_PROTOBUF_BYTES", 64)
    net = Net(opset=22, dtype=BF16, storage=storage)
    result = rewriter.optimize(net.model(net.conv(net.input(1, 16, 20), 16)), passes=["conv1d-to-conv2d"], force=True)
    assert result.report.to_dict()["verification"]["message"].endswith("(computed in FP32)")
