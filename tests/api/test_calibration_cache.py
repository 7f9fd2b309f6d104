"""`--calibration-cache` from end to end: scales through the rewrites, the files, plans and `check`."""

import json
import struct

import numpy as np
import onnx
import pytest
from onnx_text import noise, parsed
from onnxruntime import quantization
from oracle import counts, run
from samples import command, contents, refused, write

import rewriter
from rewriter.api import result as result_module

DLA = {"target": "orin-dla"}
SPLITTING = {**DLA, "dla_limits": {"kernel": 2}}


def read(path):
    """As trtexec reads a cache."""
    _, *lines = path.read_text().splitlines()
    entries = [line.rpartition(":") for line in lines]
    return {name: struct.unpack(">f", bytes.fromhex(digits[1:9]))[0] for name, _, digits in entries}


def feeds(*shape):
    return [{"x": noise(*shape, seed=seed).astype(np.float32)} for seed in range(3)]


def float_net():
    text = """(float[1,8,16,16] x) => (float[1,8,16,16] y) {
        a = Conv<pads=[1,1,1,1]>(x, u, b)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        c = Conv(p, v, b)  k = Clip(c, low, high)  t = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(k, w)
        s = Sigmoid(t)  m = Mul(t, s)  j = Concat<axis=1>(m, r)  y = Conv(j, z) }"""
    weights = {"u": noise(8, 8, 3, 3) / 8, "v": noise(8, 8, 1, 1), "w": noise(8, 8, 4, 4) / 16, "z": noise(8, 16, 1, 1)}
    return parsed(text, b=noise(8) / 4, low=0.0, high=6.0, **weights)


def trained(body, io="(float[1,8,8,8] x) => (float[1,8,8,8] y)", **shapes):
    """As quantization-aware training exports: `[name]` stands for a tensor behind a Q/DQ pair of its own scale."""
    constants = {name: noise(*shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    lines = []
    for line in body.split(";"):
        for name, scale in STEPS.items():
            if f"[{name}]" in line:
                constants[f"{name}s"] = scale
                lines.append(f"{name}q = QuantizeLinear({name}, {name}s, zero)")
                lines.append(f"{name}d = DequantizeLinear({name}q, {name}s, zero)")
                line = line.replace(f"[{name}]", f"{name}d")
        lines.append(line)
    return parsed(f"{io} {{ {' '.join(lines)} }}", zero=np.int8(0), **constants)


STEPS = {"x": 1 / 32, "a": 3 / 64, "b": 5 / 128, "u": 1 / 128, "v": 1 / 128}
TWO_LAYERS = "c = Conv<pads=[1,1,1,1]>([x], [u]); a = Relu(c); y = Conv([a], [v])"


def two_layers():
    return trained(TWO_LAYERS, u=(8, 8, 3, 3), v=(8, 8, 1, 1))


@pytest.fixture
def convert(tmp_path):
    """Gives the model, the cache's scales and the report."""

    def converted(model, **settings):
        cache = tmp_path / "out.cache"
        result = rewriter.optimize(model, output=tmp_path / "out.onnx", calibration_cache=cache, **settings)
        return onnx.load(tmp_path / "out.onnx"), read(cache), result.report.to_dict()

    return converted


SYMMETRIC = {"ActivationSymmetric": True}
UINT8 = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}


@pytest.mark.parametrize(
    "options",
    [
        {},
        UINT8,
        {"per_channel": True, "extra_options": SYMMETRIC},
        {**UINT8, "extra_options": SYMMETRIC},
        {"extra_options": {"DedicatedQDQPair": True, "AddQDQPairToWeight": True}},
        {"extra_options": {"QDQKeepRemovableActivations": True}},
        {"extra_options": {"UseQDQContribOps": True}},
    ],
    ids=str,
)
def test_what_onnx_runtime_quantized_is_placed_like_the_float_model(options, convert, tmp_path):
    data, pending = feeds(1, 8, 16, 16), iter(feeds(1, 8, 16, 16))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(pending, None)

    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(write(float_net(), tmp_path / "float.onnx"), path, Reader(), **options)
    model, scales, report = convert(path, inputs=data, **DLA)
    expected = rewriter.optimize(float_net(), precision="int8", verify=False, **DLA)
    assert counts(model) == counts(expected.model) and report["rewrites"]
    assert report["dla"]["subgraphs"][-1] == 1 and not report["dla"]["fallback_nodes"][-1]
    assert scales.keys() == {"x", *(node.output[0] for node in model.graph.node)}
    pairs = zip(run(onnx.load(path), data), run(model, data), strict=True)
    error = max(np.linalg.norm(a[0] - b[0]) / np.linalg.norm(a[0]) for a, b in pairs)
    errors = report["calibration"]["errors"]
    assert errors["plain"] == {"y": pytest.approx(error, rel=0.05)} and error < 0.05 and 0 < errors["int8"]["y"] < 0.08
    assert "lossy" in report["conversions"]["--calibration-cache"]


def test_the_tensor_between_fused_layers_takes_the_relus_scale(convert):
    _, scales, report = convert(two_layers(), **DLA)
    assert scales == {"x": STEPS["x"], "c": STEPS["a"], "a": STEPS["a"]} and not report["calibration"]["missing"]


def test_partial_sums_are_missing_or_measured(convert):
    model, scales, report = convert(two_layers(), **SPLITTING)
    parts = [n.output[0] for n in model.graph.node if n.op_type == "Conv" and "lower-pads" not in n.name][:-1]
    assert len(parts) == 4 and set(parts) <= set(report["calibration"]["missing"]) and not scales.keys() & parts
    assert "missing-scales" in [finding["code"] for finding in report["findings"]]
    data = feeds(1, 8, 8, 8)
    model, scales, report = convert(two_layers(), inputs=data, **SPLITTING)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in parts)
    peaks = np.abs([outputs[1:] for outputs in run(model, data)]).max(axis=(0, 2, 3, 4, 5))
    assert [scales[name] for name in parts] == pytest.approx(peaks / 127, rel=1e-5)
    assert not report["calibration"]["missing"] and scales["a"] == STEPS["a"]


