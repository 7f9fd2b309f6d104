"""Layer, RMS and group norms each get one spelling."""

import re
from contextlib import ExitStack

import numpy as np
import onnx
import oracle
import pytest
from building import needs_parser, parser_error
from idioms import form, in_half, is_left, model, tidied

import rewriter
from rewriter.engine import accuracy
from rewriter.graph.load import load
from rewriter.runtime.rounding import all_in_half
from rewriter.runtime.runner import Runner

_GAIN, _BIAS = "[1.5,-2.0,0.5,3.0,1.0,2.5]", "[0.1,0.2,-0.3,0.4,0.5,0.6]"
_VARIANCE = "m = MEAN(x); d = Sub(x, m); p = Pow(d, 2.0); v = MEAN(p); e = Add(v, 0.01); s = Sqrt(e)"
_AFFINE = f"t = Mul(n, {_GAIN}); y = Add(t, {_BIAS})"
_FOLDED = f"r = Reciprocal(s); i = Mul(r, {_GAIN}); u = Mul(x, i); w = Mul(m, i); o = Sub({_BIAS}, w); y = Add(u, o)"
LAYER = {
    "PyTorch and Paddle": f"{_VARIANCE}; n = Div(d, s); {_AFFINE}",
    "Mul": f"{_VARIANCE.replace('Pow(d, 2.0)', 'Mul(d, d)')}; n = Div(d, s); {_AFFINE}",
    "rsqrt": f"{_VARIANCE}; r = Div(1.0, s); n = Mul(d, r); {_AFFINE}",
    "Keras": f"{_VARIANCE}; {_FOLDED}",
    "Flax": f"""m = MEAN(x); p = Mul(x, x); q = MEAN(p); k = Mul(m, m); v = Sub(q, k); c = Max(0.0, v)
        e = Add(c, 0.01); s = Sqrt(e); {_FOLDED}""",
}
_ROOT = "p = Pow(x, 2.0); v = MEAN(p); e = Add(v, 0.01); s = Sqrt(e)"
RMS = {
    "dynamo and Paddle": f"{_ROOT}; r = Reciprocal(s); n = Mul(x, r); y = Mul(n, {_GAIN})",
    "TorchScript": f"{_ROOT}; r = Div(1.0, s); n = Mul(x, r); y = Mul({_GAIN}, n)",
    "Div": f"{_ROOT}; n = Div(x, s); y = Mul(n, {_GAIN})",
    "tf2onnx": f"{_ROOT.replace('Pow(x, 2.0)', 'Mul(x, x)')}; r = Reciprocal(s); i = Mul(r, {_GAIN}); y = Mul(x, i)",
    "Gemma": f"p = Pow(x, 2.0); v = MEAN(p); e = Add(v, 0.01); r = Pow(e, -0.5); n = Mul(x, r); y = Mul(n, {_GAIN})",
}


def _model(nodes, opset=17, axes="[3]", inputs="float[n,4,5,6] x"):
    if opset < 18:
        return model(nodes.replace("MEAN", f"ReduceMean<axes={axes}>"), inputs, opset)
    return model(re.sub(r"MEAN\((\w+)\)", rf"ReduceMean(\1, {axes})", nodes), inputs, opset)


@pytest.mark.parametrize("name", LAYER)
@pytest.mark.parametrize(("opset", "options"), [(13, {}), (18, {"tensorrt_version": "8.5"})])
def test_a_layer_norm_without_its_operator(name, opset, options):
    after = tidied(_model(LAYER[name], opset), **options)
    assert form(after) == form(_model(LAYER["PyTorch and Paddle"], opset))


@pytest.mark.parametrize("name", LAYER)
def test_a_layer_norm_becomes_its_operator(name):
    assert form(tidied(_model(LAYER[name]))) == form(model(f"y = LayerNormalization(x, {_GAIN}, {_BIAS})"))


