"""The GPU rules take the rewrites that were measured to win, and leave those that were measured to lose."""

import json
from dataclasses import asdict

import fit_rtx
import pytest
from layers import SWEEPS, Case, variants

import rewriter
from rewriter.files import parse_toml
from rewriter.targets.gpu import rtx_kernels
from rewriter.targets.gpu.costs import RATES

IMAGES = (8, 112, 112)
STEM = Case(3, 64, (7, 7), (32, 224, 224), (2, 2), first=True)
NARROW_GROUPS = Case(128, 128, (3, 3), (32, 56, 56), groups=32)
WINS_ON_BOTH = [
    (Case(1, 512, (512,), (4, 160000), (128,), first=True), "fold-stride"),
    (Case(3, 768, (16, 16), (32, 224, 224), (16, 16), first=True), "fold-stride"),
    (Case(1024, 1, (1024,), (1, 512), (256,), transposed=True), "deconv-to-conv"),
]
WINS_ON_RTX = [
    (Case(45, 45, (3, 3), IMAGES), "pad-channels"),
    (Case(116, 116, (3, 3), IMAGES), "pad-channels"),
    (Case(30, 30, (3, 3, 3), (2, 16, 56, 56)), "pad-channels"),
    (Case(24, 1, (2, 2), (4, 320, 320), (2, 2), transposed=True), "deconv-to-conv"),
    (STEM, "fold-stride"),
    (NARROW_GROUPS, "merge-groups"),
    (Case(128, 128, (7,), (1, 4096), dilation=12), "fold-dilation"),
    (Case(64, 32, (2, 2, 2), (1, 32, 32, 32), (2, 2, 2), transposed=True), "deconv-to-conv"),
]
LOSES = [
    (Case(128, 128, (3, 3), (1, 56, 56), groups=32), "merge-groups"),
    (Case(20, 20, (3, 3), IMAGES), "pad-channels"),
    (Case(12, 12, (3, 3), IMAGES), "pad-channels"),
    (Case(3, 16, (3, 3), (4, 640, 640), (2, 2), first=True), "fold-stride"),
    (Case(3, 16, (3, 3), (4, 640, 640), (2, 2), first=True), "pad-channels"),
    (Case(64, 128, (3, 3), IMAGES, (2, 2)), "fold-stride"),
    (Case(64, 1, (3, 3), IMAGES), "pad-channels"),
    (Case(128, 128, (7, 7), (32, 56, 56), groups=128), "merge-groups"),
    (Case(128, 64, (2, 2), (8, 56, 56), (2, 2), transposed=True), "deconv-to-conv"),
    (Case(64, 64, (3, 3, 3), (1, 64, 64, 64)), "conv3d-to-conv2d"),
]


def remarks(case, name, target):
    report = rewriter.optimize(case.model(), target=target, passes=[name], verify=False).report.to_dict()
    layer = next(conv for conv in report["convolutions"] if conv["node"] == "layer")
    return {remark["code"] for remark in layer["remarks"]}


def test_a_long_grouped_kernel_that_needs_its_own_reformats_is_left_to_the_tuner_on_classic():
    """Folded by 4 it gains no more than the margin there, and by 8 it may lose on a small GPU."""
    case = Case(768, 768, (127,), (4, 500), groups=16)
    assert remarks(case, "fold-width", "tensorrt") == {"worth-tuning"}
    assert "pays" in remarks(case, "fold-width", "tensorrt-rtx")


@pytest.mark.parametrize(("case", "name"), WINS_ON_BOTH)
def test_what_won_on_both_engines_is_applied_for_both(case, name):
    assert "pays" in remarks(case, name, "tensorrt") & remarks(case, name, "tensorrt-rtx")


@pytest.mark.parametrize(("case", "name"), WINS_ON_RTX)
def test_what_won_on_one_engine_is_not_applied_for_the_other(case, name):
    assert remarks(case, name, "tensorrt-rtx") == {"pays"}
    assert remarks(case, name, "tensorrt") <= {"not-profitable", "worth-tuning"}


@pytest.mark.parametrize(("case", "name"), LOSES)
def test_what_lost_is_not_applied(case, name):
    assert remarks(case, name, "tensorrt-rtx") == {"not-profitable"}


@pytest.mark.parametrize(("case", "name"), [(STEM, "fold-stride"), (NARROW_GROUPS, "merge-groups")])
def test_the_pass_that_serves_a_layer_best_gets_it(case, name):
    result = rewriter.optimize(case.model(), target="tensorrt-rtx", verify=False)
    assert [step["pass"] for step in result.report.to_dict()["rewrites"]] == [name]
    assert not rewriter.optimize(result.model, target="tensorrt-rtx", verify=False).changed


def test_every_rule_names_a_sweep_and_the_last_takes_any_layer():
    assert {kernel.sweep for kernel in rtx_kernels.KERNELS} <= SWEEPS.keys()
    assert not rtx_kernels.KERNELS[-1].bounds


def test_the_fit_prints_a_table_that_can_stand_in_the_file_of_rates(tmp_path, capsys):
    case = Case(64, 64, (3, 3), IMAGES)
    params, _ = next(iter(variants(case)))
    (path := tmp_path / "layers.json").write_text(
        json.dumps({"rows": [{"case": asdict(case), "params": params, "us": 90}]})
    )
    fit_rtx.main([path])
    printed, stored = parse_toml(capsys.readouterr().out)["tensorrt-rtx"]["layers"], RATES["tensorrt-rtx"]["layers"]
    assert [*printed] == [*stored]
    assert printed["aligned to 64"] != stored["aligned to 64"] and printed["depthwise"] == stored["depthwise"]
