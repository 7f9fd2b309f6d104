"""The rules of the code's layout that import-linter and ruff cannot see."""

import ast
import importlib.metadata
import re

from samples import ROOT

import rewriter
from rewriter import pass_api
from rewriter.engine import discovery, phases
from rewriter.pass_api import internal


def sources(folder):
    return {path: path.read_text() for path in (ROOT / folder).rglob("*.py")}


def test_the_engine_holds_no_name_of_a_pass():
    names = [name for name, entry in discovery.installed().items() if entry.value.startswith("rewriter.")]
    pattern = re.compile(rf"(?<![\w-])({'|'.join(names)})(?![\w-])")
    assert {path.name: found for path, text in sources("rewriter").items() if (found := pattern.findall(text))} == {}


def imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}:{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (f"{alias.name}:" for alias in node.names)


def test_built_in_passes_use_only_the_pass_api():
    used = {name for text in sources("passes").values() for name in imports(text) if name.startswith("rewriter")}
    assert used <= {f"{module.__name__}:{name}" for module in (pass_api, internal) for name in module.__all__}


def test_the_passes_are_grouped_and_none_holds_an_order():
    assert len([path for path in (ROOT / "passes").iterdir() if path.name != "__pycache__"]) <= 10
    for name, rewrite in discovery.select().items():
        if type(rewrite).__module__.startswith("rewriter."):
            assert phases.phase_of(name, rewrite) and rewrite.order == pass_api.Pass.order


def test_no_module_imports_what_is_private_to_another():
    used = {name for folder in ("rewriter", "passes") for text in sources(folder).values() for name in imports(text)}
    assert [name for name in used if re.search(r"[.:]_[a-zA-Z]", name)] == []


def test_the_version_is_that_of_the_package():
    assert rewriter.__version__ == importlib.metadata.version("trt-rewriter")
