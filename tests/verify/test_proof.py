"""The verification inside `optimize`: wrong rewrites are named and stopped, and right ones get evidence."""

import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, FP16, Net
from onnx import TensorProto

import rewriter
from rewriter.commands import main
from rewriter.engine import discovery
from rewriter.pass_api import Candidate, Pass


class Faulty(Pass):
    """Rewrites the node named "victim" with `fault`."""

    def __init__(self, fault):
        self.fault, self.done = fault, False

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.name == "victim" and not self.done:
                yield Candidate([node], lambda edit, node=node: self.build(edit, node), "a fault")

    def build(self, edit, node):
        self.done = True
        edit.replace(node.outputs[0], self.fault(edit, node, node.inputs[0]))


def with_weights(change, index=1):
    def fault(edit, node, data):
        inputs = [data, *node.inputs[1:]]
        inputs[index] = edit.store(change(edit.constant(inputs[index]).copy()))
        return edit.clone(node, inputs)[0]

    return fault


def one_weight_off(weights):
    weights[4, 2, 1] += 0.005
    return weights


def wrong_at_the_edge(edit, node, data):
    padded = edit.op("Pad", data, edit.ints([0, 0, 0, 0, 0, 1]), mode="edge")
    return edit.clone(node, [padded, *node.inputs[1:]], pads=[1, 0])[0]


