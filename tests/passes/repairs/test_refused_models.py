"""Each refused model fails `check`, and after `optimize` agrees with ONNX Runtime, passes `check` and builds."""

import numpy as np
import onnx
import oracle
import pytest
from building import build_error, needs_parser
from refused_models import REFUSED

import rewriter

# ONNX Runtime 1.23 lacks these.
NEWER = ("attention", "four_bit_table")
# TensorRT for RTX lacks what classic TensorRT makes of these.
ONLY_CLASSIC = ("compress", "scatter_nd_by_plugin")
ROUNDED = {"integer_layers": 0.04}  # a step of its last scale


def settings(refused):
    return {"target": "tensorrt-rtx"} if refused.release == "rtx" else {"tensorrt_version": refused.release}


def run(model, feeds):
    return oracle.run(model, feeds, form=lambda same: same)


@needs_parser
@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_model_is_repaired(name):
    if oracle.OLD_RUNTIME and name in NEWER:
        pytest.skip("needs a later ONNX Runtime")
    refused = REFUSED[name]
    model, feeds, chosen = refused.model(), [refused.feed(0), refused.feed(2)], settings(refused)
    assert not rewriter.check(model, **chosen)
    result = rewriter.optimize(model, **chosen)
    assert [finding.message for finding in result.report.findings if finding.severity == "error"] == []
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    for expected, actual in zip(run(model, feeds), run(result.model, feeds), strict=True):
        for first, second in zip(expected, actual, strict=True):
            assert (first.dtype, first.shape) == (second.dtype, second.shape)
            scale = np.abs(first[np.isfinite(first)]).max() if first.dtype.kind == "f" else 0
            np.testing.assert_allclose(second, first, rtol=0, atol=ROUNDED.get(name, 1e-4 * scale))
    assert rewriter.check(result.model, **chosen)
    assert rewriter.optimize(model, plan=result.plan, verify=False).model == result.model
    if name not in ONLY_CLASSIC:
        assert build_error(result.model, *feeds) == ""
