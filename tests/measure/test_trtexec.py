"""The readers, against trtexec's documented formats, and the backend, against a script that imitates trtexec."""

import json
import shlex
import sys
import time

import numpy as np
import onnx
import pytest
from fake_tuning import bottlenecks
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_text import parsed

from rewriter.commands import main
from rewriter.errors import InputError, MeasureError
from rewriter.measure.backends import open_backend
from rewriter.measure.bench import bench, from_exports
from rewriter.measure.exports import read_layer_info, read_profile, read_times
from rewriter.measure.jobs import Job
from rewriter.measure.timing_cache import CacheFile
from rewriter.measure.trtexec_command import Command
from rewriter.report.timing import render

PROFILE = """[
  { "count" : 10 }
, { "name" : "conv", "timeMs" : 30, "averageMs" : 3, "medianMs" : 2.5, "percentage" : 75 }
, { "name" : "a "quoted" \\ name", "timeMs" : 10, "averageMs" : 1, "percentage" : 25 }
]"""
LAYER = {"Name": "conv", "LayerType": "CaskConvolution", "TacticName": "sm80_xmma_tensor16x8x16"}
SCRIPT = """
import json, pathlib, sys
log, version, *arguments = sys.argv[1:]
with open(log, "a") as stream:
    print(json.dumps(arguments), file=stream)
flags = dict(argument[2:].partition("=")[::2] for argument in arguments)
print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}]")
print("[I] Selected Device: Pretend")
model = pathlib.Path(flags.get("onnx") or flags["loadEngine"]).read_bytes()
if b"Tanh" in model:
    sys.exit("[E] [TRT] no tactic fits")
ms = 1 if b"Abs" in model else 2
for flag, text in {
    "exportTimes": json.dumps([{"computeMs": ms}] * 3),
    "exportProfile": json.dumps([{"count": 1}, {"name": "y", "averageMs": ms}]),
    "exportLayerInfo": json.dumps({"Layers": [{"Name": "y", "TacticName": "ffma"}]}),
}.items():
    if flag in flags:
        pathlib.Path(flags[flag]).write_text(text)
if "timingCacheFile" in flags:
    with open(flags["timingCacheFile"], "a") as stream:
        stream.write("built ")
if "saveEngine" in flags:
    pathlib.Path(flags["saveEngine"]).write_bytes(model)
"""


