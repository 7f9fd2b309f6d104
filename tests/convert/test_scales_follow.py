"""On random graphs and through every pass, no derived scale is too narrow: saturating at it changes no output."""

import random

import numpy as np
import onnx
import oracle
import random_graphs
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_text import noise, parsed

from rewriter.api.settings import Settings
from rewriter.convert.scales import Scales
from rewriter.engine import choosers, discovery, driver
from rewriter.graph import sampling
from rewriter.graph.load import load
from rewriter.graph.save import to_proto

PASSES = discovery.select(None)
LOW_LIMITS = {"kernel": 2, "channels": 8, "pool_window": 2}


def peaks(model, names, feeds):
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runs = oracle.run(probe, feeds)
    return {name: max(float(np.abs(run[index]).max(initial=0)) for run in runs) for index, name in enumerate(names)}


def saturating(model, scales):
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in scales:
                node.output[index], limit = f"{name}:free", np.array(127 * scales[name], np.float32)
                for key, value in (("low", -limit), ("high", limit)):
                    tensor = numpy_helper.from_array(np.asarray(value))
                    nodes.append(helper.make_node("Constant", [], [f"{name}:{key}"], value=tensor))
                nodes.append(helper.make_node("Max", [f"{name}:free", f"{name}:low"], [f"{name}:raised"]))
                nodes.append(helper.make_node("Min", [f"{name}:raised", f"{name}:high"], [name]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def trial(seed):
    """How many scales were derived; None if the seed makes no usable model."""
    rng = random.Random(seed)
    net, before = random_graphs.grow(rng)
    if net.dtype != TensorProto.FLOAT or oracle.nodes(before, "DequantizeLinear"):
        return None
    model, feeds = load(before), net.feeds()
    graph = model.graph
    names = [n for n in graph.producers if graph.info(n).dtype == TensorProto.FLOAT and not graph.is_constant(n)]
    try:
        found = peaks(before, names, feeds)
    except Exception:  # ONNX Runtime lacks some operators in some opsets, and its exceptions share no base
        return None
    if not np.isfinite(list(found.values())).all():
        return None
    known = {name: peak / 127 for name, peak in found.items() if rng.random() < 0.6}
    scales, pick = Scales(graph, known), random_graphs.random_chooser(rng)

    def choose(site):
        if decision := pick(site):
            scales.follow(decision.change)
        return decision

    limits = {key: value for key, value in LOW_LIMITS.items() if rng.random() < 0.2}
    chosen = rng.choice([Settings(), Settings(target="orin-dla", dla_limits=limits)])
    sampling.assume(model, None)
    passes = {name: each for name, each in PASSES.items() if rng.random() < 0.5}
    steps = driver.run(model, passes, chosen.context(chosen.judge()), choose).steps
    scales.complete()
    derived = {name: scale for name, scale in scales.current().items() if name not in known}
    results = [oracle.run(proto, feeds) for proto in (to_proto(model), saturating(to_proto(model), derived))]
    for expected, actual in zip(*results, strict=True):
        assert oracle.difference(expected, actual) < 1e-3, {step.pass_name for step in steps}
    return len(derived)


@settings(max_examples=2 * settings.default.max_examples)
@given(st.integers(0, 2**32))
@example(183)
def test_no_derived_scale_saturates_what_matters(seed):
    assume(trial(seed) is not None)


def test_a_tensor_that_a_scale_has_moved_past_does_not_keep_its_int8_scale():
    text = """(float[1,4,6] x) => (float[1,4,6] y) {
        r = Relu(x)  m = Mul(r, tenth)  p = Pad<mode="edge">(m, pads)  y = Conv(p, w) }"""
    before = parsed(text, tenth=0.1, pads=[0, 0, 1, 0, 0, 1], w=(4, 4, 3))
    model, feeds = load(before), [{"x": noise(1, 4, 6).astype(np.float32)}]
    scales = Scales(model.graph, {name: peak / 127 for name, peak in peaks(before, list("rmp"), feeds).items()})

    def choose(site):
        if decision := choosers.by_force(site):
            scales.follow(decision.change)
        return decision

    sampling.assume(model, None)
    passes = discovery.select(["fold-affine-forward"])
    assert driver.run(model, passes, Settings().context(Settings().judge()), choose).steps
    scales.complete()
    [[expected]], [[actual]] = (
        oracle.run(before, feeds),
        oracle.run(saturating(to_proto(model), scales.current()), feeds),
    )
    assert np.allclose(actual, expected, atol=1e-5)
