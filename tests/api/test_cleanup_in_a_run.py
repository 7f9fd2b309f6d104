"""What the cleanup means for reports, check, plans, verification and calibration caches."""

import numpy as np
import onnx
import oracle
import pytest
from nets import Net
from onnx_text import parsed
from samples import command, write
from tidying import ops

import rewriter
from rewriter.api import parsing
from rewriter.api.run import rewrite, sample, start
from rewriter.api.settings import Settings
from rewriter.pass_api import Candidate, Pass, Traits


def untidy(**options):
    """Its dead layer is most of its time."""
    nodes = "dead = Conv(x, w)  a = Identity(x)  b = Cast<to=1>(a)  y = Relu(b)"
    return parsed(f"(float[8,64,64,64] x) => (float[8,64,64,64] y) {{ {nodes} }}", w=(64, 64, 3, 3), **options)


def test_optimize_writes_the_tidied_model_and_says_so_in_one_line(tmp_path, capsys):
    source = write(untidy(), tmp_path / "m.onnx")
    status, out, _ = command(capsys, "optimize", source, "-o", tmp_path / "out.onnx", "--no-verify")
    assert status == 0
    assert out.startswith(
        "No rewrite was applied for tensorrt, fp16, but the model was cleaned up:\n  cleanup  4 to 1 nodes\n"
    )
    assert ops(onnx.load(tmp_path / "out.onnx")) == ["Relu"]


def test_where_no_node_goes_the_report_says_what_did():
    report = rewriter.optimize(parsed("(float[4] x) => (float[4] y) { y = Relu(x) }", idle=(4,))).report
    assert "cleanup  drop 1 unused initializer" in str(report)


@pytest.mark.parametrize("flags", [[], ["--passes", "cleanup"], ["--errors", "cleanup"], ["--target", "orin-dla"]])
def test_check_neither_fails_nor_fixes_for_it(tmp_path, capsys, flags):
    source = write(untidy(), tmp_path / "m.onnx")
    before = source.read_bytes()
    status, out, _ = command(capsys, "check", source, "--fix", *flags)
    assert (status, source.read_bytes()) == (0, before)
    assert "drop-" not in out


def with_a_small_gain():
    chain = " ".join(f"c{i + 1} = Conv<pads=[1,1,1,1]>(c{i}, w)" for i in range(12))
    nodes = f"dead = Conv(x, big)  p = Conv(x, u)  c0 = Conv<pads=[1,1,1,1]>(p, w)  {chain}"
    text = f"(float[8,64,64,64] x) => (float[8,64,64,64] c12) {{ {nodes} }}"
    return parsed(text, w=(64, 64, 3, 3), big=(64, 64, 7, 7), u=(64, 64, 1, 1))


def test_what_it_saves_makes_no_error_of_another_rewrite():
    found = rewriter.check(with_a_small_gain(), passes=["cleanup", "merge-chains"]).findings
    assert [(each.code, each.severity) for each in found] == [("merge-chains", "note")]


def test_a_phase_stands_for_its_passes_in_ignore_and_errors():
    options = {"passes": ["cleanup", "merge-chains"]}
    assert not rewriter.check(with_a_small_gain(), errors=["merges"], **options)
    assert rewriter.check(with_a_small_gain(), ignore=["merges"], **options).findings == []


def test_a_dead_node_that_tensorrt_refuses_still_fails_check(tmp_path):
    source = write(parsed("(float[4,4] x) => (float[4,4] y) { dead = Det(x)  y = Relu(x) }"), tmp_path / "m.onnx")
    assert [(each.code, each.severity) for each in rewriter.check(source).findings] == [("drop-dead-nodes", "error")]
    assert rewriter.check(source, fix=True)
    assert ops(onnx.load(source)) == ["Relu"]


def test_it_raises_no_opset():
    model = parsed("(float[4] x) => (float[4] y) { dead = Exp(x)  a = Identity(x)  y = Relu(a) }", opset=8)
    assert rewriter.optimize(model).model == model
    assert rewriter.check(model).findings == []


def test_constant_weights_are_not_advised_for_it():
    model = parsed("(float[4] x, float[4] v) => (float[4] y) { w = Neg(v)  y = Add(x, w) }", v=(4,))
    assert rewriter.check(model).findings == []


