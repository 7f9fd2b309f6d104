"""A pass works on what another has made, or says why it does not."""

import json

import oracle
import pytest
from onnx_text import parsed

import rewriter


def outcomes(result, name):
    return {(remark.kind, remark.code) for remark in result.report.remarks if remark.pass_name == name}


def split_on_channels_last():
    return parsed(
        """(float[1,8,6,6] x) => (float[1,4,6,6] y) { a = Conv(x, u)  b = Transpose<perm=[0,2,3,1]>(a)
        c = Slice(b, start, end, axis)  d = Transpose<perm=[0,3,1,2]>(c)  y = Conv(d, w) }""",
        u=(16, 8, 1, 1), start=[0], end=[8], axis=[3], w=(4, 8, 1, 1),
    )  # fmt: skip


def test_a_slice_that_another_pass_has_moved_is_absorbed():
    result = rewriter.optimize(split_on_channels_last(), passes=["push-transposes", "absorb-shuffles"], force=True)
    assert oracle.counts(result.model) == {"Conv": 2}


def test_layers_that_another_pass_has_rewritten_are_merged():
    model = parsed(
        """(float[1,8,6,6] x) => (float[1,8,6,6] y) { a = Pad(x, pads)  b = Conv(a, u)  y = Conv(b, w) }""",
        pads=[0, 0, 1, 1, 0, 0, 1, 1], u=(8, 8, 3, 3), w=(8, 8, 1, 1),
    )  # fmt: skip
    result = rewriter.optimize(model, passes=["fold-pad", "merge-chains"], force=True)
    assert oracle.counts(result.model) == {"Conv": 1}


@pytest.mark.parametrize(
    ("first", "second", "text", "weights"),
    [
        ("pad-channels", "absorb-shuffles", "y = Conv(x, u)", {"u": (13, 8, 1, 1)}),
        ("pad-channels", "merge-chains", "a = Conv(x, u)  y = Conv(a, w)", {"u": (13, 8, 1, 1), "w": (8, 13, 1, 1)}),
        ("fold-width", "fold-outputs", "y = Conv<pads=[1,1,1,1]>(x, u)", {"u": (2, 8, 3, 3)}),
    ],
)
def test_a_pass_that_would_undo_another_says_so(first, second, text, weights):
    model = parsed(f"(float[1,8,16,16] x) => (float[1,c,16,16] y) {{ {text} }}", **weights)
    result = rewriter.optimize(oracle.forced(model, first), passes=[second], force=True)
    assert not result.changed
    assert ("refused", "would-undo") in outcomes(result, second)
    assert any(first in remark.message for remark in result.report.remarks)


def test_a_pass_says_nothing_of_its_own_results():
    model = parsed("(float[1,8,16,16] x) => (float[1,2,16,16] y) { y = Conv<pads=[1,1,1,1]>(x, u) }", u=(2, 8, 3, 3))
    assert outcomes(rewriter.optimize(model, passes=["fold-width"], force=True), "fold-width") == {
        ("applied", "forced")
    }


def test_a_plan_of_the_first_revision_finds_the_candidates_of_its_time(tmp_path):
    model, path = split_on_channels_last(), tmp_path / "plan.json"
    rewriter.optimize(model, passes=["push-transposes", "absorb-shuffles"], force=True, save_plan=path)
    assert oracle.counts(rewriter.optimize(model, plan=path).model) == {"Conv": 2}
    plan = json.loads(path.read_text())
    del plan["settings"]["revision"]
    path.write_text(json.dumps(plan))
    with pytest.raises(rewriter.InputError, match="absorb-shuffles"):
        rewriter.optimize(model, plan=path)