def test_the_repair_goes_first_and_the_cleanup_alone_passes_check():
    before = _model(LAYER["Keras"])
    assert [step.pass_name for step in oracle.rewrite(before, "cleanup", "repairs")[1].steps] == ["fuse-layer-norms"]
    assert not rewriter.check(before).passed
    assert rewriter.check(before, passes=["cleanup"]).passed


@pytest.mark.parametrize("name", RMS)
@pytest.mark.parametrize(("opset", "options"), [(17, {}), (23, {}), (23, {"tensorrt_version": "10.14"})])
def test_an_rms_norm_without_its_operator(name, opset, options):
    assert form(tidied(_model(RMS[name], opset), **options)) == form(_model(RMS["dynamo and Paddle"], opset))


@pytest.mark.skipif(oracle.OLD_RUNTIME, reason="needs opset 23")
@pytest.mark.parametrize("name", RMS)
@pytest.mark.parametrize("options", [{"tensorrt_version": "10.15"}, {"target": "tensorrt-rtx"}])
def test_an_rms_norm_becomes_its_operator(name, options):
    after = tidied(_model(RMS[name], 23), **options)
    assert form(after) == form(model(f"y = RMSNormalization(x, {_GAIN})", opset=23))


@pytest.mark.parametrize(
    ("operator", "spelled", "release", "opset"),
    [
        (f"LayerNormalization<epsilon=0.01>(x, {_GAIN}, {_BIAS})", LAYER["PyTorch and Paddle"], "8.5", 17),
        (f"RMSNormalization<epsilon=0.01>(x, {_GAIN})", RMS["dynamo and Paddle"], "10.3", 23),
    ],
)
def test_the_repair_for_an_old_release_writes_the_same_spelling(operator, spelled, release, opset):
    settings = {"tensorrt_version": release, "precision": "tf32"}
    after = oracle.forced(model(f"y = {operator}", opset=opset), "cleanup", "repairs", **settings)
    assert form(after) == form(_model(spelled, opset))


@pytest.mark.skipif(oracle.OLD_RUNTIME, reason="needs opset 23")
@pytest.mark.parametrize("scale", [0, 1e-4, 1, 2e4])
def test_an_rms_norm_that_the_builder_may_run_in_fp16_does_not_overflow(scale):
    before = model(f"y = RMSNormalization<epsilon=1e-6>(x, {_GAIN})", opset=23)
    after = rewriter.optimize(before, tensorrt_version="10.3").model
    feed = {"x": np.random.default_rng(0).uniform(-scale, scale, (2, 4, 5, 6)).astype(np.float32)}
    with ExitStack() as cleanup:
        actual = Runner(load(after), cleanup, rounding=all_in_half)(feed)["y"]
    np.testing.assert_allclose(actual, oracle.run(before, [feed])[0][0], atol=0.02)


@pytest.mark.parametrize("nodes", [LAYER["rsqrt"], RMS["TorchScript"]])
def test_statistics_in_fp32_stay_so(nodes):
    nodes = f"x = Cast<to=1>(z); {nodes[: nodes.index('n = ')]} f = Mul({'d' if 'd =' in nodes else 'x'}, r)"
    before = _model(f"{nodes}; n = Cast<to=10>(f); y = Mul(n, float16[6])", 13, inputs="float16[n,4,5,6] z")
    after = onnx.shape_inference.infer_shapes(rewriter.optimize(before, passes=["cleanup"]).model)
    types = {value.name: value.type.tensor_type.elem_type for value in after.graph.value_info}
    assert form(after) != form(before)
    assert {types[node.output[0]] for node in oracle.nodes(after, "Pow", "ReduceMean", "Sqrt")} == {
        onnx.TensorProto.FLOAT
    }


def test_a_norm_in_fp16_gets_no_casts():
    nodes = in_half(f"{_ROOT}; r = Div(1.0, s); y = Mul(x, r)")
    after = rewriter.optimize(_model(nodes, inputs="float16[n,4,5,6] x"), passes=["cleanup"]).model
    assert oracle.counts(after) == {"Pow": 1, "ReduceMean": 1, "Add": 1, "Sqrt": 1, "Reciprocal": 1, "Mul": 1}