@pytest.fixture
def write(tmp_path):
    def make(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(tmp_path / name)

    return make


@pytest.fixture
def trtexec(tmp_path, write, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda version: [sys.executable, "-IS", write("trt exec.py", SCRIPT), str(tmp_path / "calls"), version]


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def model(op, name="x"):
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", 8]) for n in (name, "y"))
    graph = onnx.helper.make_graph([onnx.helper.make_node(op, [name], ["y"])], "g", [x], [y])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)


def test_times_leave_out_transfers(write):
    assert read_times(write("t.json", [{"computeMs": 0.5, "h2dMs": 9, "latencyMs": 11}])) == (500,)


@pytest.mark.parametrize("info", [{"Layers": [LAYER], "Bindings": []}, [LAYER]])
def test_a_profile_with_unescaped_names_and_either_form_of_layer_file(write, info):
    conv, other = read_profile(write("p.json", PROFILE), write("l.json", info))
    assert (conv.microseconds, conv.info) == (2500, LAYER)
    assert (other.name, other.microseconds, other.info) == ('a "quoted" \\ name', 1000, {})


def test_layers_may_be_bare_names_but_must_belong_to_the_profile(write):
    assert read_layer_info(write("l.json", {"Layers": ["conv"]})) == {"conv": {}}
    with pytest.raises(InputError, match="no layer in common"):
        read_profile(write("p.json", PROFILE), write("l.json", ["other"]))


@pytest.mark.parametrize("reader", [read_times, read_profile, read_layer_info])
@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", "[1]", PROFILE[:60], "[" * 9999, '[{"name": "a", "computeMs": NaN, "averageMs": -1}]'],
    ids=lambda text: text[:9],
)
def test_malformed_files_are_named(write, reader, text):
    with pytest.raises(InputError, match=r"bad\.json is not a file from trtexec"):
        reader(write("bad.json", text))


KEYS = st.sampled_from(["Dimensions", "Datatype", "Count", "Type", "Layers", "Name", "name", "count", "computeMs"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["Half", 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.sampled_from(["LayerType", "TacticName", "Metadata", "Inputs", "Outputs", "Constants", "Weights"])
TIMES = st.floats(0, 10) | VALUES
CONTENTS = st.one_of(
    st.tuples(st.just("times"), st.lists(st.fixed_dictionaries({"computeMs": TIMES}), max_size=2)),
    st.tuples(st.just("profile"), st.lists(st.fixed_dictionaries({"name": st.text(), "averageMs": TIMES}), max_size=2)),
    st.tuples(st.just("layers"), st.dictionaries(FIELDS, VALUES).map(lambda fields: [fields | {"Name": "conv"}])),
    st.tuples(st.sampled_from(["times", "profile", "layers"]), VALUES | st.binary()),
)


@settings(max_examples=200, deadline=None)
@given(CONTENTS)
def test_any_file_gives_a_report_or_a_one_line_error(tmp_path_factory, case):
    kind, content = case
    file, profile = (tmp_path_factory.getbasetemp() / name for name in ("fuzzed.json", "profile.json"))
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    profile.write_text(PROFILE)
    arguments = {"times": ([file, file],), "profile": ([], [file]), "layers": ([], [profile], [file])}[kind]
    try:
        report = from_exports(*arguments).to_dict()
    except InputError as error:
        assert "fuzzed.json" in str(error) and "\n" not in str(error)
    else:
        assert render(json.loads(json.dumps(report, allow_nan=False))).startswith("From trtexec")


def test_the_command_reads_exported_files(write, capsys):
    a, b = (write(f"{ms}.json", [{"computeMs": ms}]) for ms in (3, 2))
    assert main(["bench", "--read-times", a, "--read-times", b]) == 0
    assert main(["bench", "--read-profile", write("p.json", PROFILE), "--read-layers", write("l.json", [LAYER])]) == 0
    text = capsys.readouterr().out
    assert "1.50x" in text and "not compared" in text and "% on Tensor Cores" in text
    assert main(["bench", "--read-layers", a]) == 2
    assert main(["bench", "--read-times", a, "--read-times", b, "--read-profile", a]) == 2
    assert main(["bench", "--read-times", a, "--report", a]) == 2


def test_models_alternate_and_no_shell_sees_the_arguments(trtexec, tmp_path):
    name = "in:0; echo $HOME"
    shapes = [{name: (2, 8)}, {name: (1, 8)}]
    command = shlex.join(trtexec("8502"))
    result = bench(model("Relu", name), model("Abs", name), shapes=shapes, profile=True, trtexec=command)
    assert result.backend == {"gpu": "Pretend", "engine": "trtexec", "version": "8.5.2", "driver": "unknown"}
    assert [run.median_us for run in result.runs] == [[2000, 1000]] * 2 and result.outputs_agree is None
    assert [(p.layers[0].nodes, p.layers[0].tensor_cores) for p in result.profiles] == [(["y"], "no")] * 2
    _, build, _, *runs = calls(tmp_path)
    assert {"--fp16", f"--minShapes='{name}':1x8", f"--optShapes='{name}':2x8"} <= set(build)
    assert [run[0].removesuffix("model.engine")[-2] for run in runs[:4]] == list("0110")
    assert "--useCudaGraph" in runs[0]


def test_the_timing_cache_grows_across_builds_and_runs(trtexec):
    for _ in range(2):
        bench(model("Relu"), model("Abs"), shapes="x:1x8", trtexec=trtexec("8502"))
    assert CacheFile("Pretend", "8.5.2").read() == b"built " * 4


def test_a_report_does_not_overwrite_external_data(tmp_path, capsys):
    weighty = model("Relu")
    weighty.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(999, np.float32), "w"))
    onnx.save(weighty, tmp_path / "m.onnx", save_as_external_data=True, location="data.json")
    assert main(["bench", str(tmp_path / "m.onnx"), "--report", str(tmp_path / "data.json")]) == 2
    assert "external data" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "is_turned_off"), [("100300", False), ("110100", True)])
def test_a_dla_is_timed_without_a_cuda_graph(trtexec, tmp_path, version, is_turned_off):
    onnx.save(model("Abs"), tmp_path / "a.onnx")
    with open_backend([*trtexec(version), "--useDLACore=0"]) as backend:
        backend.run(Job((tmp_path / "a.onnx",), ({"x": (1, 8)},), rounds=1))
    flags = {argument for call in calls(tmp_path) for argument in call}
    assert "--useCudaGraph" not in flags and ("--noCudaGraph" in flags) == is_turned_off


def test_version_11_gets_no_precision_flag_and_one_failure_spares_the_rest(trtexec, tmp_path):
    paths = (tmp_path / "a.onnx", tmp_path / "b.onnx")
    for path, op in zip(paths, ("Tanh", "Abs"), strict=True):
        onnx.save(model(op), path)
    np.savez(tmp_path / "in.npz", x=np.ones((1, 8), np.float32))
    with open_backend(trtexec("110100")) as backend:
        bad, good = backend.run(Job(paths, ({"x": (1, 8)},), inputs=tmp_path / "in.npz", rounds=1, plugins=("p.so",)))
    assert "no tactic fits" in bad.error and good.median() == 1000
    flags = {argument.split("=")[0] for call in calls(tmp_path) for argument in call}
    assert {"--staticPlugins", "--loadInputs"} <= flags and not {"--fp16", "--useCudaGraph"} & flags


