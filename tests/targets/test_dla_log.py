"""Reading trtexec's log, and comparing it with the prediction. The logs are made up from published fragments."""

import pytest
from dla_models import Net
from hypothesis import given, settings
from hypothesis import strategies as st

import rewriter
from rewriter.targets.dla.build_log import mentions, parse

PREFIX = "[12/01/2024-10:00:00] [I] [TRT] "
NEW = [
    "/b/Erf: DLA cores do not support ERF.",
    "Layer '/b/Erf' (UNARY): Unsupported on DLA. Switching this layer's device type to GPU.",
    "Layer 'c0' (CONSTANT): Unsupported on DLA. Switching this layer's device type to GPU.",
    "Validation failed for DLA layer: conv [2]. Switching to GPU fallback.",
    "---------- Layers Running on DLA ----------",
    "[DlaLayer] {ForeignNode[conv...pool]}",
    "---------- Layers Running on GPU ----------",
    "[GpuLayer] UNARY: /b/Erf",
    "[GpuLayer] CONVOLUTION: conv [2] + relu",
]


def explained(tmp_path, lines, encoding="utf-8"):
    net = Net(1, 4, 9, 9)
    x = net.op("MaxPool", net.conv("x", 4, 4, 1, 1, name="conv"), kernel_shape=[9, 9], name="pool")
    net.op("Relu", net.conv(net.op("Erf", x, name="/b/Erf"), 4, 4, 1, 1, name="conv [2]"), name="relu")
    (tmp_path / "log").write_bytes("".join(f"{PREFIX}{line}\r\n" for line in lines).encode(encoding))
    found = rewriter.check(net.model(), target="orin-dla", trtexec_log=tmp_path / "log").findings
    return {(f.code, f.node): f.message for f in found if f.code.startswith("log-")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_fallbacks_are_explained_and_disagreements_listed(tmp_path, encoding):
    found = explained(tmp_path, NEW, encoding)
    disagreements = {("log-disagreement", node) for node in ("pool", "conv [2]", "relu", "")}
    assert found.keys() == {("log-fallback", "/b/Erf"), *disagreements}
    assert "the DLA has no Erf (TensorRT: DLA cores do not support ERF.)" in found["log-fallback", "/b/Erf"]
    assert "pooling window 9 > 8" in found["log-disagreement", "pool"]


def test_without_sections_the_warnings_count(tmp_path):
    assert {node for _, node in explained(tmp_path, NEW[:4])} == {"/b/Erf", "conv [2]", "c0"}


def test_an_old_log():
    lines = [
        "Default DLA is enabled but layer up is not supported on DLA, falling back to GPU.",
        "--------------- Layers running on DLA: ",
        "{a,b}, {c}, ",
        "--------------- Layers running on GPU: ",
        "up, d + e, ",
    ]
    log = parse("\n".join(PREFIX + line for line in lines))
    assert (log.dla, log.gpu, log.refused) == (["{a,b}", "{c}"], ["up", "d + e"], ["up"])


def fully_connected(tmp_path, lines):
    net = Net(1, 4, 3, 3)
    x = net.op("Flatten", net.op("GlobalAveragePool", net.conv("x", 4, 4, 1, 1, name="stem"), name="mean"))
    net.op("Gemm", x, net.weight(4, 2), name="last")
    (tmp_path / "log").write_text("".join(f"[V] [TRT] {line}\n" for line in lines))
    found = rewriter.check(net.model(), target="orin-dla", trtexec_log=tmp_path / "log").findings
    return {(f.code, f.node): f.message for f in found if f.code.startswith("log-")}


ON_GPU = ["[GpuLayer] REDUCE: mean", "[GpuLayer] SHUFFLE: reshape_after_last"]
OFFLOADED = [
    f"{{ForeignNode[{ends}]}} successfully offloaded to DLA." for ends in ("stem", "last + (Unnamed Layer* 4)")
]
BY_LAYER = [NEW[4], *(f"[DlaLayer] CONVOLUTION: {name}" for name in ("stem", "last", "bias")), NEW[6]]


@pytest.mark.parametrize(
    "lines",
    [OFFLOADED + ON_GPU, BY_LAYER + ON_GPU + OFFLOADED, BY_LAYER + ON_GPU],
    ids=["no-headings", "by-layer", "no-count"],
)
def test_a_build_as_predicted_draws_no_disagreement(tmp_path, lines):
    found = fully_connected(tmp_path, lines)
    assert found.keys() == {("log-fallback", "mean"), ("log-fallback", "last")}
    assert "a reshape that TensorRT added" in found["log-fallback", "last"]


@pytest.mark.parametrize(
    "failure",
    [
        "Validation failed for DLA layer: stem. Switching to GPU fallback.",
        "{ForeignNode[stem]} cannot be compiled by DLA, falling back to GPU.",
    ],
)
def test_a_failure_after_the_sections_counts(tmp_path, failure):
    found = fully_connected(
        tmp_path, [*BY_LAYER, *ON_GPU, failure, "Number of DLA node candidates offloaded : 1 out of 2"]
    )
    assert "ran on the GPU, but was predicted on the DLA" in found["log-disagreement", "stem"]
    assert found["log-disagreement", ""] == "the build has 1 DLA subgraph; the prediction has 2"


def test_a_build_that_never_asked_for_the_dla(tmp_path):
    lines = [NEW[4], NEW[6], "[GpuLayer] 7[Constant]", "[GpuLayer] stem"]
    assert parse("\n".join(f"[TensorRT] INFO: {line}" for line in lines)).gpu == ["stem"]
    (message,) = fully_connected(tmp_path, lines).values()
    assert "not asked to use it" in message


def test_an_empty_gpu_section_ahead_of_the_compilation():
    log = parse(f"{NEW[6]}\nNo layer is running on GPU\n{{ForeignNode[…/a/b]}} successfully offloaded to DLA.")
    assert (log.on_gpu, log.subgraphs) == ([], 1)


def test_only_the_last_build_counts():
    runs = ["\n".join(NEW + OFFLOADED), "\n".join(OFFLOADED[:1]), "Throughput: 10 qps"]
    log = parse("".join(f"&&&& RUNNING TensorRT.trtexec\n{run}\n" for run in runs))
    assert (log.on_gpu, log.subgraphs) == ([], 1)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["DLA Layer a/b does not support dynamic shapes in any dimension."], "dynamic shapes"),
        (["DLA only supports FP16 and Int8 precision type. Switching a/b device type to GPU."], "FP16 and Int8"),
        (["This version of DLA does not support this.", "Validation failed for DLA layer: a/b."], "This version"),
        (["a/b: DLA only supports that.", "[GpuLayer] PLUGIN_V2: a/b"], "only supports that"),
    ],
)
def test_each_form_of_a_reason(lines, reason):
    log = parse("\n".join(PREFIX + line for line in lines))
    assert log.on_gpu == ["a/b"]
    assert reason in log.reasons["a/b"]


def test_a_log_without_a_dla_is_refused(tmp_path):
    with pytest.raises(rewriter.InputError, match="says nothing of layers on a DLA"):
        explained(tmp_path, ["Throughput: 10 qps"])


def test_a_name_is_not_found_inside_another():
    assert [mentions("PWN(conv10, /a/relu)", name) for name in ("conv1", "conv10", "relu")] == [False, True, False]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*NEW, "\n", PREFIX, "Layers running on GPU:", "Layer '", "{", ","]) | st.text()))
def test_noise_ahead_of_a_build_does_not_change_its_placement(noise):
    log = parse("".join(noise) + "\n" + "\n".join(NEW))
    assert (log.dla, log.gpu) == (["{ForeignNode[conv...pool]}"], ["/b/Erf", "conv [2] + relu"])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.text("abc/._[]():' 09", min_size=1).map(str.strip).filter(bool))
def test_any_name_is_read_back(name):
    log = parse(f"{PREFIX}Layer '{name}' (SLICE): Unsupported on DLA.\n{PREFIX}[GpuLayer] SLICE: {name}")
    assert log.refused == log.gpu == [name]