@pytest.mark.parametrize("opset", [13, 17])
def test_a_norm_over_a_dynamic_image_settles(opset):
    before = _model(f"{_VARIANCE}; r = Reciprocal(s); y = Mul(d, r)", opset, "[2,3]", "float[n,4,h,w] x")
    assert oracle.counts(tidied(before)) == {"GlobalAveragePool": 2, "Sub": 1, "Pow": 1, "Add": 1, "Sqrt": 1, "Div": 1}


@pytest.mark.parametrize(
    ("nodes", "axes"),
    [
        ("p = Pow(x, 2.0); v = MEAN(p); s = Sqrt(v); e = Add(s, 0.01); y = Div(x, e)", "[3]"),
        (f"{_ROOT}; r = Relu(x); y = Div(r, s)", "[3]"),
        (f"{_ROOT}; y = Div(x, s); y2 = Relu(v)", "[3]"),
        (f"{_VARIANCE}; y = Div(x, s)", "[3]"),
        (f"{_ROOT.replace('MEAN(p)', 'ReduceSum(p, [3])')}; y = Div(x, s)", "[3]"),
        (f"{_VARIANCE}; r = Reciprocal(s); y = Mul(d, r)", "[1]"),
    ],
    ids=["epsilon outside", "other data", "shared statistics", "not centered", "L2", "over the channels"],
)
def test_a_near_miss_stays(nodes, axes):
    assert is_left(_model(nodes, 23, axes), "unify-layer-norms", "unify-rms-norms", target="tensorrt-rtx")


def test_equal_layers_are_tried_in_fp16_once(monkeypatch):
    trials, rehearse = [], accuracy._rehearse
    monkeypatch.setattr(accuracy, "_rehearse", lambda *given: trials.append(rehearse(*given)))
    layer = f"{_VARIANCE}; n = Div(d, s); t = Mul(n, float[6]); o = Add(t, float[6]); z = Tanh(o)"
    layers = [re.sub(r"\b([a-z])\b", rf"\g<1>{i}", layer).replace(f"x{i}", f"z{i - 1}") for i in range(1, 7)]
    layers[-1] = layers[-1].replace("0.01", "0.02")
    after = oracle.forced(_model(f"{'; '.join(layers)}; y = Relu(z6)", inputs="float[n,4,5,6] z0"), "cleanup")
    assert (oracle.counts(after)["LayerNormalization"], len(trials)) == (6, 2)


_GAINS, _BIASES = "{1.5,-2,0.5,3}", "{0.1,0.2,-0.3,0.4}"
_BY_CHANNEL = f"t = Mul(r, float[4,1,1]{_GAINS}); y = Add(t, float[4,1,1]{_BIASES})"
_INSTANCE = "n = InstanceNormalization<epsilon=0.01>(g, [1.0,1.0], [0.0,0.0])"
_MOMENTS = f"{_VARIANCE.replace('(x', '(g')}; n = Div(d, s)"
_IN_GROUPS = f"t = Mul(n, float[2,2,1,1]{_GAINS}); o = Add(t, float[2,2,1,1]{_BIASES}); y = Reshape(o, [0,4,5,6])"
GROUP = {
    "PyTorch and Paddle": (f"g = Reshape(x, [0,2,-1]); {_INSTANCE}; r = Reshape(n, [0,4,5,6]); {_BY_CHANNEL}", ""),
    "five axes": (f"g = Reshape(x, [0,2,2,5,6]); {_INSTANCE}; {_IN_GROUPS}", ""),
    "moments": (f"g = Reshape(x, [0,2,-1]); {_MOMENTS}; r = Reshape(n, [0,4,5,6]); {_BY_CHANNEL}", "[2]"),
    "Keras": (f"g = Reshape(x, [0,2,2,5,6]); {_MOMENTS}; {_IN_GROUPS}", "[2,3,4]"),
}
_OPERATOR = f"y = GroupNormalization<num_groups=2, epsilon=0.01>(x, float[4]{_GAINS}, float[4]{_BIASES})"


