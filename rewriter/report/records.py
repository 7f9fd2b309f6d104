"""The records that text, JSON and HTML all show."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewriter.errors import InputError
from rewriter.files import PathLike, require_writable, write_text

FORMAT, VERSION = "trt-rewriter-report", 1


@dataclass(frozen=True)
class Remark:
    """What a pass did to a place ("applied"), could have done ("missed") or could not do ("refused"), and why."""

    kind: str
    pass_name: str
    code: str
    message: str
    node: str
    layers: tuple[str, ...] = ()  # the ids of the convolutions it concerns

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "pass": self.pass_name,
            "code": self.code,
            "message": self.message,
            "node": self.node,
        }


@dataclass(frozen=True)
class Step:
    """One applied rewrite."""

    pass_name: str
    round: int
    site: str
    node: str
    params: dict[str, int | str]
    summary: str

    def to_dict(self) -> dict[str, Any]:
        place = {"pass": self.pass_name, "round": self.round, "site": self.site, "node": self.node}
        return {**place, "params": self.params, "summary": self.summary}


def require_report_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise InputError(f"a report's name must end in .json or .html, not {path}")
    require_writable(path)


@dataclass
class Report:
    """Everything about one run of `optimize`. `to_dict` gives the versioned form, and `str` the terminal's."""

    remarks: list[Remark]
    _head: dict[str, Any]  # model, target, precision
    _layers: dict[str, dict[str, str]]  # the input's convolutions by id
    _steps: list[Step]
    _counts: dict[str, list[int]]  # before and after
    _notes: list[str]
    _evidence: list[list[str]] = field(default_factory=list)  # for each step
    _sections: dict[str, Any] = field(default_factory=dict)  # verification, parser, benchmark, tuning, dla

    def to_dict(self) -> dict[str, Any]:
        by_layer: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for remark in self.remarks:
            for layer in remark.layers:
                by_layer[layer].append(remark.to_dict())
        evidence = self._evidence or [[] for _ in self._steps]
        return {
            "format": FORMAT,
            "version": VERSION,
            **self._head,
            "notes": self._notes,
            "counts": self._counts,
            "rewrites": [{**step.to_dict(), "evidence": e} for step, e in zip(self._steps, evidence, strict=True)],
            "remarks": [remark.to_dict() for remark in self.remarks],
            "convolutions": [
                {**layer, "remarks": by_layer[key] or [_untouched(layer["node"])]}
                for key, layer in self._layers.items()
            ],
            **{key: self._sections.get(key) for key in ("verification", "parser", "benchmark", "tuning", "dla")},
        }

    def save(self, path: PathLike) -> None:
        """Write JSON or HTML, by the file's suffix."""
        from rewriter.report.html import render

        require_report_path(path)
        data = self.to_dict()
        write_text(path, json.dumps(data, indent=1) + "\n" if Path(path).suffix.lower() == ".json" else render(data))

    def __str__(self) -> str:
        from rewriter.report import text

        return text.render(self.to_dict())


def _untouched(node: str) -> dict[str, Any]:
    return Remark("refused", "", "no-pass-applies", "none of the chosen passes applies to it", node).to_dict()
