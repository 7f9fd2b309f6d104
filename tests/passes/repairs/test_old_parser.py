"""No pass writes a form that TensorRT 8.5 refuses, unless the model had that form."""

import random

import old_parser
import pytest
import random_graphs
from onnx_text import parsed

from rewriter.engine import discovery


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = Neg(w)  y = Conv(x, t)", "Conv: computed weights"),
        ("s = Shape<start=1>(x)  y = Expand(x, s)", "Shape: start or end"),
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", "DequantizeLinear: no zero point"),
        ("y = LayerNormalization(x, s)", "LayerNormalization needs TensorRT 8.6 or later"),
    ],
)
def test_the_rules_see_such_forms(body, expected):
    constants = {"w": (4, 4, 1, 1)} if "Neg" in body or "Shape" in body else {"s": 0.1}
    assert expected in old_parser.refused_forms(
        parsed(f"(float[1,4,8,8] x) => (float[1,4,8,8] y) {{ {body} }}", **constants)
    )


@pytest.mark.parametrize("target", ["tensorrt", "orin-dla"])
def test_forcing_every_pass_brings_in_no_such_form(target):
    rewritten = 0
    for seed in range(16):
        model = random_graphs.grow(random.Random(seed))[1]
        forms, steps = old_parser.brought_in(model, *discovery.installed(), target=target)
        assert not forms, f"seed {seed}, after {sorted({step.pass_name for step in steps})}"
        rewritten += bool(steps)
    assert rewritten > 10
