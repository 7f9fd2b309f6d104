"""Plans: the choices of a run, to be replayed on the same architecture with any weights."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rewriter.engine.choosers import tidied
from rewriter.engine.fingerprint import fitted
from rewriter.engine.site import Decision, Site
from rewriter.errors import InputError
from rewriter.files import PathLike, read_json, require_apart, write_text
from rewriter.graph.draft import Refused
from rewriter.graph.model import Model
from rewriter.graph.opsets import NEWEST_RAISED, OLDEST_WRITTEN
from rewriter.pass_api.contract import Pass
from rewriter.report.records import Remark, Step
from rewriter.report.terminal import shortened
from rewriter.text import counted

FORMAT, VERSION = "trt-rewriter-plan", 1
# The codes of rewrites that fit the architecture, but would spoil the result or its build.
_HARMFUL = ("can-be-empty", "fp16-accuracy", "invalid-result", "not-finite", "out-of-range", "would-not-build")
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_SETTINGS = {
    "target": str,
    "precision": str,
    "revision": int,
    "multiple": int,
    "shapes": dict,
    "static": bool,
    "to_fp16": bool,
    "to_bf16": bool,
    "keep_fp32": list,
    "opset": int,
    "input_type": dict,
    "output_type": dict,
    "input_layout": dict,
    "bgr": list,
    "mean": dict,
    "std": dict,
    "tensorrt_version": str,
    "dla_limits": dict,
    "outputs": list,
    "constant_weights": bool,
    "calibration_cache": bool,
    "fit_int8": bool,
}


def _field(record: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise InputError(f"{where} lacks a valid '{key}'")
    if type(record[key]) is not kind:
        found = shortened(json.dumps(record[key]))
        raise InputError(f"{where} lacks a valid '{key}': it must be {_KINDS[kind]}, not {found}")
    return record[key]


@dataclass(frozen=True)
class Recording:
    """What a plan holds: the architecture's fingerprint, the settings that decide the candidates, and the steps."""

    graph: Mapping[str, Any]
    settings: Mapping[str, Any]
    steps: tuple[Step, ...]

    def steps_for(self, model: Model) -> list[Step]:
        """The steps with their sites as this model numbers them. Raises unless the plan fits it."""
        ids, steps = fitted(self.graph, model), []
        for step in self.steps:
            node, slash, added = step.site.partition("/")
            steps.append(replace(step, site=ids.get(node, node) + slash + added))
        return steps


@dataclass(frozen=True)
class Plan:
    """Get one from `Result.plan`, or read one with `Plan.load`."""

    _recording: Recording
    _inputs: Mapping[Path, str] = field(default_factory=dict, compare=False)  # the files of the run that made it

    def save(self, path: PathLike) -> None:
        require_apart(path, self._inputs)
        recording = self._recording
        head = {"format": FORMAT, "version": VERSION, "settings": recording.settings, "graph": recording.graph}
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
        steps = ",\n".join(f"    {json.dumps(step.to_dict(), ensure_ascii=False)}" for step in recording.steps)
        write_text(path, "\n".join(["{", *lines, '  "steps": [', steps, "  ]", "}\n"]))

    @staticmethod
    def load(path: PathLike) -> Plan:
        data, where = read_json(path), f"the plan {path}"
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{path} is not a trt-rewriter plan")
        if _field(data, "version", int, where) != VERSION:
            raise InputError(f"{where} has format version {data['version']}; this release reads version {VERSION}")
        graph, settings = _field(data, "graph", dict, where), _field(data, "settings", dict, where)
        for key, kind in (("opset", int), ("inputs", list), ("operators", dict), ("structure", str)):
            _field(graph, key, kind, where)
        nodes = graph.get("nodes", [])
        if not isinstance(nodes, list) or not all(isinstance(each, str) and each.count(" ") > 1 for each in nodes):
            raise InputError(f"{where} lacks a valid 'nodes'")
        for key in settings:
            if key not in _SETTINGS:
                raise InputError(f"{where} has the unknown setting '{key}'")
            _field(settings, key, _SETTINGS[key], where)
        if not OLDEST_WRITTEN <= settings.get("opset", OLDEST_WRITTEN) <= NEWEST_RAISED:
            raise InputError(f"{where} lacks a valid 'opset'")
        kinds = {"pass": str, "round": int, "site": str, "node": str, "params": dict, "summary": str}
        steps = [
            Step(*(_field(step, key, kind, f"step {i + 1} of {where}") for key, kind in kinds.items()))
            for i, step in enumerate(_field(data, "steps", list, where))
        ]
        return Plan(Recording(graph, settings, tuple(steps)))


def recording_of(plan: Plan | PathLike) -> Recording:
    return (plan if isinstance(plan, Plan) else Plan.load(plan))._recording


def _refusal_by_the_pass(step: Step, remarks: Sequence[Remark]) -> Refused | None:
    for remark in remarks:
        if (remark.kind, remark.pass_name, remark.node) == ("refused", step.pass_name, step.node):
            return Refused(remark.code, remark.message)
    return None


def _misfit(step: Step, refusal: Refused | None) -> InputError:
    if refusal:
        place = f"{step.pass_name} at '{step.node}'"
        return InputError(f"the plan does not fit: {place} is refused as {refusal.code}: {refusal}")
    return InputError(f"the plan does not fit: {step.pass_name} offers no {step.params} at '{step.node}'")


class Replay:
    """The chooser that follows recorded steps.

    What there is to tidy varies with the weights, so it is found afresh. The other steps do not depend on that: the
    nodes that stay keep their ids, and the passes that go by the weights' values come last.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = list(steps)
        self.left = {(step.pass_name, step.round, step.site): step for step in self._steps}
        self._refusals: dict[tuple[str, int, str], Refused] = {}  # a run's remarks are only those of its last round

    def __call__(self, site: Site) -> Decision | None:
        key = site.pass_name, site.round, site.id
        if site.tidies:
            self.left.pop(key, None)
            return tidied(site)
        step = self.left.get(key)
        for candidate in site.candidates:
            if step and dict(candidate.params) == step.params and (change := site.draft(candidate)):
                del self.left[key]
                return Decision("planned", "as planned", candidate, change)
        if step and site.refusal:
            self._refusals[key] = site.refusal
            return None
        return Decision("not-planned", "not in the plan")

    def left_out(self, remarks: Sequence[Remark], passes: Mapping[str, Pass]) -> list[str]:
        """A note on each step that would have harmed this model. Raises if one is missing for another reason."""
        notes, dependent, unfounded = [], 0, 0
        by_value = min((step.round for step in self._steps if passes[step.pass_name].traits.by_value), default=math.inf)
        for key, step in self.left.items():
            if passes[step.pass_name].traits.tidies:
                continue
            refusal = self._refusals.get(key) or _refusal_by_the_pass(step, remarks)
            if refusal and refusal.code in _HARMFUL:
                notes.append(f"the plan's {step.pass_name} at '{step.node}' was left out: {refusal} [{refusal.code}]")
            elif notes:
                dependent += 1
            elif step.round >= by_value:
                unfounded += 1
            else:
                raise _misfit(step, refusal)
        if dependent:
            notes.append(f"the plan then also goes without {counted(dependent, 'later step')}")
        if unfounded:
            notes.append(
                f"the plan goes without {counted(unfounded, 'step')} that only its own model's weights allowed"
            )
        return notes
