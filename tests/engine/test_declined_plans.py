"""Plans of release aada89b replay, although their rewrites are no longer made by default. The files never change."""

import numpy as np
import oracle
import pytest
from building import noise
from onnx_text import parsed
from samples import ROOT

import rewriter

PLANS = ROOT / "tests" / "data" / "declined"
MODELS = {
    "stft": lambda: parsed(
        "(float[1,4096,1] x) => (float[1,13,513,2] y) { y = STFT<onesided=1>(x, hop, window) }",
        hop=np.int64(256), window=np.hanning(1024),
    ),
    "bottleneck": lambda: parsed(
        "(float[1,96,7,7] x) => (float[1,128,7,7] y) { a = Conv(x, u)  y = Conv(a, v) }",
        u=(32, 96, 1, 1), v=(128, 32, 1, 1),
    ),
    "uint8-weights": lambda: parsed(
        """(float[1,8,7,7] x) => (float[1,8,7,7] y) { q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)
        y = Conv(x, d) }""",
        w=(8, 8, 1, 1), s=0.01, z=np.uint8(0),
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "gone"), [("stft", "STFT"), ("bottleneck", "Conv"), ("uint8-weights", "QuantizeLinear")]
)
def test_the_plan_makes_what_the_judge_declines(name, gone):
    before = MODELS[name]()
    assert not rewriter.optimize(before, skip=["dequantize-constants"], verify=False).changed
    after = rewriter.optimize(before, plan=PLANS / f"{name}.plan.json", verify=False).model
    assert oracle.counts(after)[gone] == oracle.counts(before)[gone] - 1
    feeds = noise(before)
    assert oracle.difference(oracle.run(before, feeds)[0], oracle.run(after, feeds)[0]) < 1e-3