def wrong_for_odd_lengths(edit, node, data):
    length = edit.sizes(data)[2]
    even = edit.pad(edit.slice(data, {2: (0, length // 2 * 2)}), {2: (0, length - length // 2 * 2)})
    return edit.clone(node, [even, *node.inputs[1:]])[0]


def wrong_beyond_batch_one(edit, node, data):
    flipped = edit.op("Slice", data, *(edit.ints([n]) for n in (-1, -(2**31), 0, -1)))
    return edit.clone(node, [flipped, *node.inputs[1:]])[0]


FAULTS = {
    "flipped kernel": with_weights(lambda weights: weights[..., ::-1]),
    "one weight slightly off": with_weights(one_weight_off),
    "weights rounded to FP16": with_weights(lambda weights: weights.astype(np.float16).astype(weights.dtype)),
    "bias twice": with_weights(lambda bias: bias + bias, 2),
    "wrong at the edge": wrong_at_the_edge,
    "wrong for odd lengths": wrong_for_odd_lengths,
    "wrong beyond batch 1": wrong_beyond_batch_one,
    "wrong for negative data": lambda edit, node, data: edit.clone(node, [edit.op("Relu", data), *node.inputs[1:]])[0],
}


@pytest.fixture
def install(monkeypatch):
    """Makes a faulty pass run ahead of a sound one."""
    sound = discovery.select(["pad-channels"])
    return lambda fault: monkeypatch.setattr(discovery, "select", lambda *_: {"faulty": Faulty(fault), **sound})


def victim(net, x):
    return net.same(net.op("Neg", x), 5, name="victim")


def plainly(net, x):
    return net.same(victim(net, x), 3)


def summed(net, x):
    """No region reaches past a CumSum."""
    return net.op("CumSum", plainly(net, x), net.ints(1))


def in_an_untaken_branch(net, x):
    never = net.op("Greater", net.op("ReduceMax", x, keepdims=0), net.constant(1e4))
    hidden, taken = net.body("then/"), net.body("else/")
    branches = {"then_branch": hidden.graph(plainly(hidden, x)), "else_branch": taken.graph(taken.op("Neg", x))}
    return net.op("If", never, shapes=net.shapes[x], **branches)


def behind_a_plugin(net, x):
    x = net.op("Strange_TRT", x, shapes=net.shapes[x])
    return net.same(net.same(net.op("Neg", x, shapes=net.shapes[x]), 5, name="victim"), 3)


def ahead_of_a_saturated_output(net, x):
    return net.op("Sigmoid", net.op("Add", summed(net, x), net.constant(1000)))


def ahead_of_a_chaotic_output(net, x):
    return net.op("Sin", net.op("Mul", plainly(net, x), net.constant(1e7)))


def ahead_of_a_coin_toss(net, x):
    coin = net.op("Cast", net.op("Multinomial", net.constant([[0, 0]]), sample_size=8), to=net.dtype)
    return net.op("Mul", plainly(net, x), net.op("ReduceSum", net.op("Mul", coin, net.weight(8))))


def ahead_of_a_nan(net, x):
    return net.op("Log", net.op("Sub", summed(net, x), net.constant(1000)))


HIDING_PLACES = [in_an_untaken_branch, behind_a_plugin, ahead_of_a_saturated_output, ahead_of_a_nan]


def model_of(place, **options):
    net = Net(**options)
    return net.model(place(net, net.input((1, 2), 3, (10, 13))))


def evidence(model, **options):
    report = rewriter.optimize(model, passes=oracle.ALL_PASSES, force=True, **options).report.to_dict()
    assert report["verification"]["outcome"] == "equivalent"
    return {tuple(step["evidence"]) for step in report["rewrites"]}


@pytest.mark.parametrize("place", [plainly, in_an_untaken_branch])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rewrite_is_named(install, fault, place):
    install(FAULTS[fault])
    with pytest.raises(rewriter.NotEquivalentError, match=r"faulty at 'victim' changed the result.*--skip faulty"):
        rewriter.optimize(model_of(place), force=True)


@pytest.mark.parametrize("place", [*HIDING_PLACES, ahead_of_a_chaotic_output, ahead_of_a_coin_toss])
def test_a_wrong_rewrite_is_found_where_the_outputs_do_not_show_it(install, place):
    install(FAULTS["one weight slightly off"])
    with pytest.raises(rewriter.NotEquivalentError, match="faulty at 'victim'"):
        rewriter.optimize(model_of(place), force=True)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_wrong_rewrite_is_found_in_half_precision(install, dtype):
    install(wrong_at_the_edge)
    with pytest.raises(rewriter.NotEquivalentError, match="faulty at 'victim'"):
        rewriter.optimize(model_of(plainly, opset=22, dtype=dtype), force=True)


def test_the_same_pass_without_a_fault_is_accepted(install):
    install(with_weights(lambda weights: weights))
    assert rewriter.optimize(model_of(plainly), force=True).report.to_dict()["rewrites"][0]["pass"] == "faulty"


def test_the_reproducer_is_small_and_shows_the_fault(install, tmp_path):
    install(wrong_for_odd_lengths)
    with pytest.raises(rewriter.NotEquivalentError, match="a reproducer is in"):
        rewriter.optimize(model_of(plainly), force=True, reproducer=tmp_path / "fault")
    before, after, inputs = (tmp_path / "fault" / name for name in ("before.onnx", "after.onnx", "inputs.npz"))
    assert [node.name for node in onnx.load(before).graph.node] == ["victim"]
    assert rewriter.verify(before, after, inputs=inputs).outcome == "different"


def test_the_command_writes_no_model_after_a_wrong_rewrite(install, tmp_path, capsys):
    install(FAULTS["flipped kernel"])
    onnx.save(model_of(plainly), tmp_path / "in.onnx")
    assert main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--force"]) == 1
    assert "faulty at 'victim'" in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda edit, node, data: 1 / 0, "raised ZeroDivisionError"),
        (lambda edit, node, data: data, "changes the shape"),
        (lambda edit, node, data: edit.op("Relu", "nowhere"), "does not exist"),
        (lambda edit, node, data: edit.op("Relu", node.outputs[0]), "both reads and replaces"),
        (lambda edit, node, data: edit.op("Cast", edit.clone(node, node.inputs)[0], to=TensorProto.INT32), "the type"),
        (lambda edit, node, data: edit.op("Relu", edit.clone(node, node.inputs)[0], slope=2), "slope"),
    ],
)
def test_a_pass_that_raises_or_breaks_the_graph_is_named(install, fault, message):
    install(fault)
    with pytest.raises(rewriter.PassError, match=f"pass 'faulty' .*{message}"):
        rewriter.optimize(model_of(plainly), force=True, verify=False)


@pytest.mark.parametrize("options", [{}, {"dtype": FP16}, {"opset": 22, "dtype": BF16}], ids=["FP32", "FP16", "BF16"])
def test_an_ordinary_model_has_both_kinds_of_evidence(options):
    assert evidence(model_of(plainly, **options)) == {("whole-model", "region")}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_regions_are_the_evidence_where_the_whole_model_proves_nothing(place):
    assert evidence(model_of(place)) == {("region",)}


def test_a_region_that_generated_data_cannot_exercise_needs_real_inputs():
    net = Net()
    shifted = net.op("Conv", net.input(1, 3, 9, name="x"), net.weight(5, 3, 3, positive=True), net.constant([-1e3] * 5))
    model = net.model(net.op("Log", shifted))
    with pytest.raises(rewriter.UnverifiedError, match=r"not finite.*--inputs"):
        evidence(model)
    assert all("whole-model" in kinds for kinds in evidence(model, inputs={"x": 1e3 + net.feeds()[0]["x"]}))


def test_a_rewrite_with_no_evidence_is_not_released(install):
    def beside_a_plugin(net, x):
        return net.op("Strange_TRT", net.op("Neg", x), name="victim", shapes=net.shapes[x])

    install(lambda edit, node, data: edit.clone(node, [data])[0])
    with pytest.raises(rewriter.UnverifiedError, match=r"faulty at 'victim' could not be verified.*--no-verify"):
        rewriter.optimize(model_of(beside_a_plugin), force=True)
    assert rewriter.optimize(model_of(beside_a_plugin), force=True, verify=False).changed
