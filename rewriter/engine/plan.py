"""Plans: the choices of a run, to be replayed on the same architecture with any weights."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rewriter.engine.site import Decision, Site
from rewriter.errors import InputError
from rewriter.files import PathLike, read_json, write_text
from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, attributes_of
from rewriter.report.records import Step

FORMAT, VERSION = "trt-rewriter-plan", 1
_SETTINGS = {
    "target": str,
    "precision": str,
    "multiple": int,
    "shapes": dict,
    "static": bool,
    "to_fp16": bool,
    "tensorrt_version": str,
    "dla_limits": dict,
}


def _is_passive(graph: Scope, node: Node) -> bool:
    """Exporters store equal weights once and alias them, so these nodes come and go with the weights' values."""
    return node.op == "Constant" or (node.op == "Identity" and graph.is_constant(node.input(0)))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def fingerprint(model: Model) -> dict[str, Any]:
    """The architecture: operators, their wiring and integer attributes, and the weights' shapes. No names or values."""
    counts: dict[str, int] = {}
    structure: list[object] = []
    numbers: dict[str, int] = {}
    for graph in model.scopes():
        numbers |= {name: -1 - i for i, name in enumerate(n for n in graph.inputs if n not in graph.initializers)}
        for node in graph.nodes:
            if not _is_passive(graph, node):
                counts[node.op] = counts.get(node.op, 0) + 1
                wiring = [numbers.get(name, (graph.info(name).dtype, graph.info(name).static)) for name in node.inputs]
                attributes = sorted((name, a.i, list(a.ints), a.s[:32]) for name, a in attributes_of(node).items())
                structure.append((node.op, wiring, attributes))
                numbers |= {name: len(structure) * 1000 + i for i, name in enumerate(node.outputs) if name}
    declared = [info.shape for info in real_inputs(model).values()]
    return {
        "opset": model.graph.opset,
        "inputs": ["unknown" if shape is None else show(shape) for shape in declared],
        "operators": dict(sorted(counts.items())),
        "structure": _digest(structure),
    }


def _mismatch(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    for key in ("opset", "inputs"):
        if expected[key] != found[key]:
            return f"its {key}: {expected[key]}; the model's: {found[key]}"
    for op in sorted({*expected["operators"], *found["operators"]}):
        if expected["operators"].get(op, 0) != found["operators"].get(op, 0):
            return (
                f"it has {expected['operators'].get(op, 0)} {op} nodes; the model has {found['operators'].get(op, 0)}"
            )
    if expected["structure"] != found["structure"]:
        return "the operators are the same, but their wiring, attributes or weight shapes differ"
    return None


def _field(record: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise InputError(f"{where} lacks a valid '{key}'")
    return record[key]


@dataclass(frozen=True)
class Recording:
    """What a plan holds: the architecture's fingerprint, the settings that decide the candidates, and the steps."""

    graph: Mapping[str, Any]
    settings: Mapping[str, Any]
    steps: tuple[Step, ...]

    def require_fit(self, model: Model) -> None:
        if reason := _mismatch(self.graph, fingerprint(model)):
            raise InputError(f"the plan was made for another graph: {reason}")


@dataclass(frozen=True)
class Plan:
    """Get one from `Result.plan`, or read one with `Plan.load`."""

    _recording: Recording

    def save(self, path: PathLike) -> None:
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
        for key in settings:
            if key not in _SETTINGS:
                raise InputError(f"{where} has the unknown setting '{key}'")
            _field(settings, key, _SETTINGS[key], where)
        kinds = {"pass": str, "round": int, "site": str, "node": str, "params": dict, "summary": str}
        steps = [
            Step(*(_field(step, key, kind, f"step {i + 1} of {where}") for key, kind in kinds.items()))
            for i, step in enumerate(_field(data, "steps", list, where))
        ]
        return Plan(Recording(graph, settings, tuple(steps)))


def recording_of(plan: Plan | PathLike) -> Recording:
    return (plan if isinstance(plan, Plan) else Plan.load(plan))._recording


class Replay:
    """The chooser that follows recorded steps."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.left = {(step.pass_name, step.round, step.site): step for step in steps}

    def __call__(self, site: Site) -> Decision | None:
        key = site.pass_name, site.round, site.id
        step = self.left.get(key)
        for candidate in site.candidates:
            if step and dict(candidate.params) == step.params and (change := site.draft(candidate)):
                del self.left[key]
                return Decision("planned", "as planned", candidate, change)
        return Decision("not-planned", "not in the plan")

    def require_complete(self) -> None:
        for step in self.left.values():
            raise InputError(f"the plan does not fit: {step.pass_name} offers no {step.params} at '{step.node}'")
