"""Passes run in named phases, and only for the targets that they serve."""

import itertools
import json

import pytest
import zoo
from samples import ragged

import rewriter
from rewriter.engine import discovery, phases
from rewriter.pass_api import DLAS, Pass


class Watcher(Pass):
    def __init__(self, **attributes):
        vars(self).update(attributes, asked=0)

    def propose(self, graph, context):
        self.asked += 1
        return ()


def phases_of(passes):
    return [phase for phase, _ in itertools.groupby(phases.phase_of(*item) for item in passes.items())]


def test_the_passes_run_phase_by_phase_as_listed():
    selected = discovery.select()
    assert phases_of(selected) == [name for name, phase in phases.phases().items() if phase.passes]
    listed = [name for phase in phases.phases().values() for name in phase.passes]
    assert [name for name in selected if name in listed] == listed


def test_a_phase_stands_for_its_passes():
    assert list(discovery.select(["channels", "fold-pad"], skip=["merge-siblings"])) == [
        "fold-pad",
        "group-stacks",
        "merge-groups",
        "pad-channels",
    ]
    assert "folds" not in phases_of(discovery.select(skip=["folds"]))
    assert not rewriter.optimize(ragged(), passes="pad-channels", skip="channels", force=True).changed


def test_a_misspelt_phase_is_named():
    with pytest.raises(rewriter.InputError, match="repairs"):
        discovery.select(["repair"])


@pytest.mark.parametrize(
    ("attributes", "before", "after"),
    [
        ({"phase": "lifting"}, "conv1d-to-conv2d", "chain-pools"),
        ({"order": 3}, "conv1d-to-matmul", "restore-weight-quantizers"),
        ({}, "fold-dilation", "cancel-relayouts"),
    ],
)
def test_an_outside_pass_finds_its_place(attributes, before, after):
    names = list(discovery.select([Watcher(**attributes), *discovery.installed()]))
    place = names.index("watcher")
    assert (names[place - 1], names[place + 1]) == (before, after)


def test_a_pass_is_asked_only_for_its_targets():
    watcher = Watcher(targets=DLAS)
    rewriter.optimize(ragged(), passes=[watcher], verify=False)
    assert watcher.asked == 0
    rewriter.optimize(ragged(), passes=[watcher], verify=False, target="orin-dla")
    assert watcher.asked == 1


@pytest.mark.parametrize(
    "attributes",
    [{"phase": "late"}, {"targets": "orin-dla"}, {"traits": {}}, {"traits_by_kind": {"a": 1}}, {"references": "Swish"}],
    ids=str,
)
def test_a_wrong_declaration_is_named(attributes):
    with pytest.raises(rewriter.PassError, match=f"'watcher' has the {next(iter(attributes))} .*it must be"):
        rewriter.optimize(ragged(), passes=[Watcher(**attributes)])


def test_a_plan_replays_whatever_the_order_of_the_passes_is_now(tmp_path, monkeypatch):
    path, options = tmp_path / "plan.json", {"verify": False}
    made = rewriter.optimize(zoo.audio(), force=True, skip="cleanup", save_plan=path, **options)
    assert len({step["pass"] for step in json.loads(path.read_text())["steps"]}) > 3
    monkeypatch.setattr(discovery, "place_of", lambda name, rewrite: name)
    assert rewriter.optimize(zoo.audio(), plan=path, **options).model == made.model
