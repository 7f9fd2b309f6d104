"""The report of one run of `optimize`."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rewriter.errors import InputError
from rewriter.files import PathLike, require_apart, require_writable, write_text
from rewriter.report import text
from rewriter.report.records import Advice, Finding, Remark, Step

FORMAT, VERSION = "trt-rewriter-report", 1
_SECTIONS = (
    *("verification", "parser", "benchmark", "tuning", "dla", "estimate", "calibration", "cleanup"),
    *("conversion", "interface", "engine", "fit", "int8"),
)


def require_report_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".json", ".html", ".htm"):
        raise InputError(f"a report's name must end in .json or .html, not {path}")
    require_writable(path)


@dataclass
class Facts:
    """What the stages of a run find out."""

    model: str | None
    target: str
    precision: str
    inputs: dict[Path, str] = field(default_factory=dict)  # the files that were read, and what each is
    notes: list[str] = field(default_factory=list)
    layers: dict[str, dict[str, str]] = field(default_factory=dict)  # the input's convolutions by id
    findings: list[Finding] = field(default_factory=list)  # what is still wrong with the result
    counts: dict[str, list[int]] = field(default_factory=dict)  # before and after
    sizes: list[int] = field(default_factory=list)  # in bytes, before and after
    conversions: dict[str, str] = field(default_factory=dict)  # what each flag changed
    steps: list[Step] = field(default_factory=list)
    tidying: frozenset[int] = frozenset()  # the numbers of the steps that only tidy
    evidence: list[list[str]] = field(default_factory=list)  # for each step
    written: dict[str, Any] | None = None  # the output and its data files
    unused_data: list[str] = field(default_factory=list)  # the files beside it that are safe to delete
    advice: list[Advice] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=dict)  # by the keys in _SECTIONS


@dataclass
class Report:
    """Everything about one run of `optimize`. `to_dict` gives the versioned form, and `str` the terminal's."""

    remarks: list[Remark]
    _facts: Facts

    @property
    def findings(self) -> list[Finding]:
        """What is still wrong with the result. With an error among them, the command's status is 1."""
        return list(self._facts.findings)

    def to_dict(self) -> dict[str, Any]:
        by_layer: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for remark in self.remarks:
            for layer in remark.layers:
                by_layer[layer].append(remark.to_dict())
        facts = self._facts
        evidence = facts.evidence or [[] for _ in facts.steps]
        return {
            "format": FORMAT,
            "version": VERSION,
            "model": facts.model,
            "target": facts.target,
            "precision": facts.precision,
            "notes": facts.notes,
            "findings": [asdict(finding) for finding in facts.findings],
            "written": facts.written,
            "unused_data": facts.unused_data,
            "next": [asdict(advice) for advice in facts.advice],
            "counts": facts.counts,
            "bytes": facts.sizes,
            "rewrites": [
                {**step.to_dict(), "evidence": evidence[number], "tidies": number in facts.tidying}
                for number, step in enumerate(facts.steps)
            ],
            "conversions": facts.conversions,
            "remarks": [remark.to_dict() for remark in self.remarks],
            "convolutions": [
                {**layer, "remarks": by_layer[key] or [_untouched(layer["node"])]}
                for key, layer in facts.layers.items()
            ],
            **{key: facts.sections.get(key) for key in _SECTIONS},
        }

    def save(self, path: PathLike) -> None:
        """Write JSON or HTML, by the file's suffix."""
        require_apart(path, self._facts.inputs)
        require_report_path(path)
        if Path(path).suffix.lower() == ".json":
            write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")
        else:
            from rewriter.report import html

            write_text(path, html.render(self.to_dict()))

    def __str__(self) -> str:
        return text.render(self.to_dict())


def _untouched(node: str) -> dict[str, Any]:
    return Remark("refused", "", "no-pass-applies", "none of the chosen passes applies to it", node).to_dict()
