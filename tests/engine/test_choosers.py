"""The cost chooser's shortcuts, sketches and remembered verdicts, change no decision."""

import gc
import runpy
import tracemalloc

import numpy as np
import pytest
from onnx import helper, numpy_helper
from samples import ROOT, model_of, ragged, value

import rewriter
from rewriter.engine import choosers, driver
from rewriter.engine.site import Decision, Site
from rewriter.targets.gpu.judge import GpuJudge

DEMO = runpy.run_path(ROOT / "examples" / "demo.py")["build"]()


def decimator(**padding):
    """A long low-pass filter that halves a dynamic length."""
    taps = numpy_helper.from_array(np.hanning(256).astype(np.float32).reshape(1, 1, -1), "w")
    conv = helper.make_node("Conv", ["x", "w"], ["y"], "conv", strides=[2], **padding)
    return model_of([conv], [value("x", ["batch", 1, "length"])], [value("y", ["batch", 1, "half"])], [taps])


@pytest.fixture
def no_rivals(monkeypatch):
    """Giving way to a later pass is a decision of its own, which `exhaustive` does not make."""
    monkeypatch.setattr(driver, "Rivals", lambda *_: lambda nodes: ())


def exhaustive(judge):
    def choose(site):
        judged = [(judge(edit), each, edit) for each, edit in site.drafts()]
        if not judged:
            return None
        verdict, candidate, edit = max(judged, key=lambda entry: (entry[0].pays, entry[0].rank))
        return Decision(verdict.code, verdict.message, candidate, edit if verdict.pays else None)

    return choose


@pytest.mark.parametrize("target", ["tensorrt", "tensorrt-rtx", "orin-dla"])
@pytest.mark.parametrize("model", [DEMO, ragged(widths=(1, 4, 45, 179, 2))], ids=["demo", "thin"])
def test_the_result_is_that_of_drafting_everything_in_full(monkeypatch, no_rivals, model, target):
    quick = rewriter.optimize(model, target=target, verify=False)
    monkeypatch.setattr(choosers, "by_cost", exhaustive)
    full = rewriter.optimize(model, target=target, verify=False)
    assert quick.model == full.model and quick.report.to_dict() == full.report.to_dict()


@pytest.mark.parametrize("padding", [{"pads": [127, 127]}, {"auto_pad": "SAME_UPPER"}], ids=["explicit", "same"])
def test_dynamic_sizes_are_judged_as_if_their_arithmetic_were_written(monkeypatch, no_rivals, padding):
    options = {"target": "tensorrt-rtx", "shapes": {"x": (8, 1, 44101)}, "skip": ["gather-taps"]}
    quick = rewriter.optimize(decimator(**padding), **options)
    monkeypatch.setattr(choosers, "by_cost", exhaustive)
    full = rewriter.optimize(decimator(**padding), **options)
    assert "fold-stride" in [step["pass"] for step in quick.report.to_dict()["rewrites"]]
    assert quick.model == full.model and quick.report.to_dict() == full.report.to_dict()


def test_losing_candidates_take_no_memory_for_their_weights():
    model, usual = ragged(widths=(1001, 1003, 1005)), gc.get_threshold()
    options = {"target": "tensorrt-rtx", "passes": ["pad-channels"], "shapes": {"x": (8, 1001, 4000)}}
    rewriter.optimize(ragged(), verify=False)  # imports
    tracemalloc.start()
    try:
        assert rewriter.optimize(model, **options, verify=False).changed
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * model.ByteSize() and gc.get_threshold() == usual


def stack(layers, shape, taps):
    """Convolutions that keep the shape, each with a Tanh."""
    random, channels, nodes, weights = np.random.default_rng(0), shape[1], [], []
    for i in range(layers):
        weights.append(
            numpy_helper.from_array(random.normal(0, 0.1, (channels, channels, 1, taps)).astype("f"), f"w{i}")
        )
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[0, taps // 2] * 2))
        nodes.append(helper.make_node("Tanh", [f"c{i}"], [f"x{i + 1}"]))
    return model_of(nodes, [value("x0", shape)], [value(f"x{layers}", shape)], weights)


@pytest.mark.parametrize(
    ("target", "shape", "taps", "is_ruled_out", "changes"),
    [
        ("tensorrt", [1, 12, 1, 8], 1, True, False),
        ("tensorrt", [1, 12, 1, 8], 5, True, False),
        ("tensorrt", [1, 12, 1, 8], 11, False, False),
        ("tensorrt", [8, 12, 1, 65536], 3, False, True),
        ("tensorrt-rtx", [1, 12, 1, 8], 1, True, False),
        ("tensorrt-rtx", [8, 4, 1, 65536], 3, False, True),
    ],
)
def test_a_long_region_is_left_unwritten_only_if_it_cannot_pay(
    monkeypatch, no_rivals, target, shape, taps, is_ruled_out, changes
):
    model, outline, written = stack(130, shape, taps), Site.outline, []
    monkeypatch.setattr(Site, "outline", lambda *args, **more: written.append(1) or outline(*args, **more))
    quick = rewriter.optimize(model, target=target, verify=False)
    assert bool(written) != is_ruled_out and (quick.model != model) == changes
    assert any("could save at most" in remark.message for remark in quick.report.remarks) == is_ruled_out
    monkeypatch.setattr(GpuJudge, "rules_out", lambda *_: None)
    assert rewriter.optimize(model, target=target, verify=False).model == quick.model
