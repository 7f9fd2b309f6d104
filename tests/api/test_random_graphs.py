"""Random graphs through random passes. tests/random_graphs.py runs the same trial at length."""

import random

import numpy as np
import oracle
import pytest
import random_graphs
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rewriter
from rewriter.engine import site
from rewriter.graph.load import load
from rewriter.measure.process import installed_engines

SEEDS = st.integers(0, 2**32)


@settings(max_examples=8 * settings.default.max_examples)
@given(SEEDS)
def test_any_passes_keep_a_graph_valid_and_equivalent(seed):
    assume(random_graphs.trial(seed))


@pytest.mark.parametrize("seed", [901309])
def test_passes_that_could_undo_each_other_come_to_an_end(seed):
    assert random_graphs.trial(seed)


def first_failure(move, seeds):
    for seed in range(seeds):
        try:
            random_graphs.trial(seed, first=move)
        except AssertionError as error:
            return seed, str(error)
    return None, ""


@pytest.mark.parametrize(
    ("guard", "move", "symptom"),
    [("require_finite", "layer_after_a_pole", "off by inf"), ("require_accuracy", "high_pass", "in FP16")],
)
def test_the_trial_fails_without_a_guard_of_the_engine(guard, move, symptom, monkeypatch):
    with monkeypatch.context() as unguarded:
        unguarded.setattr(site, guard, lambda *arguments: None)
        seed, error = first_failure(move, 200)
    assert symptom in error
    assert random_graphs.trial(seed, first=move)


@pytest.mark.skipif(not installed_engines(), reason="needs TensorRT")
def test_tensorrt_parses_the_result_if_it_parsed_the_input(tmp_path):
    pairs = {seed: pair for seed in range(120) if (pair := random_graphs.trial(seed))}
    errors = random_graphs.parser_errors(pairs, tmp_path)
    assert len(errors) > 60
    assert {seed: error for seed, error in errors.items() if error} == {}


@given(SEEDS)
def test_the_verifier_accepts_right_rewrites_and_has_evidence_for_each(seed):
    assume(random_graphs.trial(seed))
    net, model = random_graphs.grow(random.Random(seed))
    assume(all(np.isfinite(value).all() for outputs in oracle.run(model, net.feeds()) for value in outputs))
    one, other = oracle.run(model, [net.feeds()[0], net.feeds()[0]])
    assume(oracle.difference(one, other) > 0)  # outputs that ignore the input prove nothing
    shapes = {each.name: net.shape(each.name) for each in net.inputs}  # the lengths of two inputs may be related
    report = rewriter.optimize(model, passes=oracle.ALL_PASSES, force=True, shapes=shapes).report.to_dict()
    assert report["verification"]["outcome"] == "equivalent"
    assert all(step["evidence"] for step in report["rewrites"])


@given(SEEDS)
def test_the_verifier_has_evidence_for_all_of_the_cleanup(seed):
    assume(random_graphs.trial(seed))
    net, model = random_graphs.grow(random.Random(seed))
    assume(all(np.isfinite(value).all() for outputs in oracle.run(model, net.feeds()) for value in outputs))
    shapes = {each.name: net.shape(each.name) for each in net.inputs}
    result = rewriter.optimize(model, passes=["cleanup"], shapes=shapes)
    assert not rewriter.optimize(result.model, passes=["cleanup"], verify=False).changed


@settings(max_examples=4 * settings.default.max_examples)
@given(SEEDS)
def test_what_inference_claims_of_a_dimension_holds_at_both_sizes(seed):
    net, model = random_graphs.grow(random.Random(seed))
    graph, sizes = load(model).graph, {}
    for name in (name for node in model.graph.node for name in node.output):
        for dim, *pair in zip(graph.info(name).shape, *net.shapes[name], strict=True):
            assert pair == ([dim, dim] if isinstance(dim, int) else sizes.setdefault(dim, pair)), name