class DropAbs(Pass):
    phase, traits = "cleanup", Traits(tidies=True)

    def propose(self, graph, context):
        if nodes := [node for node in graph.nodes if node.op == "Abs"]:
            yield Candidate(nodes, lambda edit: [edit.replace(*n.outputs, *n.inputs) for n in nodes], "drop Abs")


def test_one_wrong_place_among_many_is_found_and_named():
    right = " ".join(f"r{i} = Sigmoid(x)  a{i} = Abs(r{i})" for i in range(5))
    nodes = f"{right}  wrong = Abs(x)  y = Sum(a0, a1, a2, a3, a4, wrong)"
    with pytest.raises(rewriter.NotEquivalentError, match=r"drop-abs at .* changed the result"):
        rewriter.optimize(parsed(f"(float[8] x) => (float[8] y) {{ {nodes} }}"), passes=[DropAbs()])


class MergeAny(Pass):
    phase, traits = "cleanup", Traits(tidies=True)

    def propose(self, graph, context):
        if len(nodes := [node for node in graph.nodes if node.op == "LeakyRelu"]) == 2:
            yield Candidate(nodes, lambda edit: edit.replace(*nodes[1].outputs, *nodes[0].outputs), "merge them")


def test_nodes_that_only_look_alike_are_no_proof():
    nodes = "a = LeakyRelu<alpha=0.1>(x)  b = LeakyRelu<alpha=0.2>(x)  s = Add(a, b)  y = Gate_TRT(s)"
    with pytest.raises(rewriter.NotEquivalentError, match="merge-any"):
        rewriter.optimize(parsed(f"(float[8] x) => (float[8] y) {{ {nodes} }}"), passes=[MergeAny()])


def test_a_cleanup_that_cannot_be_verified_is_left_out():
    nodes = "dead = Exp(x)  p = Gate_TRT(x)  d = Dropout(p)  y = Relu(d)"
    result = rewriter.optimize(parsed(f"(float[8] x) => (float[8] y) {{ {nodes} }}"))
    assert ops(result.model) == ["Dropout", "Gate_TRT", "Relu"]
    assert any("goes without drop-no-ops" in note for note in result.report.to_dict()["notes"])


def test_the_search_for_what_broke_the_parser_can_stop_within_it():
    def after(count, steps=()):
        run = start(untidy(), Settings())
        run.choose = parsing._first(steps, count) if steps else run.choose
        sample(run)
        rewrite(run, keep_cutouts=False)
        return run

    steps = after(0).outcome.steps
    assert [after(count, steps).model.node_count() for count in range(3)] == [4, 3, 1]


def exported(is_trained):
    """An exporter stores equal weights once, and hands them on by Identity. Fresh scales are 1, and shifts 0."""
    net = Net(seed=is_trained)
    x, first = net.op("Relu", net.input(2, 8, 10, 10)), net.weight(8, 8, 3, 3, scale=0.1)
    weights = [net.weight(8, 8, 3, 3, scale=0.1) if is_trained else net.op("Identity", first), first]
    parts = [net.op("Tanh", net.op("Conv", x, each, pads=[1] * 4)) for each in weights]
    y = net.op("Conv", net.op("Identity", net.op("Mul", *parts)), net.weight(8, 8, 1, 1, scale=0.3))
    y = net.op("Mul", y, net.weight(8, 1, 1) if is_trained else net.constant(np.ones((8, 1, 1))))
    y = net.op("Add", y, net.weight() if is_trained else net.constant(0))
    y = net.op("Conv", y, net.weight(8, 8, 1, 1, scale=0.3))
    return net.model(net.op("Add", y, net.weight(8, 1, 1) if is_trained else net.constant(np.zeros((8, 1, 1)))))


def passes_of(result):
    return [step["pass"] for step in result.report.to_dict()["rewrites"] if not step["tidies"]]


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_plan_fits_whichever_weights_are_equal_or_neutral(is_trained):
    made = rewriter.optimize(exported(is_trained), passes=["cleanup", "merges", "merge-siblings"], force=True)
    assert {"merge-siblings", "fold-affine"} <= set(passes_of(made))
    assert passes_of(rewriter.optimize(exported(not is_trained), plan=made.plan)) == passes_of(made)
    assert rewriter.optimize(exported(is_trained), plan=made.plan).model == made.model


