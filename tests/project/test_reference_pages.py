"""The reference pages are those that the code gives, and leave nothing out."""

import ast
import re
import runpy

import pytest
from samples import ROOT

from rewriter.config import project

GENERATOR = runpy.run_path(ROOT / "docs" / "generate.py")


def stored(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.parametrize("name", GENERATOR["PAGES"])
def test_a_page_is_current(name):
    assert stored(name) == GENERATOR["page"](name), "run `make docs`"


def refusal_codes():
    for path in (*(ROOT / "passes").rglob("*.py"), *(ROOT / "rewriter").rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("Refusal", "Refused"):
                yield from (each.value for each in call.args[-2:-1] if isinstance(each, ast.Constant))


def test_each_code_of_a_refusal_is_explained():
    codes = set(refusal_codes())
    assert "not-zero-padding" in codes
    assert codes - set(re.findall(r"(?m)^\| `([\w-]+)` \|", stored("passes-reference.md"))) == set()


def test_each_key_of_the_project_is_listed_with_its_flag():
    assert set(re.findall(r"pyproject.toml:\*\* `([\w-]+)`", stored("settings-reference.md"))) == set(project.KEYS)
