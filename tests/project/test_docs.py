"""Every Python example in the manual runs, and the manual links only to what exists."""

import contextlib
import re

import onnx
import pytest
import zoo
from samples import ROOT

import rewriter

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
        onnx.save(zoo.model_from(text, k=(8, 3, 1, 1)), file)
    needs_a_gpu = "bench(" in EXAMPLES[name] or "tune=True" in EXAMPLES[name]
    with contextlib.suppress(rewriter.MeasureError) if needs_a_gpu else contextlib.nullcontext():
        exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
