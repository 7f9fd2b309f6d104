"""Models that are damaged, or that ask for more than their size justifies, are refused quickly."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_text import parsed
from samples import FORCED, model_of, ragged, refused, value, write

import rewriter

HUGE = [2**20, 2**20, 3]


def relocated(folder, **entries):
    path = write(ragged(), folder / "model.onnx", True)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../outside.bin", "sub/../../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, capsys, location):
    folder = tmp_path / "models"
    folder.mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(2**16))
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    path = relocated(folder, location=location.format(tmp_path))
    assert "outside the model's folder" in refused(capsys, "optimize", path, "-o", tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, "is missing"),
        ({"location": ""}, "is missing"),
        ({"location": "a\0b"}, "malformed"),
        ({"location": "n" * 5000}, "external data"),
        ({"offset": "many"}, "malformed"),
        ({"offset": "-1"}, "is truncated"),
        ({"offset": str(2**70)}, "is truncated"),
        ({"length": "4"}, "is truncated"),
    ],
    ids=["absent", "blank", "null", "long", "words", "negative", "far", "short"],
)
def test_broken_external_data_is_named(tmp_path, entries, cause):
    with pytest.raises(rewriter.InputError, match=cause):
        rewriter.optimize(relocated(tmp_path, **entries))


def test_missing_external_data_gives_status_2(tmp_path, capsys):
    path = write(ragged(), tmp_path / "model.onnx", True)
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin" in refused(capsys, "optimize", path, "-o", tmp_path / "out.onnx")


def test_a_proto_without_its_external_data_asks_for_the_path(tmp_path):
    with pytest.raises(rewriter.InputError, match="pass the model's path"):
        rewriter.optimize(onnx.load(write(ragged(), tmp_path / "model.onnx", True), load_external_data=False))


def _declaring(dims, **data):
    model = ragged()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w1", data_type=TensorProto.FLOAT, dims=dims, **data))
    return model


def _filled(dims):
    shape = numpy_helper.from_array(np.array(dims), "shape")
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["w"]), helper.make_node("Conv", ["x", "w"], ["y"])]
    return model_of(nodes, [value("x", [1, dims[1], 8])], [value("y", None)], [shape])


def _sparse():
    model = ragged()
    del model.graph.initializer[0]
    parts = numpy_helper.from_array(np.ones(1, np.float32), "w1"), numpy_helper.from_array(np.zeros(1, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, HUGE))
    return model


def _nested(depth):
    model = model_of([], [value("x", [1]), value("c", [], TensorProto.BOOL)], [value("y0", [1])])
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Relu", input=["x"], output=[f"y{depth}"])
    return model


def _calling(levels, calls, last):
    """Each function calls the next `calls` times, and the final one calls `last`."""

    def body(op):
        domain = "" if op == "Relu" else "local"
        return [helper.make_node(op, [f"t{i}"], [f"t{i + 1}"], domain=domain) for i in range(calls)]

    model = model_of(body("f0"), [value("t0", [1])], [value(f"t{calls}", [1])])
    model.opset_import.add(domain="local", version=1)
    for i in range(levels):
        nodes = body(f"f{i + 1}" if i + 1 < levels else last)
        model.functions.append(helper.make_function("local", f"f{i}", ["t0"], [f"t{calls}"], nodes, model.opset_import))
    return model


def _relu(source, shape):
    return model_of([helper.make_node("Relu", [source], ["y"])], [value("x", shape)], [value("y", shape)])


GREEDY = {
    "huge-weight": (_declaring(HUGE, raw_data=b"1234"), "limit"),
    "large-raw-weight": (_declaring([2**30, 1, 3], raw_data=b"1234"), "declares"),
    "large-listed-weight": (_declaring([2**30, 1, 3], float_data=[1]), "declares"),
    "negative-weight": (_declaring([-1, 16, 3]), "declares"),
    "huge-sparse-weight": (_sparse(), "limit"),
    "huge-fill": (_filled(HUGE), "limit"),
    "huge-input": (_relu("x", HUGE), "limit"),
    "nested": (_nested(20), "nested"),
    "absurdly-nested": (_nested(1000), "nested"),
    "recursive": (_calling(2, 1, "f0"), "recursive"),
    "exponential": (_calling(12, 10, "Relu"), "inlined"),
    "cycle": (_relu("y", [1]), "cycle"),
    "undefined": (_relu("z", [1]), "nothing defines"),
}
_CAPPED = """
import json, resource, sys, time
import rewriter.api.optimize
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28,) * 2)
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        outcome = f"changed: {rewriter.optimize(path, force=True, verify=False).changed}"
    except rewriter.InputError as error:
        outcome = str(error).removeprefix(path)
    print(json.dumps([outcome, time.process_time() - start]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
def test_tiny_files_that_ask_for_much_end_quickly_within_256_mib(tmp_path):
    cases = GREEDY | {"large-fill": (_filled([2**15 + 1, 2**15 + 1, 3]), "changed")}
    for name, (model, _) in cases.items():
        (tmp_path / name).write_bytes(model.SerializeToString())
    done = subprocess.run([sys.executable, "-c", _CAPPED, *cases], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    for (name, (_, cause)), line in zip(cases.items(), done.stdout.splitlines(), strict=True):
        outcome, seconds = json.loads(line)
        assert cause in outcome and seconds < 2, name


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Conv()", "Conv 'y' is malformed: it cannot have 0 inputs"),
        ("y = Mul(x)", "it cannot have 1 input"),
        ("y, z = Relu(x)", "it cannot have 2 outputs"),
        ("y = Add(x, ,x)", "it cannot have 3 inputs"),
        ("y = Clip(, x)", "an input that it needs is left out"),
        ("y = Transpose<perm=1.5>(x)", "'perm' cannot be of the type FLOAT"),
        ("y = Transpose<perm=[0,0,0]>(x)", "no order of axes"),
        ("y = If(x)", "it lacks the subgraph"),
        ("a = Transpose<perm=[0,1]>(x)  y = Relu(a)", "Transpose 'a' is invalid: .* the likely cause"),
    ],
)
@pytest.mark.parametrize("command", [rewriter.optimize, rewriter.check])
def test_a_malformed_node_is_named(command, nodes, cause):
    with pytest.raises(rewriter.InputError, match=cause):
        command(parsed(f"(float[2,4,6] x) => (float[?,?,?] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    "node", ["Unsqueeze<axes=[0]>(x)", "LeakyRelu<alpha=1>(x)", 'Relu<plugin_version="1">(x, x)', "Mish(x, x)"]
)
def test_what_tensorrt_may_take_is_not_refused_as_malformed(node):
    model = parsed(f"(float[2,4,6] x) => (float[?,?,?] y) {{ y = {node} }}")
    assert rewriter.optimize(model, verify=False).model == model


SMALL = ragged(widths=(2, 3, 2)).SerializeToString()


@pytest.mark.parametrize("options", [FORCED, {"verify": False}], ids=["forced", "default"])
@settings(max_examples=10 * settings.default.max_examples)
@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_corrupted_bytes_give_a_model_or_an_input_error(tmp_path_factory, options, changes):
    data, path = bytearray(SMALL), tmp_path_factory.getbasetemp() / "corrupted.onnx"
    for place, byte in changes:
        data[place] = byte
    path.write_bytes(data)
    try:
        result = rewriter.optimize(path, **options)
    except rewriter.InputError:
        return
    except rewriter.PassError as error:  # TensorRT cuts a name at a NUL, so the names made from it then clash
        assert "parses the model, but not after" in str(error) and "\0" in str(error)
        return
    assert result.model.graph.output == onnx.load(path).graph.output
    assert json.loads(json.dumps(result.report.to_dict()))["counts"] and str(result.report)
