"""`--calibration-cache`: a Q/DQ model becomes a plain one, whose scales follow the rewrites into a cache."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rewriter.api.settings import Settings
from rewriter.api.without_quantizers import large_error, missing_scales, plain_for, worst
from rewriter.config.choices import release
from rewriter.convert.calibration_cache import cache_text, version_number
from rewriter.convert.scales import Scales
from rewriter.engine.plan import Recording
from rewriter.engine.site import Chooser, Decision, Site
from rewriter.errors import InputError
from rewriter.files import PathLike, is_same_file, replacing
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.pass_api.target import Target, has_strong_types
from rewriter.report.records import Finding
from rewriter.report.report import Facts
from rewriter.text import counted

FLAG = "--calibration-cache"
CODE = "calibration-cache"

_USUAL_RELEASE = (10, 3)  # for a GPU, where none is given


@dataclass(frozen=True)
class Cache:
    path: PathLike
    text: str

    @contextmanager
    def written_with(self, model: PathLike) -> Iterator[None]:
        """The cache is on disk before the block writes its model, and gets its name only after that has succeeded."""
        if is_same_file(self.path, model):
            raise InputError(f"cannot write {model}: it is the calibration cache")
        with replacing(self.path) as stream:
            stream.write(self.text.encode())
            stream.flush()
            yield


def _require_usable(settings: Settings, target: Target) -> None:
    if has_strong_types(target):
        raise InputError(f"TensorRT for RTX, and TensorRT from 11 on, read Q/DQ nodes and no cache; drop {FLAG}")
    if target.precision != "int8":
        raise InputError(f"{FLAG} is for an INT8 build, not {target.precision}; give --precision int8")
    if half := settings.narrowing:
        raise InputError(f"{FLAG} needs no --to-{half}: trtexec's --fp16 covers the layers that are not in INT8")
    if settings.bench:
        raise InputError(f"--bench would build without the cache of {FLAG}; time the result with trtexec --calib")
    if settings.fix:
        raise InputError(f"--fix makes only exact changes, and {FLAG} is lossy; use optimize")


def require_as_planned(asked: Settings, plan: Recording) -> None:
    """A plan says whether its model was converted. It names no file, so that replaying one writes only where asked."""
    is_planned = bool(plan.settings.get("calibration_cache"))
    if is_planned and asked.calibration_cache is None:
        raise InputError(f"the plan converts a Q/DQ model; say where its scales go with {FLAG} FILE")
    if not is_planned and asked.calibration_cache is not None:
        raise InputError(f"the plan was made without {FLAG}; drop the flag, or make a new plan with it")


def _version(settings: Settings, target: Target) -> int:
    given = release(settings.tensorrt_version) if settings.tensorrt_version else ()
    patch = given[2] if len(given) > 2 else 0
    return version_number(*(target.tensorrt_version or _USUAL_RELEASE), patch)


class Calibration:
    """One conversion. `model` is the plain model, which a run then cuts and rewrites."""

    def __init__(self, quantized: Model, path: PathLike, settings: Settings) -> None:
        target = settings.judge("int8").target
        _require_usable(settings, target)
        self._quantized, self._path, self._version = quantized, path, _version(settings, target)
        self._plain = plain_for(FLAG, quantized)
        self.model = self._plain.model
        self._scales = Scales(self.model.graph, self._plain.scales)

    @staticmethod
    def asked_for(quantized: Model, settings: Settings) -> Calibration | None:
        path = settings.calibration_cache
        return None if path is None else Calibration(quantized, path, settings)

    def following(self, model: Model, choose: Chooser) -> Chooser:
        """A chooser for the rewriting of `model` that decides as `choose` does, and lets the scales follow."""
        self._scales = self._scales.on(model.graph)

        def chosen(site: Site) -> Decision | None:
            decision = choose(site)
            if decision and decision.change:
                self._scales.follow(decision.change)
            return decision

        return chosen

    def findings(self, has_data: bool) -> list[Finding]:
        """For `check`, after the rewriting. With data, `optimize` would measure the missing scales."""
        self._scales.complete()
        fix = "turn them into a plain model and a calibration cache, which is lossy"
        found = [Finding(CODE, "error", "", "the model has Q/DQ nodes", fix, True)]
        return found if has_data else found + missing_scales(self._scales.missing(), has_data)

    def finish(
        self, rewritten: Model, facts: Facts, feeds: Sequence[Feed] | None, shapes: Shapes | None, verify: bool
    ) -> Cache:
        """For `optimize`, after the rewriting: complete the scales, measure the loss, and report both."""
        from rewriter.verify import quantization

        self._scales.complete()
        measured = {}
        if feeds and (lacking := self._scales.missing()):
            measured = quantization.peaks(rewritten, lacking, feeds)
            self._scales.add_peaks(measured)
        scales = self._scales.current()
        given = len(scales.keys() & self._plain.scales.keys())
        section: dict[str, Any] = {
            "cache": os.fspath(self._path),
            "tensorrt_version": self._version,
            "scales": {"given": given, "derived": len(scales) - given - len(measured), "measured": len(measured)},
            "missing": self._scales.missing(),
            "asymmetric": self._plain.asymmetric,
            "restored": self._plain.restored,
            "errors": None,
        }
        if verify:
            plain, sizes = reload(self.model), shape_sets(rewritten, shapes)[0]
            data = feeds or [quantization.random_feed(rewritten, sizes, self._plain.input_ranges)]
            section["errors"] = {
                "data": "given" if feeds else "random",
                "plain": quantization.errors(self._quantized, plain, data),
                "int8": quantization.errors(reload(rewritten), quantization.simulated(rewritten, scales), data),
            }
        facts.sections["calibration"] = section
        facts.conversions[FLAG] = "move the Q/DQ nodes' scales into a calibration cache, which is lossy; see the notes"
        facts.notes += _notes(section)
        facts.findings += missing_scales(section["missing"], bool(feeds))
        if errors := section["errors"]:
            facts.findings += large_error([*errors["plain"].values(), *errors["int8"].values()], bool(feeds))
        return Cache(self._path, cache_text(scales, self._version))


def _notes(section: dict[str, Any]) -> list[str]:
    errors, counts = section["errors"], section["scales"]
    if errors is None:
        notes = ["removed the Q/DQ nodes, which is lossy; the error was not measured"]
    else:
        notes = [
            f"removed the Q/DQ nodes, which is lossy: on {errors['data']} inputs, the plain model's relative L2 error "
            f"against the Q/DQ model is {worst(errors['plain'])}; the rewrites were verified against the plain model",
            f"with its tensors rounded to the cache's scales on the CPU, the result's relative L2 error against "
            f"the plain model is {worst(errors['int8'])}",
        ]
    notes.append(
        f"{section['cache']} has {counted(sum(counts.values()), 'scale')}: {counts['given']} from the model, "
        f"{counts['derived']} derived from those, {counts['measured']} measured on --inputs"
    )
    if section["restored"]:
        notes.append(f"restored {counted(section['restored'], 'Relu or Clip node')} that quantizers had absorbed")
    if section["asymmetric"]:
        notes.append(
            f"a cache has no zero points, so {counted(section['asymmetric'], 'tensor')} lost up to one bit; "
            "quantize symmetrically to avoid that"
        )
    return notes