def _group(name, opset=17):
    return _model(GROUP[name][0], opset, GROUP[name][1], "float[n,4,5,6] x => float[n,4,5,6] y")


@pytest.mark.parametrize("name", GROUP)
def test_a_group_norm_without_its_operator(name):
    after = tidied(_group(name, 21), tensorrt_version="10.3")
    assert form(after) == form(tidied(_group("PyTorch and Paddle", 21)))


def test_the_repair_spells_out_a_group_norm_in_the_same_way():
    after = tidied(model(_OPERATOR, opset=21), "cleanup", "repairs", tensorrt_version="10.3")
    assert form(after) == form(tidied(_group("PyTorch and Paddle", 21)))


@pytest.mark.parametrize("name", GROUP)
def test_a_group_norm_becomes_its_operator(name):
    assert form(tidied(_group(name, 21), tensorrt_version="10.9")) == form(model(_OPERATOR, opset=21))


def test_the_operator_of_opset_18_is_not_written():
    assert is_left(_group("PyTorch and Paddle", 18), "unify-group-norms", target="tensorrt-rtx")


def test_no_instance_norm_is_brought_in_where_it_may_be_a_plugin():
    assert "InstanceNormalization" not in oracle.counts(tidied(_group("moments")))


@pytest.mark.parametrize("options", [{"tensorrt_version": "10.9"}, {}])
def test_a_group_norm_of_a_dynamic_image(options):
    nodes = f"g = Reshape(x, [0,2,-1]); {_INSTANCE}; l = Shape(x); r = Reshape(n, l); {_BY_CHANNEL}"
    after = tidied(model(nodes, "float[n,4,h,w] x => float[n,4,h,w] y", 21), **options)
    assert (oracle.counts(after) == {"GroupNormalization": 1}) == bool(options)


def test_a_group_for_each_channel_is_an_instance_norm():
    nodes = (
        GROUP["PyTorch and Paddle"][0]
        .replace("0,2,-1", "0,4,-1")
        .replace("[1.0,1.0], [0.0,0.0]", "float[4]{1}, float[4]{0}")
    )
    assert oracle.counts(tidied(model(nodes))) == {"InstanceNormalization": 1}


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [("float[4,1,1]" + _GAINS, "float[6]", {"Mul": 1, "Add": 1}), ("float[4,1,1]" + _BIASES, "x", {"Add": 1})],
)
def test_what_is_not_by_channel_follows_the_operator(old, new, left):
    after = tidied(model(GROUP["PyTorch and Paddle"][0].replace(old, new), opset=21), target="tensorrt-rtx")
    assert oracle.counts(after) == {"GroupNormalization": 1, **left}


@pytest.mark.parametrize(
    "nodes",
    [
        f"g = Reshape(x, [1,2,-1]); {_INSTANCE}; y = Reshape(n, [2,4,5,6])",
        f"g = Reshape(x, [2,2,-1]); {_INSTANCE}; y = Reshape(n, [2,4,6,5])",
        "g = Reshape(x, [2,3,-1]); n = InstanceNormalization(g, float[3]{1}, float[3]{0}); y = Reshape(n, [2,4,5,6])",
    ],
    ids=["across the batch", "another shape", "across channels"],
)
def test_what_is_no_group_norm_stays(nodes):
    assert is_left(model(nodes, "float[2,4,5,6] x", 21), "unify-group-norms", target="tensorrt-rtx")


@needs_parser
def test_the_operators_parse():
    for before in (_model(RMS["Div"], 23), _group("Keras", 21), _group("Keras")):
        assert parser_error(oracle.forced(before, "cleanup", target="tensorrt-rtx")) is None