@pytest.mark.parametrize("name", ["pad-channels", "conv1d-to-conv2d"])
def test_renamed_tensors_keep_their_scales(name, convert):
    body = "c = Conv([x], [u]); a = Relu(c); b = Conv([a], [v]); y = Conv([b], w)"
    source = trained(body, "(float[1,32,8] x) => (float[1,32,8] y)", u=(20, 32, 1), v=(20, 20, 1), w=(32, 20, 1))
    model, scales, report = convert(source, passes=[name], force=True)
    layers = [node for node in model.graph.node if node.op_type == "Conv"]
    assert [scales[node.input[0]] for node in layers] == [STEPS[key] for key in "xab"]
    assert "a" not in scales and not report["calibration"]["missing"]


@pytest.mark.parametrize("is_quantized", [True, False])
def test_merged_layers_take_a_scale_only_if_it_covers_them_all(is_quantized, convert):
    body = (
        f"b = Conv(xd, u); a = Conv(xd, v); f = Neg([b]); g = Neg({'[a]' if is_quantized else 'a'}); y = Sum(f, g, n)"
    )
    source = trained(f"n = Neg([x]); {body}", u=(8, 8, 1, 1), v=(8, 8, 1, 1))
    model, scales, _ = convert(source, passes=["merge-siblings"], force=True)
    [merged] = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    assert scales.get(merged) == (STEPS["a"] if is_quantized else None) and scales["b"] == STEPS["b"]


def test_a_product_with_a_constant_has_a_bound(convert):
    source = trained("m = Mul([x], k); a = Sin(m); y = Neg([a])", k=(8, 1, 1))
    factor = np.abs(noise(8, 1, 1)).max()
    assert convert(source, passes=[])[1]["m"] == pytest.approx(STEPS["x"] * factor)


def test_what_was_left_in_floating_point_gets_no_scale(convert):
    body = "f = Conv([x], [u]); a = Conv(f, v); g = Mul([a], a); y = Concat<axis=1>(g, x)"
    source = trained(body, "(float[1,8,8,8] x) => (float[1,16,8,8] y)", u=(8, 8, 1, 1), v=(8, 8, 1, 1))
    _, scales, report = convert(source, inputs=feeds(1, 8, 8, 8), passes=[], **DLA)
    assert scales.keys() == {"x", "a"} and not report["calibration"]["missing"]


def test_a_reader_that_needs_other_values_keeps_a_relus_scale_from_its_input(convert):
    body = "c = Conv([x], [u]); a = Relu(c); s = Sigmoid(c); b = Mul([a], s); y = Conv([b], [v])"
    _, scales, report = convert(trained(body, u=(8, 8, 1, 1), v=(8, 8, 1, 1)), **DLA)
    assert report["calibration"]["missing"] == ["c"] and scales["s"] == pytest.approx(1 / 127)


def test_a_cut_keeps_the_scale_of_its_output(convert):
    model, scales, _ = convert(two_layers(), outputs=["a"], **DLA)
    assert counts(model) == {"Conv": 1, "Relu": 1} and scales["a"] == STEPS["a"]


