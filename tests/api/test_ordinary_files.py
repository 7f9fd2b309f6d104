"""Old opsets, weights that are listed as inputs, and sizes of -1."""

import onnx
import oracle
import pytest
from building import noise
from onnx_text import parsed

import rewriter
from rewriter.errors import InputError

_FOLDABLE = "p = Pad<pads=[0,0,1,1,0,0,1,1]>(x)  c = Conv(p, w)"


def _old(tail, opset):
    inputs = "float[1,8,12,12] x, float[8,8,3,3] w, float[8] g"
    text = f"({inputs}) => (float[1,8,?,?] y) {{ {_FOLDABLE}  y = {tail} }}"
    return parsed(text, opset, ir=3, w=(8, 8, 3, 3), g=[1.0] * 8)


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "tail", ["Upsample<scales=[1.0,1.0,2.0,2.0]>(c)", "BatchNormalization<spatial=1>(c, g, g, g, g)"]
)
def test_an_old_opset_is_converted_only_if_the_model_is_rewritten(opset, tail):
    before = _old(tail, opset)
    result = rewriter.optimize(before, passes=["fold-pad", "pad-channels"], multiple=16, force=True)
    assert result.model.opset_import[0].version == 9
    assert any(f"converted from opset {opset}" in note for note in result.report.to_dict()["notes"])
    onnx.checker.check_model(result.model, full_check=True)
    [expected], [actual] = (oracle.run(model, noise(before)) for model in (before, result.model))
    assert oracle.difference(expected, actual) < oracle.TOLERANCE
    assert rewriter.optimize(before, passes=["inline-if"]).model == before


def test_what_cannot_be_converted_is_named():
    with pytest.raises(InputError, match="opset 6 is too old; convert the model to opset 7"):
        rewriter.check(_old("Relu(c)", 6))
    with pytest.raises(InputError, match="BatchNormalization 'y' has parameters for each position"):
        rewriter.check(_old("BatchNormalization<spatial=0>(c, w, w, w, w)", 7))


def _listed(body):
    text = f"(float[8,45,56,56] x, float[45,45,3,3] w) => (float[8,45,56,56] y) {{ {body} }}"
    return parsed(text, 11, ir=6, w=(45, 45, 3, 3))


def test_the_flag_is_named_just_when_it_would_unlock_a_rewrite():
    model, settings = (
        _listed("c = Conv<pads=[1,1,1,1]>(x, w)  y = Conv<pads=[1,1,1,1]>(c, w)"),
        {"target": "tensorrt-rtx"},
    )
    [hint] = [each for each in rewriter.check(model, **settings).findings if each.code == "constant-weights"]
    assert hint.severity == "note" and "--constant-weights" in hint.fix
    assert not rewriter.optimize(model, verify=False, **settings).changed
    assert not rewriter.check(_listed("y = Relu(x)"), ignore=["runs-in-fp32"], **settings).findings

    result = rewriter.optimize(model, constant_weights=True, verify=False, **settings)
    assert result.report.to_dict()["rewrites"]
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert "w" not in oracle.stored(result.model)


@pytest.mark.parametrize("name", ["fold-width", "fold-stride", "deconv-to-conv"])
def test_sizes_of_minus_one_pass_the_full_check_afterwards(name):
    text = """(float[n,4,h,w] x) => (float[n,4,h,w] y) { a = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, u)
        b = Conv<pads=[1,1,1,1], strides=[2,2]>(a, v)  c = Conv<pads=[1,1,1,1]>(b, u)
        y = ConvTranspose<strides=[2,2]>(c, t) }"""
    before = parsed(text, u=(4, 4, 3, 3), v=(4, 4, 3, 3), t=(4, 4, 2, 2))
    feeds = noise(before, n=2, h=12, w=14)
    for axis in (0, 2, 3):
        before.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = -1
    before.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(before).graph.output[0])
    onnx.checker.check_model(before, full_check=True)
    after = oracle.forced(before, name)
    assert after.graph.node != before.graph.node
    onnx.checker.check_model(after, full_check=True)
    assert oracle.difference(*(oracle.run(model, feeds)[0] for model in (before, after))) < oracle.TOLERANCE
