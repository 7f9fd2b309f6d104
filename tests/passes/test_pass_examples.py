"""Every built-in pass explains itself, and does to its example what the example states."""

import re
from dataclasses import replace

import pytest

from rewriter.api.examples import run_example
from rewriter.engine import discovery
from rewriter.errors import PassError

BUILT_IN = {name: entry for name, entry in discovery.installed().items() if entry.value.startswith("rewriter.")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_pass_turns_its_example_into_the_stated_and_equivalent_result(name):
    rewrite = discovery.load_pass(BUILT_IN[name])
    assert type(rewrite).__doc__, "the class's docstring is its text in the reference"
    assert rewrite.example is not None
    before, after = run_example(name, rewrite, rewrite.example)
    assert after.graph.node != before.graph.node or after.graph.initializer != before.graph.initializer


@pytest.mark.parametrize("after", ["y = Conv(x, float[32,16,3,3])", "y = Conv<pads=[1,1,1,1]>", "... Pad(...)", ""])
def test_an_example_that_states_another_result_is_told_the_right_one(after):
    rewrite = discovery.load_pass(BUILT_IN["fold-pad"])
    with pytest.raises(PassError, match=re.escape(f"which is: {rewrite.example.after}")):
        run_example("fold-pad", rewrite, replace(rewrite.example, after=after), verify=False)