def test_a_model_in_fp16_is_converted_and_measured(convert):
    text = """(float16[1,8,8,8] x) => (float16[1,8,8,8] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(i, s, z) y = Conv(d, w) }"""
    source = parsed(text, 19, np.float16, s=1 / 32, z=np.int8(0), i=(20 * noise(8, 8, 1, 1)).astype(np.int8))
    model, scales, report = convert(source, **DLA)
    assert scales == {"x": 1 / 32} and model.graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert 0.002 < report["calibration"]["errors"]["int8"]["y"] < 0.01


def test_a_large_error_is_a_finding(convert):
    report = convert(two_layers(), inputs={"x": 20 * noise(1, 8, 8, 8)}, **DLA)[2]
    assert "int8-error" in [finding["code"] for finding in report["findings"]]


@pytest.mark.parametrize(("release", "number"), [(None, 100300), ("8.5.2", 8502), ("10.7", 100700)])
def test_the_header_names_the_release(release, number, convert, tmp_path):
    report = convert(two_layers(), tensorrt_version=release, verify=False, **DLA)[2]
    assert (tmp_path / "out.cache").read_text().startswith(f"TRT-{number}-EntropyCalibration2\n")
    assert report["calibration"]["errors"] is None


def test_external_data_is_converted(convert, tmp_path):
    source = trained(
        TWO_LAYERS.replace("[v]", "v"), "(float[1,8,8,8] x) => (float[1,8,8,8] y)", u=(64, 8, 3, 3), v=(8, 64, 1, 1)
    )
    report = convert(write(source, tmp_path / "m.onnx", external=True), **DLA)[2]
    assert report["written"]["data"] and report["calibration"]["errors"]["plain"]["y"] < 0.1


def test_the_cache_is_written_only_with_its_model(tmp_path, monkeypatch):
    cache = tmp_path / "out.cache"
    result = rewriter.optimize(two_layers(), calibration_cache=cache, verify=False, **DLA)
    with pytest.raises(rewriter.InputError, match="it is the calibration cache"):
        result.save(cache)

    def full_disk(*args, **keywords):
        raise rewriter.InputError("no space left")

    with monkeypatch.context() as patch, pytest.raises(rewriter.InputError, match="no space"):
        patch.setattr(result_module, "save", full_disk)
        result.save(tmp_path / "out.onnx")
    assert not contents(tmp_path)
    result.save(tmp_path / "out.onnx")
    assert contents(tmp_path).keys() == {"out.onnx", "out.cache"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["m.onnx"], "both name"),
        (["out.onnx"], "both name"),
        (["weights.bin"], "external data"),
        (["nowhere/c"], "does not exist"),
        (["c", "--precision", "fp16"], "INT8 build"),
        (["c", "--target", "orin-dla", "--tensorrt-version", "11.4"], "no cache"),
        (["c", "--target", "tensorrt-rtx"], "no cache"),
        (["c", "--to-fp16"], "--to-fp16"),
        (["c", "--bench"], "--bench"),
    ],
)
def test_a_refusal_leaves_every_file_alone(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(two_layers(), "m.onnx", external=True)
    before = contents(tmp_path)
    assert cause in refused(capsys, "optimize", "m.onnx", "-o", "out.onnx", "--calibration-cache", *flags)
    assert contents(tmp_path) == before


def test_a_plan_replays_the_conversion(convert, tmp_path):
    plan = tmp_path / "plan.json"
    first = convert(two_layers(), save_plan=plan, verify=False, **SPLITTING)
    assert json.loads(plan.read_text())["settings"]["calibration_cache"] is True
    assert convert(two_layers(), plan=plan, verify=False)[:2] == first[:2]
    with pytest.raises(rewriter.InputError, match="--calibration-cache FILE"):
        rewriter.optimize(two_layers(), plan=plan)


def test_check_predicts_the_converted_model_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    check = ["check", write(two_layers(), "m.onnx"), "--target", "orin-dla"]
    assert "--calibration-cache m.cache" in command(capsys, *check)[1]
    status, out, _ = command(capsys, *check, "--calibration-cache", "c", "--format", "json")
    [found] = json.loads(out)["models"]
    assert (
        status == 1
        and found["dla"]["subgraphs"] == 1
        and found["dla"]["flops_share"] == 1
        and not found["dla"]["fallbacks"]
    )
    assert command(capsys, *check, "--calibration-cache", "c", "--fix")[0] == 2
    assert contents(tmp_path).keys() == {"m.onnx"}
    status, out, _ = command(capsys, "optimize", "m.onnx", "-o", "out.onnx", *check[2:], "--calibration-cache", "c")
    assert status == 0 and "--int8 --calib=c" in out
