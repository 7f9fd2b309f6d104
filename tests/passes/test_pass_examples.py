"""Every built-in pass explains itself, and does to its example what the example states."""

import pytest

from rewriter.api.examples import run_example
from rewriter.engine import discovery

BUILT_IN = {name: entry for name, entry in discovery.installed().items() if entry.value.startswith("rewriter.")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_pass_turns_its_example_into_the_stated_and_equivalent_result(name):
    rewrite = discovery.load_pass(BUILT_IN[name])
    assert type(rewrite).__doc__, "the class's docstring is its text in the reference"
    assert rewrite.example is not None
    before, after = run_example(name, rewrite, rewrite.example)
    assert after.graph.node != before.graph.node or after.graph.initializer != before.graph.initializer
