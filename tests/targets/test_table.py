"""The table of releases is whole, and what it says reaches both `check` and the repairs."""

import numpy as np
import onnx
import oracle
import pytest
from onnx_text import parsed

import rewriter
from rewriter.engine import discovery
from rewriter.support import table


def errors(model, **settings):
    return [each.message for each in rewriter.check(model, **settings).findings if each.severity == "error"]


def test_each_row_has_a_source():
    assert len(table.rows()) > 150
    assert all(row.source.startswith(("https://", "tried on", "unconfirmed")) for row in table.rows().values())


def test_each_form_that_a_pass_repairs_is_a_row():
    keys = {key for rewrite in discovery.select(["repairs"]).values() for key in getattr(rewrite, "writers", ())}
    forms = {key for key in keys if "/" in key}
    assert len(forms) > 50 and forms <= table.rows().keys()


def test_no_repair_needs_64_bits_of_a_release_that_computes_with_32():
    model = parsed("(float[8] x) => (float[8] y) { c = Cast<to=12>(x)  y = Cast<to=1>(c) }")
    assert not rewriter.optimize(model, tensorrt_version="8.6").changed
    assert "Mod" in oracle.counts(rewriter.optimize(model, tensorrt_version="10.3").model)


@pytest.mark.parametrize(("factor", "is_named"), [(2**31 - 1, False), (2**40, True), (2**63 - 1, False)])
def test_arithmetic_beyond_32_bits_is_named_for_tensorrt_8(factor, is_named):
    model = parsed("(int64[8] x) => (int64[8] y) { y = Div(x, k) }", k=np.int64(factor))
    assert any("beyond 32 bits" in each for each in errors(model, tensorrt_version="8.6")) == is_named
    assert not errors(model, tensorrt_version="10.3")


@pytest.mark.parametrize("stated", ["", "<upper=1>"])
def test_a_trilu_leaves_with_its_triangle_stated(stated):
    model = parsed(f"(float[4,4] x) => (float[4,4] y) {{ a = Identity(x)  y = Trilu{stated}(a) }}")
    [node] = oracle.nodes(rewriter.optimize(model).model, "Trilu")
    assert [(each.name, each.i) for each in node.attribute] == [("upper", 1)]


def test_an_int8_input_needs_quantizers_in_tensorrt_8():
    plain = parsed("(int8[8] x) => (float[8] y) { y = Cast<to=1>(x) }")
    quantized = parsed("(int8[8] x) => (float[8] y) { y = DequantizeLinear(x, s, z) }", s=0.1, z=np.int8(0))
    assert any("INT8 input" in each for each in errors(plain, tensorrt_version="8.6"))
    assert not errors(quantized, tensorrt_version="8.6") and not errors(plain, tensorrt_version="10.3")


def test_a_local_function_is_expanded_for_tensorrt_8_alone():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "own" : 1]>
        g (float[2,8] x) => (float[2,8] y) { y = own.Leak<slope=0.2>(x) }
        <domain: "own", opset_import: ["" : 17]> Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float=@slope>(a) }""")
    after = rewriter.optimize(model, passes=["repairs"], tensorrt_version="8.6").model
    assert [(node.op_type, oracle.attribute(node, "alpha")) for node in after.graph.node] == [
        ("LeakyRelu", pytest.approx(0.2))
    ]
    assert not rewriter.optimize(model, passes=["repairs"], tensorrt_version="10.3").changed