def test_a_plan_goes_without_the_steps_that_its_own_weights_allowed():
    def shifted(shift):
        nodes = "p = Pad(x, pads)  a = Add(p, shift)  y = Conv(a, w)"
        text = f"(float[1,8,6,6] x) => (float[1,8,6,6] y) {{ {nodes} }}"
        return parsed(text, w=(8, 8, 3, 3), pads=[0, 0, 1, 1] * 2, shift=np.full((8, 1, 1), shift))

    fresh = rewriter.optimize(shifted(0.0), passes=["cleanup", "fold-pad"], force=True)
    assert passes_of(fresh) == ["fold-pad"]
    assert rewriter.optimize(shifted(0.0), plan=fresh.plan).model == fresh.model
    replayed = rewriter.optimize(shifted(0.5), plan=fresh.plan)
    assert passes_of(replayed) == []
    assert any("goes without 1 step" in note for note in replayed.report.to_dict()["notes"])


def test_a_plan_without_it_tidies_nothing():
    options = {"passes": ["merge-chains"], "verify": False}
    made = rewriter.optimize(with_a_small_gain(), **options)
    assert rewriter.optimize(with_a_small_gain(), plan=made.plan, verify=False).model == made.model
    assert oracle.counts(made.model) == {"Conv": 14}


def test_a_scale_follows_to_the_tensor_that_stays(tmp_path):
    net = Net()
    x = net.op("Dropout", net.op("Tanh", net.same(net.qdq(net.input(1, 8, 6, 6)), 8)))
    y = net.op("Conv", net.qdq(x, 0.01), net.quantized_weight((8, 8, 1, 1)))
    cache = tmp_path / "m.cache"
    result = rewriter.optimize(net.model(y), passes=["cleanup"], calibration_cache=cache, output=tmp_path / "m.onnx")
    assert "Dropout" not in ops(result.model)
    assert f"{result.model.graph.node[-1].input[0]}: {np.array(0.01, '>f4').tobytes().hex()}" in cache.read_text()


def test_a_layer_norm_that_was_converted_to_fp16_is_not_spelled_anew():
    model = parsed(
        """(float[2,8,32] x) => (float[2,8,32] y) { h = MatMul(x, w)  m = ReduceMean<axes=[-1]>(h)  d = Sub(h, m)
        p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)
        y = MatMul(n, w) }""",
        opset=13, w=(32, 32), two=2.0, eps=1e-5,
    )  # fmt: skip
    converted = rewriter.optimize(model, to_fp16=True).model
    assert not rewriter.optimize(converted, to_fp16=True).changed


def _between_convolutions(middle):
    text = f"(float[1,16,8,8] x) => (float[1,16,8,8] y) {{ a = Conv(x, w)  {middle}  y = Conv(b, w) }}"
    return rewriter.check(parsed(text, w=(16, 16, 1, 1), one=1.0), target="orin-dla").to_dict()


def test_a_fallback_that_the_cleanup_removes_is_a_note_that_says_so():
    found = _between_convolutions("b = Pow(a, one)")
    assert [(f["node"], f["severity"], f["fix"]) for f in found["findings"]] == [
        ("b", "note", "the cleanup removes it")
    ]
    assert found["dla"]["optimized"]["fallbacks"] == 0


def test_a_cleanup_that_moves_nothing_onto_the_dla_is_not_advertised():
    assert _between_convolutions("b = Identity(a)")["dla"]["optimized"] is None


def test_a_constant_that_is_read_in_two_precisions_leaves_nothing_to_tidy():
    text = "(float[2,8] x) => (float[2,8] y, float[2,8] z) { a = MatMul(x, w)  b = Mul(a, k)  y = MatMul(b, w)"
    model = parsed(text + "  c = Mul(x, big)  z = Mul(c, k) }", w=(8, 8), k=0.5, big=1e6)
    converted = rewriter.optimize(model, to_fp16=True).model
    halves = [tensor.data_type for tensor in converted.graph.initializer if not tensor.dims]
    assert sorted(halves) == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
    assert not rewriter.optimize(converted, to_fp16=True).changed
