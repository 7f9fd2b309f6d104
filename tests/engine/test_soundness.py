"""No pass, built in or not, makes a model invalid, unbuildable or unable to run at a given shape."""

import numpy as np
import onnx
import oracle
import pytest
from building import needs_parser, noise, parser_error
from onnx_text import parsed

import rewriter
from rewriter.pass_api import Candidate, Pass

_RELU = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { y = Relu(x) }"


class Writes(Pass):
    """Replaces a Relu by what `write` makes of its input."""

    def __init__(self, write):
        self.write = write

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Relu":
                yield Candidate([node], lambda e, n=node: e.replace(n.outputs[0], self.write(e, n.inputs[0])), "write")


def _remarks(result):
    return {remark["code"] for remark in result.report.to_dict()["remarks"]}


def _written(write, opset=20, **options):
    return rewriter.optimize(parsed(_RELU, opset, ir=9), passes=[Writes(write)], force=True, verify=False, **options)


@pytest.mark.parametrize(
    "write",
    [
        lambda e, x: e.op("Slice", x, e.store(np.int32([0])), e.store(np.int32([8])), e.ints([2])),
        lambda e, x: e.op("Max", x, e.store(np.float16(0))),
        lambda e, x: e.op("Cast", e.op("Sigmoid", e.op("Cast", x, to=7)), to=1),
        lambda e, x: e.op("Max", x, e.literal(np.zeros(3), x)),
    ],
    ids=["mixed indices", "mixed floats", "a type outside the constraint", "shapes that do not broadcast"],
)
def test_an_invalid_result_is_refused(write):
    result = _written(write)
    assert not result.changed
    assert _remarks(result) == {"invalid-result"}


@pytest.mark.parametrize(
    "write",
    [
        lambda e, x: e.op("Slice", x, e.ints([0]), e.ints([1])),
        lambda e, x: e.op("Conv", x, e.literal(np.ones((4, 4, 1, 1)), x), ""),
        lambda e, x: e.op("MaxPool", x, kernel_shape=[2, 2], dilations=[2, 2], pads=[1] * 4),
        lambda e, x: e.op("Cast", e.op("Cast", x, to=5), to=1),
    ],
    ids=["no axes", "an empty bias", "a dilated pool", "INT16"],
)
@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx", "orin-dla"])
def test_what_tensorrt_refuses_is_not_brought_in(write, target):
    result = _written(write, target=target)
    assert not result.changed
    assert _remarks(result) == {"would-not-build"}


@pytest.mark.parametrize(("release", "is_written"), [("8.6", False), ("10.0", True), (None, True)])
def test_the_release_decides_what_may_be_brought_in(release, is_written):
    assert _written(lambda e, x: e.op("Gelu", x), tensorrt_version=release).changed == is_written


def test_a_plan_is_held_to_the_same_rules():
    plan = _written(lambda e, x: e.op("Abs", x)).plan
    faulty = Writes(lambda e, x: e.op("Slice", x, e.ints([0]), e.ints([1])))
    result = rewriter.optimize(parsed(_RELU, 20, ir=9), passes=[faulty], plan=plan, verify=False)
    assert (result.changed, _remarks(result)) == (False, {"would-not-build"})
    assert any("left out" in note for note in result.report.to_dict()["notes"])


def test_a_fault_that_the_model_has_stops_no_rewrite():
    text = """(float[1,16,64] x) => (float[1,16,58] y) { a = Conv(x, w)
        p = MaxPool<kernel_shape=[2], dilations=[2]>(a)  y = Conv(p, w) }"""
    after = oracle.forced(parsed(text, w=(16, 16, 3)), "conv1d-to-conv2d")
    assert oracle.attribute(oracle.nodes(after, "MaxPool")[0], "dilations") == [2, 1]


def test_nothing_is_rewritten_around_a_tensor_that_is_empty_at_a_given_shape():
    text = "(float[1,4,L] x) => (float[1,4,M] y) { s = Slice(x, starts, ends, axes)  y = Relu(s) }"
    model = parsed(text, starts=[2], ends=[-2], axes=[2])
    passes = [Writes(lambda e, x: e.op("Max", x, e.literal(0, x)))]
    assert rewriter.optimize(model, passes=passes, force=True, shapes="x:1x4x16").changed
    result = rewriter.optimize(model, passes=passes, force=True, shapes=[{"x": (1, 4, 16)}, {"x": (1, 4, 3)}])
    assert (result.changed, _remarks(result)) == (False, {"can-be-empty"})


@pytest.mark.parametrize(("length", "codes"), [("L", {"can-be-empty"}), (8, set())])
def test_no_new_window_reads_what_a_slice_may_empty(length, codes):
    text = f"""(float[1,8,{length},4] x) => (float[1,2,?,8] y) {{ s = Slice(x, starts, ends, axes)  r = Relu(s)
        y = DepthToSpace<blocksize=2>(r) }}"""
    model = parsed(text, starts=[2], ends=[-2], axes=[2])
    assert oracle.refusals(model, "merge-pixel-shuffles") == codes
    assert bool(oracle.nodes(oracle.forced(model, "merge-pixel-shuffles"), "DepthToSpace")) == bool(codes)


@pytest.mark.parametrize("kind", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("operands", "starts", "ends"),
    [
        ("starts, ends", [0, 0, 2], [1, 16, 60]),
        ("starts, ends, , steps", [0, 0, 2], [1, 16, 60]),
        ("starts, ends", [0, 0], [1, 16]),
        ("starts, ends, axes", [2], [60]),
        ('starts, ends, axes, ""', [2], [60]),
    ],
)
@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("conv1d-to-conv2d", "t = Conv(x, w)", "y = Conv(s, w)"),
        ("push-transposes", "t = Transpose<perm=[0,2,1]>(x)", "y = Transpose<perm=[0,2,1]>(s)"),
    ],
)
@needs_parser
def test_every_form_of_slice_is_carried_and_parses(name, head, tail, operands, starts, ends, kind):
    text = f"(float[1,16,64] x) => (float[1,A,B] y) {{ {head}  s = Slice(t, {operands})  {tail} }}"
    lists = {"starts": starts, "ends": ends, "axes": [-1], "steps": [1, 1, 2]}
    before = parsed(text, w=(16, 16, 3), **{key: kind(values) for key, values in lists.items()})
    after = oracle.forced(before, name, "repair-optional-inputs")
    oracle.assert_equivalent(before, after, noise(before))
    assert not oracle.nodes(after, "Transpose")
    assert oracle.counts(after)["Squeeze"] <= 1
    assert {len(shape) for shape in oracle.weight_shapes(after)} <= {4}
    assert parser_error(after) is None


@pytest.mark.parametrize("shapes", [None, "x:1x8x16", [{"x": (1, 8, 16)}, {"x": (1, 8, 2)}]])
@pytest.mark.parametrize(("start", "is_folded"), [(2, False), (1, False), (0, True)])
def test_a_crop_is_folded_only_if_it_leaves_something_of_every_input(shapes, start, is_folded):
    text = "(float[1,8,L] x) => (float[1,8,M] y) { c = Conv<pads=[2,2]>(x, w)  y = Slice(c, starts, ends, axes) }"
    before = parsed(text, w=(8, 8, 3), starts=[start], ends=[-2], axes=[2])
    result = rewriter.optimize(before, shapes=shapes)
    assert (not oracle.nodes(result.model, "Slice")) == is_folded
    onnx.checker.check_model(result.model, full_check=True)
    feeds = noise(before, L=1)
    np.testing.assert_allclose(oracle.run(result.model, feeds), oracle.run(before, feeds), atol=1e-6)
