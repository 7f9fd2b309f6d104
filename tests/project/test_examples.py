"""The demo and the PyTorch export pipeline do what the manual says."""

import runpy

import numpy as np
import pytest
from samples import ROOT

import rewriter


def test_the_demo_exercises_lifting_padding_and_splitting():
    model = runpy.run_path(ROOT / "examples" / "demo.py")["build"]()

    def applied(target):
        return {
            step["pass"] for step in rewriter.optimize(model, target=target, verify=False).report.to_dict()["rewrites"]
        }

    assert "conv1d-to-conv2d" in applied("tensorrt") and "pad-channels" in applied("tensorrt-rtx")
    assert {"conv1d-to-conv2d", "split-cbuf"} <= applied("orin-dla")


def test_the_export_pipeline_plans_once_and_replays_on_new_weights(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    import onnxruntime

    example = runpy.run_path(ROOT / "examples" / "export_from_pytorch.py")
    output, plan, codes = tmp_path / "model.onnx", tmp_path / "plan.json", []
    for seed in (0, 1):
        torch.manual_seed(seed)
        module, features = example["network"](), torch.randn(2, 80, 37)
        result = example["export"](module, output, plan)
        codes.append({remark.code for remark in result.report.remarks if remark.kind == "applied"})
        [scores] = onnxruntime.InferenceSession(output).run(None, {"features": features.numpy()})
        np.testing.assert_allclose(scores, module(features).detach().numpy(), atol=1e-5)
    assert codes[0] and "planned" not in codes[0] and codes[1] == {"planned"}
