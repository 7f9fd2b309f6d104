"""Plans: replay gives the same bytes, fits retrained weights, and refuses another graph."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from samples import FLAGS, FORCED, ROOT, command, model_of, ragged, refused, value, write

import rewriter

VERSION_1 = ROOT / "tests" / "data" / "plan-v1.json"


def wide():
    """A convolution that exceeds the CBUF only at some widths."""
    weights = numpy_helper.from_array(np.random.default_rng(0).normal(0, 0.02, (16, 512, 3, 3)).astype(np.float32), "w")
    node = helper.make_node("Conv", ["x", "w"], ["y"], "conv", pads=[1] * 4)
    return model_of([node], [value("x", [1, 512, "h", "w"])], [value("y", [1, 16, "h", "w"])], [weights])


def shape_arithmetic():
    nodes = [helper.make_node("Shape", ["x"], ["s"]), helper.make_node("Reshape", ["x", "s"], ["y"])]
    return model_of(nodes, [value("x", [2, 3])], [value("y", [2, 3])])


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (ragged, ["--target", "tensorrt-rtx"]),
        (ragged, ["--force"]),
        (ragged, ["--force", "--multiple", "32", "--precision", "tf32"]),
        (ragged, ["--target", "tensorrt-rtx", "--shape", "x:8x16x4000"]),
        (ragged, ["--static", "--shape", "x:2x16x50"]),
        (ragged, ["--force", "--to-fp16"]),
        (ragged, ["--target", "orin-dla", "--static", "--shape", "x:1x16x50"]),
        (wide, ["--target", "orin-dla", "--shape", "x:1x512x8x900"]),
        (wide, ["--target", "xavier-dla", "--static", "--shape", "x:1x512x8x160"]),
        (wide, ["--target", "orin-dla", "--force", "--shape", "x:1x512x8x900"]),
        (shape_arithmetic, ["--static"]),
    ],
    ids=lambda each: " ".join(each) if isinstance(each, list) else each.__name__,
)
def test_a_plan_alone_gives_the_same_bytes(tmp_path, capsys, make, flags):
    source, (first, second, plan, again) = write(make(), tmp_path / "m.onnx"), (tmp_path / name for name in "abcd")
    run = "optimize", source, "--no-verify"
    assert command(capsys, *run, "-o", first, *flags, "--save-plan", plan)[::2] == (0, "")
    assert command(capsys, *run, "-o", second, "--plan", plan, "--save-plan", again)[::2] == (0, "")
    assert source.read_bytes() != first.read_bytes() == second.read_bytes()
    assert again.read_bytes() == plan.read_bytes()


def test_a_plan_fits_retrained_and_renamed_weights():
    retrained = ragged(seed=1)
    retrained.graph.initializer[0].name = retrained.graph.node[0].input[1] = "onnx::Conv_17"
    retrained.graph.node[0].name = "another"
    replayed = rewriter.optimize(retrained, plan=rewriter.optimize(ragged(), **FORCED).plan)
    assert replayed.model == rewriter.optimize(retrained, **FORCED).model
    assert replayed.report.to_dict()["verification"]["outcome"] == "equivalent"


def test_a_plan_fits_whether_or_not_the_exporter_shared_equal_weights():
    shared = ragged(widths=(16, 45, 45, 16))
    del shared.graph.initializer[3]
    shared.graph.node.insert(0, helper.make_node("Identity", ["b1"], ["b2"]))
    plan = rewriter.optimize(shared, **FORCED).plan
    assert len(rewriter.optimize(ragged(1, (16, 45, 45, 16)), plan=plan).report.to_dict()["rewrites"]) == 2


def test_other_shapes_at_replay_change_only_the_verification():
    first = rewriter.optimize(wide(), target="orin-dla", shapes={"x": (1, 512, 8, 900)}, verify=False)
    assert rewriter.optimize(wide(), plan=first.plan, shapes={"x": (1, 512, 4, 4)}).model == first.model


def test_options_that_the_plan_overrides_are_noted():
    report = rewriter.optimize(ragged(), plan=VERSION_1, target="orin-dla", verify=False).report.to_dict()
    assert report["target"] == "tensorrt" and any("'target'" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("other", "mismatch"),
    [
        (ragged(widths=(16, 45, 16)), "it has 3 Conv nodes; the model has 2"),
        (ragged(widths=(16, 44, 90, 16)), "weight shapes differ"),
        (ragged(widths=(8, 45, 90, 16)), "?x8x?"),
        (ragged(opset=13), "opset: 17; the model's: 13"),
    ],
)
def test_a_version_1_plan_for_another_graph_names_the_mismatch(tmp_path, capsys, other, mismatch):
    source, out = write(other, tmp_path / "m.onnx"), tmp_path / "out.onnx"
    assert mismatch in refused(capsys, "optimize", source, "-o", out, "--plan", VERSION_1)
    assert not out.exists()


def test_a_version_1_plan_always_replays():
    model = rewriter.optimize(ragged(), plan=VERSION_1).model
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    found = [shapes[node.input[1]] for node in model.graph.node if node.op_type == "Conv"]
    assert found == [[48, 16, 3, 1], [96, 48, 3, 1], [16, 96, 3, 1]]
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_is_read_as_editors_save_it(tmp_path, encoding, ending):
    (tmp_path / "plan.json").write_bytes(VERSION_1.read_text().replace("\n", ending).encode(encoding))
    assert rewriter.Plan.load(tmp_path / "plan.json") == rewriter.Plan.load(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"version": 1', '"version": true', "valid 'version': it must be a whole number, not true"),
        ("trt-rewriter-plan", "trt-rewriter-report", "not a trt-rewriter plan"),
        ('"precision"', '"precisoin"', "unknown setting 'precisoin'"),
        ('"multiple": 8', '"multiple": 7', "does not fit"),
        ("pad-channels", "absent-pass", "unknown pass 'absent-pass'"),
        ('"round": 0,', "", "step 1"),
        ('"steps": [', '"steps": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_an_edited_plan_is_refused_with_the_cause(tmp_path, capsys, old, new, cause):
    source, plan = write(ragged(), tmp_path / "m.onnx"), tmp_path / "plan.json"
    plan.write_text(VERSION_1.read_text().replace(old, new))
    assert cause in refused(capsys, "optimize", source, "-o", source, "--plan", plan)


def test_a_plan_excludes_force(tmp_path, capsys):
    source = write(ragged(), tmp_path / "m.onnx")
    assert "only one" in refused(capsys, "optimize", source, "-o", source, "--plan", VERSION_1, *FLAGS)


_KEYS = st.sampled_from(["x", "shapes", "static", "multiple", "dla_limits", "tensorrt_version", "subgraphs", "Conv"])
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("orin-dla")
_JSON = st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner), max_leaves=4)


def _containers(tree):
    if isinstance(tree, dict | list) and tree:
        yield tree
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers(child)


@settings(max_examples=5 * settings.default.max_examples)
@given(st.data())
def test_any_altered_plan_replays_or_is_an_input_error(tmp_path_factory, data):
    plan, path = json.loads(VERSION_1.read_text()), tmp_path_factory.getbasetemp() / "altered.json"
    for _ in range(data.draw(st.integers(1, 2))):
        parts = list(_containers(plan))
        part = parts[data.draw(st.integers(0, len(parts) - 1))]
        keys = st.sampled_from(list(part)) | _KEYS if isinstance(part, dict) else st.integers(0, len(part) - 1)
        part[data.draw(keys)] = data.draw(_JSON)
    path.write_text(json.dumps(plan))
    try:
        result = rewriter.optimize(ragged(), plan=path, verify=False)
    except rewriter.InputError as error:
        assert str(error)
    else:
        assert len(result.report.to_dict()["rewrites"]) == len(plan["steps"])


def normed(merged):
    """Each convolution has a scale that is unsqueezed in the graph. Untrained, the exporter keeps one, and no bias."""
    model = ragged(seed=merged, widths=(16, 45, 45, 16))
    graph, nodes = model.graph, []
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "axes"))
    for i, (conv, tanh) in enumerate(zip(graph.node[:4:2], graph.node[1:4:2], strict=True)):
        if not (merged and i):
            scale = np.ones(45) if merged else np.linspace(0.5, 1.5 + i, 45)
            graph.initializer.append(numpy_helper.from_array(scale.astype(np.float32), f"g{i}"))
            nodes.append(helper.make_node("Unsqueeze", [f"g{i}", "axes"], [f"u{i}"]))
        if merged:
            del conv.input[2]
        tanh.input[0] = f"n{i}"
        nodes += [conv, helper.make_node("Mul", [conv.output[0], "u0" if merged else f"u{i}"], [f"n{i}"]), tanh]
    return model_of([*nodes, *graph.node[4:]], graph.input, graph.output, graph.initializer)


@pytest.mark.parametrize("merged", [False, True])
def test_a_plan_fits_when_only_one_export_merged_weights_and_dropped_biases(tmp_path, merged):
    options = {"passes": [*FORCED["passes"], "fold-affine"], "force": True}
    rewriter.optimize(normed(merged), **options, verify=False, save_plan=tmp_path / "plan.json")
    replayed = rewriter.optimize(normed(not merged), plan=tmp_path / "plan.json")
    assert replayed.model == rewriter.optimize(normed(not merged), **options, verify=False).model


def with_relu():
    model = ragged()
    model.graph.node[3].op_type = "Relu"
    return model


@pytest.mark.parametrize(
    ("other", "mismatch"),
    [
        (ragged(widths=(16, 45, 91, 16)), "at Conv 'conv2' the wiring, attributes or weight shapes differ"),
        (ragged(widths=(16, 45, 90)), "it goes on with Conv after Tanh 'tanh2'"),
        (ragged(widths=(16, 45, 90, 16, 16)), "it ends before the model's Conv 'conv4'"),
        (with_relu(), "it has Tanh where the model has Relu 'tanh2'"),
    ],
)
def test_a_mismatch_names_the_node(other, mismatch):
    with pytest.raises(rewriter.InputError, match=mismatch):
        rewriter.optimize(other, plan=rewriter.optimize(ragged(), **FORCED).plan)