@pytest.mark.parametrize(
    ("command", "error", "cause"),
    [
        ("", InputError, "must name a program"),
        ("'unclosed", InputError, "cannot split"),
        (["./absent-trtexec"], MeasureError, "cannot run"),
        ([sys.executable, "-ISc", "pass"], MeasureError, "is it trtexec"),
    ],
)
def test_a_bad_command(command, error, cause):
    with pytest.raises(error, match=cause):
        open_backend(command)


def names(call):
    return [argument.partition("=")[0] for argument in call]


def test_each_flag_that_we_pass_yields_to_the_users_or_is_refused_by_name(trtexec, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((1, 8), np.float32))
    options = {"shapes": "x:1x8", "profile": True, "plugins": ["p.so"], "inputs": tmp_path / "in.npz"}
    bench(model("Relu"), trtexec=trtexec("100300"), **options)
    ours, yielding = {name for call in calls(tmp_path) for name in names(call)}, []
    for name in sorted(ours):
        try:
            Command(["trtexec", f"{name}=7"]).require_room_for(["p.so"])
            yielding.append(f"{name}={tmp_path / '7'}")
        except InputError as error:
            assert name in str(error)
    assert {"--duration", "--warmUp", "--iterations", "--fp16"} <= set(names(yielding)) < ours
    (tmp_path / "calls").unlink()
    bench(model("Relu"), trtexec=[*trtexec("100300"), *yielding], **options)
    assert all(set(yielding) <= set(call) and len(set(names(call))) == len(call) for call in calls(tmp_path))


def test_a_flag_inside_a_remote_command_counts_too():
    command = Command(["remote", "trtexec --duration=1 --noCudaGraph"])
    assert command.followed_by(["--duration=0", "--useCudaGraph", "--warmUp=0"])[2:] == ["--warmUp=0"]


@pytest.mark.parametrize(
    ("command", "precision", "is_converted"),
    [
        (["110100"], None, True),
        (["100300", "--stronglyTyped"], None, True),
        (["110100"], "tf32", False),
        (["100300"], None, False),
    ],
)
def test_a_conversion_for_the_timing_is_told(trtexec, command, precision, is_converted):
    result = bench(model("Relu"), shapes="x:1x8", precision=precision, trtexec=[*trtexec(command[0]), *command[1:]])
    assert any("after a conversion to FP16" in note for note in result.notes) == is_converted


@pytest.mark.parametrize(
    ("version", "own", "level"),
    [("8601", [], 2), ("8502", [], None), ("100300", ["--timingCacheFile=/dev/null"], None)],
)
def test_a_cheap_level_gets_a_timing_cache_of_its_own(trtexec, tmp_path, version, own, level):
    onnx.save(model("Relu"), tmp_path / "m.onnx")
    job = Job((tmp_path / "m.onnx",), ({"x": (1, 8)},), rounds=1, level=2, keeps_engines=True)
    with open_backend([*trtexec(version), *own]) as backend:
        assert [backend.run(job)[0].median() for _ in range(2)] == [2000] * 2
    [build] = [call for call in calls(tmp_path) if any(each.startswith("--saveEngine") for each in call)]
    assert ("--builderOptimizationLevel=2" in build) == bool(level)
    stored = [CacheFile("Pretend", backend.identity["version"], each).read() for each in (None, 2)]
    assert stored == ([b"", b""] if own else [b"", b"built "] if level else [b"built ", b""])


def test_trtexec_is_stopped_at_the_deadline(trtexec, tmp_path):
    onnx.save(model("Relu"), tmp_path / "m.onnx")
    with open_backend(trtexec("8601")) as backend:
        [timing] = backend.run(Job((tmp_path / "m.onnx",), ({"x": (1, 8)},), deadline=time.monotonic()))
    assert timing.timed_out


def test_what_a_topk_picks_is_left_out_of_the_comparison(trtexec):
    ranking = parsed(
        "(float[1,8] x) => (float[1,8] y, float[1,2] v, int64[1,2] i) { y = Relu(x)  v, i = TopK(y, k) }", k=[2]
    )
    assert "so these were not compared: 'i', 'v'" in bench(ranking, ranking, trtexec=trtexec("8601")).notes[0]


def test_tuning_and_its_reuse_run_through_the_command(trtexec, tmp_path, capsys):
    onnx.save(bottlenecks(45), tmp_path / "m.onnx")
    arguments = ["optimize", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "out.onnx"), "--passes", "pad-channels"]
    arguments += ["--trtexec", shlex.join(trtexec("100300")), "--tune-cache", str(tmp_path / "timings")]
    assert main([*arguments, "--tune"]) == main(arguments) == 0
    printed = capsys.readouterr().out
    assert (
        "2 blocks timed, with 3 builds" in printed and "timings of 2 blocks, from trtexec 10.3.0 on Pretend" in printed
    )
