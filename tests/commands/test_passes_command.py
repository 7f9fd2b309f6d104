"""`trt-rewriter passes`: the list, a phase, and one pass."""

import pytest
from samples import command, refused

from rewriter.engine import discovery, phases


def listed(text):
    """Each pass with the phase that it stands under."""
    blocks = [block.splitlines() for block in text.split("\n\n")]
    return [(row.split()[0], title.split(":")[0]) for title, *rows in blocks for row in rows]


def test_the_passes_stand_under_their_phases_in_the_order_in_which_they_run(capsys):
    status, text, _ = command(capsys, "passes")
    assert status == 0
    assert listed(text) == [(name, phases.phase_of(name, each)) for name, each in discovery.select().items()]


def test_a_phase_shows_only_its_passes(capsys):
    status, text, _ = command(capsys, "passes", "channels")
    assert status == 0 and phases.phases()["channels"].summary in text
    assert listed(text) == [(name, "channels") for name in discovery.select(["channels"])]


def test_a_pass_is_shown_with_its_text_its_example_and_its_refusals(capsys):
    status, text, _ = command(capsys, "passes", "fold-pad")
    text = " ".join(text.split())
    assert status == 0 and text.startswith("fold-pad: Fold a Pad of zeros")
    assert "TensorRT runs a Pad as a kernel of its own" in text and "Phase: merges" in text
    assert "a = Pad(x, [0,0,1,1,0,0,1,1]) # [1,16,34,34]" in text
    assert "--passes fold-pad --force: y = Conv<pads=[1,1,1,1]>(x, float[32,16,3,3])" in text
    assert "not-spatial-padding: The Pad crops" in text


@pytest.mark.parametrize(
    ("name", "fact"),
    [
        ("split-kernel", "Targets: orin-dla, xavier-dla Applied: on a DLA if"),
        ("split-kernel", "calibrate again"),
        ("unpack-sequences", "Applied: always where TensorRT cannot build"),
        ("merge-groups", "Applied: on tensorrt-rtx if it is estimated to be faster;"),
        ("merge-groups", "Only by --tune or --force: on tensorrt ("),
        ("pad-channels", "Only by --tune or --force: some rewrites on tensorrt ("),
    ],
)
def test_what_a_pass_declares_is_shown(capsys, name, fact):
    assert fact in " ".join(command(capsys, "passes", name)[1].split())


@pytest.mark.parametrize(("name", "nearest"), [("fold-pads", "fold-pad"), ("chanels", "channels")])
def test_an_unknown_name_gets_the_nearest(capsys, name, nearest):
    assert f"did you mean '{nearest}'" in refused(capsys, "passes", name)
