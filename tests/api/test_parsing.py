"""A model that TensorRT parses is never turned into one that it refuses, and its errors are told in full."""

import time

import numpy as np
import onnx
import pytest
from building import needs_parser, noise, parser_error
from onnx_text import parsed

import rewriter
from rewriter.api import parsing
from rewriter.engine import soundness
from rewriter.errors import MeasureError, PassError
from rewriter.measure import network, process, progress
from rewriter.pass_api import Candidate, Pass

pytestmark = needs_parser


def _chain():
    text = "(float[4] x) => (float[4] y) { a = Relu(x)  b = Relu(a)  c = Neg(b)  d = Abs(c)  y = Relu(d) }"
    return parsed(text)


class CopyRelus(Pass):
    order = 1

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Relu" and not node.made_by:

                def build(edit, node=node):
                    edit.replace(node.outputs[0], edit.clone(node, node.inputs)[0])

                yield Candidate([node], build, "copy it")


class CompressAll(Pass):
    """Exact, and ONNX Runtime agrees, but TensorRT has no Compress."""

    order = 2

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Neg" and not node.made_by:

                def build(edit, node=node):
                    kept = edit.op("Compress", node.inputs[0], edit.store(np.ones(4, bool)), axis=0)
                    edit.replace(node.outputs[0], edit.clone(node, [kept])[0])

                yield Candidate([node], build, "keep every element")


class AbsPlugin(Pass):
    order = 3
    references = (
        onnx.parser.parse_function('<domain: "mine", opset_import: ["": 17]> Magnitude (x) => (y) { y = Abs(x) }'),
    )

    def propose(self, graph, context):
        for node in graph.nodes:
            if node.op == "Abs":

                def build(edit, node=node):
                    result = edit.op("mine::Magnitude", node.inputs[0])
                    edit.declare(result, edit.sizes(node.inputs[0]), onnx.TensorProto.FLOAT)
                    edit.replace(node.outputs[0], result)

                yield Candidate([node], build, "use the plugin")


@pytest.fixture
def unknown_rules(monkeypatch):
    """Leaves it to the parser to find out what the engine would know and refuse."""
    monkeypatch.setattr(soundness, "of_node", lambda *given: [])


@pytest.mark.parametrize("verify", [True, False])
def test_an_unparsable_result_is_not_written_and_its_rewrite_is_named(verify, tmp_path, unknown_rules):
    passes, output = [CopyRelus(), CompressAll(), AbsPlugin()], tmp_path / "out.onnx"
    with pytest.raises(PassError, match=r"not after compress-all at 'c'.*Compress.*--skip compress-all"):
        rewriter.optimize(_chain(), passes=passes, force=True, verify=verify, output=output)
    assert not output.exists()


def test_a_fix_leaves_the_file_as_it_was(tmp_path, unknown_rules):
    class Needed(CompressAll):
        traits = rewriter.pass_api.Traits(required=True)

    path = tmp_path / "model.onnx"
    onnx.save(_chain(), path)
    with pytest.raises(PassError, match="not after needed at 'c'"):
        rewriter.check(path, passes=[Needed()], fix=True)
    assert onnx.load(path) == _chain()


def test_a_passs_plugin_need_not_be_installed():
    report = rewriter.optimize(_chain(), passes=[AbsPlugin()], force=True).report.to_dict()
    assert any("needs a plugin for Magnitude" in note for note in report["notes"])


def test_an_input_that_does_not_parse_is_still_rewritten_and_the_reason_is_whole():
    text = """(float[1,1,4,4] x) => (float[1,1,?,?] y) { r = Relu(x)
        y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(r, box, scales) }"""
    model = parsed(text, box=np.array([0, 0, 0, 0, 1, 1, 1, 1.0]), scales=np.array([1, 1, 2, 2.0]))
    result = rewriter.optimize(model, passes=[CopyRelus()], force=True, verify=False)
    [note] = [note for note in result.report.to_dict()["notes"] if "cannot parse" in note]
    assert result.changed and "Resize" in note and "align_corners transformation modes" in note


def test_an_unverified_run_parses_only_a_changed_result(monkeypatch):
    calls = []
    monkeypatch.setattr(parsing, "parse_summary", lambda *given: calls.append(1) or network.parse_summary(*given))
    rewriter.optimize(_chain(), passes=[CopyRelus()], verify=False)
    assert not calls
    rewriter.optimize(_chain(), passes=[CopyRelus()], force=True, verify=False)
    assert len(calls) == 1


def test_check_asks_the_real_parser(monkeypatch):
    def said(model):
        found = rewriter.check(model, parse=True).findings
        return [(each.node, each.fixable) for each in found if each.code == "parser"]

    text = "(float[1,1,400,400] x) => (float[1,1] y) {{ p = MaxPool<kernel_shape=[400,400]>(x)  y = {} }}"
    assert said(_chain()) == []
    assert said(parsed(text.format("Flatten(p)"))) == [("p", True)]
    assert said(parsed(text.format("Bernoulli(p)"))) == [("y", False)]
    monkeypatch.setattr(process, "installed_engines", list)
    with pytest.raises(MeasureError, match="--parse needs a TensorRT"):
        said(_chain())


def test_a_residual_network_from_onnx_runtimes_default_quantizer_parses(tmp_path):
    from onnxruntime import quantization

    text = """(float[1,3,16,16] x) => (float[1,10] y) { a = Conv<pads=[1,1,1,1]>(x, u, b)  r = Relu(a)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  c = Conv<pads=[1,1,1,1]>(p, v, e)  s = Add(c, p)  t = Relu(s)
        g = GlobalAveragePool(t)  f = Flatten(g)  y = Gemm<transB=1>(f, w, h) }"""
    model = parsed(text, u=(8, 3, 3, 3), b=(8,), v=(8, 8, 3, 3), e=(8,), w=(10, 8), h=(10,))

    class Reader(quantization.CalibrationDataReader):
        pending = iter(noise(model))

        def get_next(self):
            return next(self.pending, None)

    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Reader())
    result = rewriter.optimize(tmp_path / "int8.onnx")
    assert result.report.to_dict()["parser"]["parses"] == [False, True]
    assert parser_error(result.model) is None


@pytest.mark.parametrize(
    ("is_asked_for", "patience", "is_shown"), [(True, 0.1, True), (False, 0.1, False), (True, 600, False)]
)
def test_a_parse_shows_progress_if_it_is_long_and_that_is_asked_for(
    monkeypatch, capsys, is_asked_for, patience, is_shown
):
    def slowly(*arguments):
        time.sleep(0.5)
        return network.parse_summary(*arguments)

    monkeypatch.setattr(parsing, "parse_summary", slowly)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    rewriter.optimize(_chain(), passes=[CopyRelus()], force=True, verify=False, progress=is_asked_for)
    shown = capsys.readouterr().err
    if is_shown:
        assert shown.count("TensorRT is parsing 5 nodes [00:0") > 1
        assert not shown.split("\r")[-2].strip(), "the line is wiped at the end"
    else:
        assert not shown
