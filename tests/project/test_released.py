"""What programs call and users stored with the first release still works. The files in data/released never change."""

import hashlib
import json
import runpy
import shutil

import pytest
import zoo
from onnx_text import parsed
from samples import ROOT

import rewriter
from rewriter.config.project import project_settings
from rewriter.tune.cache import Cache

RELEASED = ROOT / "tests" / "data" / "released"
OUTLINES = json.loads((RELEASED / "outlines.json").read_text())


@pytest.mark.parametrize("name", OUTLINES)
def test_a_stored_plan_gives_the_same_graph(name):
    result = rewriter.optimize(zoo.MODELS[name.split(".")[0]](), plan=RELEASED / name, verify=False)
    assert hashlib.sha256(zoo.outline(result.model).encode()).hexdigest()[:16] == OUTLINES[name]


def test_stored_settings_are_read(tmp_path):
    shutil.copy(RELEASED / "settings.toml", tmp_path / "pyproject.toml")
    assert project_settings(tmp_path / "models" / "detector.onnx") == {
        "target": "orin-dla",
        "tensorrt_version": "10.3",
        "errors": ["dla-cbuf"],
        "ignore": ["dla-border-reshape"],
        "static": True,
        "shapes": [{"images": (1, 3, 640, 640)}],
        "dla_limits": {"cbuf_banks": 15},
    }


def test_a_stored_tuning_cache_is_read():
    [trial] = Cache(RELEASED / "tuning-1.jsonl").listed.values()
    assert trial.times[0][:3] == (2, 1, 1.9)


def test_the_example_pass_of_that_release_is_chosen_and_verified():
    trim = runpy.run_path(RELEASED / "trim_channels.py")["TrimChannels"]()
    model = parsed(
        "(float[2,64,32,32] x) => (float[2,16,30,30] y) { c = Conv(x, w)  y = Slice(c, start, end, axis) }",
        w=(256, 64, 3, 3), start=[0], end=[16], axis=[1],
    )  # fmt: skip
    assert zoo.outline(rewriter.optimize(model, passes=[trim]).model) == "Conv(,16x64x3x3)"


def parts(line):
    """A pinned line as what it names, and its parameters, fields, keys or choices."""
    if "(" in line:
        name, _, rest = line.partition("(")
        return name, [part for part in rest[:-1].split(", ") if part]
    if line.startswith("trt-rewriter-") and ":" in line:
        return line.partition(":")[0], sorted(line.partition(":")[2].split())
    if line.startswith("trt-rewriter "):
        words = line.split()
        return " ".join(words[:3]), sorted(word for each in words[3:] for word in each.split("|"))
    return line, []


# No user doc of that release shows these; CHANGELOG.md says where they went.
UNDOCUMENTED = ("Array", "Dim", "Size", "connected", "counted", "is_expanded", "product", "quotient", "round_up")
UNDOCUMENTED += ("weights_refusal", "window")


def test_the_documented_interface_has_only_grown():
    now = dict(map(parts, (ROOT / "tests" / "data" / "public-api.txt").read_text().splitlines()))
    for name, old in map(parts, (RELEASED / "public-api.txt").read_text().splitlines()):
        if name.removeprefix("rewriter.pass_api.") in UNDOCUMENTED:
            continue
        new = [part.replace("precision=None", "precision='fp16'") for part in now[name]]  # still FP16 without Q/DQ
        positional = old[: old.index("*")] if "*" in old else old
        assert set(old) <= set(new), name
        assert name.startswith("trt-rewriter") or new[: len(positional)] == positional, name
