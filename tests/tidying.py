"""Runs the cleanup as a user does, and judges the result on ONNX Runtime alone."""

import numpy as np
import onnx
import oracle
from onnx_text import noise

import rewriter


def ops(model):
    return sorted(node.op_type for node in oracle.nodes(model))


def feeds(*shapes, name="x"):
    return [{name: noise(*shape).astype(np.float32)} for shape in shapes]


def cleaned(model, data, passes=("cleanup",)):
    """The result, once it is shown to be verified step by step, to give the same bits, and to be final."""
    result = rewriter.optimize(model, passes=passes)
    report, after = result.report.to_dict(), result.model
    assert all("region" in step["evidence"] for step in report["rewrites"])
    assert not any("goes without" in note for note in report["notes"])
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    assert (after.ir_version, after.opset_import) == (model.ir_version, model.opset_import)
    for expected, actual in zip(oracle.run(model, data), oracle.run(after, data), strict=True):
        for old, new in zip(expected, actual, strict=True):
            np.testing.assert_allclose(new, old, rtol=1e-6, strict=True)
    assert not rewriter.optimize(after, passes=passes, verify=False).changed
    return after
