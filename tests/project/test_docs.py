"""Every Python example in the manual runs, and the manual links only to what exists."""

import contextlib
import json
import re
import subprocess
import sys

import chart
import onnx
import profile_sums
import pytest
import tuning
from onnx_text import parsed
from samples import ROOT

import rewriter
from rewriter import pass_api
from rewriter.api.examples import run_example
from rewriter.commands import main
from rewriter.engine import discovery

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    """Examples may use model.onnx and fast.onnx, whose input is `images`."""
    monkeypatch.chdir(tmp_path)
    text = "(float[n,3,h,w] images) => (float[n,8,p,q] scores) { scores = Conv<strides=[32,32]>(images, k) }"
    for file in ("model.onnx", "fast.onnx"):
        onnx.save(parsed(text, k=(8, 3, 1, 1)), file)
    needs_a_gpu = "bench(" in EXAMPLES[name] or "tune=True" in EXAMPLES[name]
    with contextlib.suppress(rewriter.MeasureError) if needs_a_gpu else contextlib.nullcontext():
        exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "example"})


def test_the_rule_in_the_guide_needs_only_its_file_and_its_entry_point(tmp_path, monkeypatch, request):
    [entry_point] = re.findall(r"(?m)^drop-second-relu = .*", (ROOT / "docs" / "writing-a-pass.md").read_text())
    info = tmp_path / "my_package-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trt_rewriter.passes]\n" + entry_point.replace('"', ""))
    (tmp_path / "my_package.py").write_text(EXAMPLES["writing-a-pass.md-1"].partition("\nmodel = ")[0])
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("my_package", None))
    rule = discovery.select(["merges"])["drop-second-relu"]
    before, after = run_example("drop-second-relu", rule, rule.example)
    assert (len(before.graph.node), len(after.graph.node)) == (2, 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_guide_shows_every_name_that_a_pass_may_import():
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", (ROOT / "docs" / "writing-a-pass.md").read_text()))
    assert [name for name in pass_api.__all__ if not re.search(rf"(?<![\w.]){name}\b", code)] == []


def test_the_output_for_the_demo_is_quoted_as_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, ROOT / "examples" / "demo.py", "model.onnx"], check=True)
    assert main(["optimize", "model.onnx", "-o", "fast.onnx"]) == 0
    [quoted] = re.findall(r"(?ms)^```text\n(.*?)^```", (ROOT / "docs" / "speed-up.md").read_text())
    assert capsys.readouterr().out.startswith(quoted)


def test_the_hand_written_pages_have_at_most_18000_words():
    """Counted as by `wc -w`. The pages with "reference" in their names are generated."""
    words = {page.name: len(page.read_text().split()) for page in PAGES if "reference" not in page.name}
    assert sum(words.values()) <= 18_000, words


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    folders = ("rewriter", "passes", "benchmarks", "examples", "tests")
    text = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert [name for name in re.findall(r"(?<![/\w])docs/[\w-]+\.md", text) if not (ROOT / name).exists()] == []


def stored_results(*sets):
    results = chart.Results()
    for name in sets:
        for path in sorted((ROOT / "benchmarks" / "results").glob(f"{name}*.json")):
            results.read(path)
    return results


def rows(table):
    return set(table.splitlines())


@pytest.mark.parametrize(
    ("name", "variant"), [("everyday", "tensorrt"), ("classic", "tensorrt"), ("rtx", "tensorrt-rtx")]
)
def test_the_speed_tables_are_those_of_the_stored_and_verified_results(name, variant):
    results, page = stored_results(name), (ROOT / "docs" / "benchmarks.md").read_text()
    assert not list(results.problems([variant]))
    assert rows(chart.table(results, [variant])) <= rows(page)


def test_the_headline_and_the_profiles_are_those_of_the_stored_results():
    results, page = stored_results("everyday", "classic"), (ROOT / "docs" / "benchmarks.md").read_text()
    mean, median, worst = (summary(results.speedups("static", "tensorrt")) for summary in chart.SUMMARIES.values())
    headline = f"**{mean:.2f}x on classic TensorRT, with a median of {median:.2f}x, and {worst:.2f}x on the worst"
    assert headline in (ROOT / "README.md").read_text()
    assert f"the geometric mean is **{mean:.2f}**, the median {median:.2f} and the worst {worst:.2f}" in page
    assert rows(profile_sums.table(results, "tensorrt")) <= rows(page)


def test_no_stored_result_at_a_batch_of_1_or_with_a_profile_is_a_loss():
    results = stored_results("deployed")
    assert not list(results.problems(["tensorrt"]))
    table = chart.deployed(results, "tensorrt")
    assert rows(table) <= rows((ROOT / "docs" / "benchmarks.md").read_text())
    assert min(map(float, re.findall(r"\d+\.\d\d", table))) >= 0.97


def test_the_table_of_the_twins_is_that_of_the_stored_and_verified_results():
    results = stored_results("blocks")
    assert all(each["sha256"] in results.verified for found in results.timed.values() for each in found.values())
    assert rows(chart.twins(results)) <= rows((ROOT / "docs" / "benchmarks.md").read_text())


def test_the_table_of_the_tuner_is_that_of_the_stored_and_verified_results():
    stored = json.loads((ROOT / "benchmarks" / "results" / "tuning.json").read_text())
    assert {outcome for row in stored for outcome in row["verification"].values()} == {"equivalent"}
    assert rows(tuning.table(stored)) <= rows((ROOT / "docs" / "benchmarks.md").read_text())


def test_the_predicted_dla_placements_are_those_of_the_stored_results():
    stored = (ROOT / "benchmarks" / "results" / "dla-placement.txt").read_text().replace(" equivalent |", "")
    shown = re.findall(r"(?m)^\|.*% → .*", (ROOT / "docs" / "dla.md").read_text())
    assert shown
    assert set(shown) <= rows(stored)
