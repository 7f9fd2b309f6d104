"""Findings for a terminal, and as GitHub's workflow annotations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

from rewriter.report.records import Finding
from rewriter.report.terminal import plain, table

_SHOWN = 5  # findings of one code, unless all are asked for


class _Result(Protocol):
    """The parts of `Findings` that are shown."""

    @property
    def model(self) -> str: ...

    @property
    def target(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def findings(self) -> list[Finding]: ...

    @property
    def dla(self) -> dict[str, Any] | None: ...

    @property
    def passed(self) -> bool: ...


def _sentence(finding: Finding) -> str:
    where = f"{finding.node}: " if finding.node else ""
    return plain(where + finding.message + (f"; fix: {finding.fix}" if finding.fix else ""))


def _placement(dla: Mapping[str, Any]) -> str:
    share = dla["flops_share"] if dla["flops_share"] == 1 else min(dla["flops_share"], 0.9999)
    return (
        f"{share:.2%} of FLOPs on the DLA, {dla['subgraphs']} DLA subgraph{'s' * (dla['subgraphs'] != 1)}, "
        f"{dla['fallbacks']} node{'s' * (dla['fallbacks'] != 1)} on the GPU"
    )


def _summary(result: _Result) -> list[str]:
    if (dla := result.dla) is None:
        return []
    setting = f"{result.target}, TensorRT {dla['tensorrt_version']}, {result.precision}"
    lines = [f"predicted for {setting}: {_placement(dla)}; the limit is {dla['subgraph_limit']} subgraphs"]
    later = {"optimize": dla["optimized"], "optimize --static": dla["optimized_static"]}
    return lines + [f"predicted after {command}: {_placement(then)}" for command, then in later.items() if then]


def as_text(result: _Result, verbose: bool = False) -> str:
    name, lines, seen = plain(result.model), [], Counter[tuple[str, str]]()
    for finding in result.findings:
        seen[finding.severity, finding.code] += 1
        if verbose or seen[finding.severity, finding.code] <= _SHOWN or finding.code.startswith("log-"):
            lines.append(f"{name}: {finding.severity}: {_sentence(finding)} [{finding.code}]")
            if verbose and finding.source:
                lines.append(f"  {finding.basis}: {finding.source}")
    for (severity, code), count in seen.items():
        if not verbose and count > _SHOWN and not code.startswith("log-"):
            lines.append(f"{name}: {severity}: {count - _SHOWN} more; -v lists them [{code}]")
    if verbose and result.dla:
        rows = ([n["node"], n["op"], n["place"], ", ".join(n["codes"])] for n in result.dla["nodes"])
        lines.append(table(["node", "operator", "predicted place", "why"], rows))
    lines += [f"{name}: {line}" for line in _summary(result)]
    errors = [finding for finding in result.findings if finding.severity == "error"]
    fixable = sum(finding.fixable for finding in errors)
    verdict = f"{len(errors)} error{'s' * (len(errors) != 1)}" if errors else "passed"
    return "\n".join([*lines, f"{name}: {verdict}" + f"; `optimize` or `check --fix` fixes {fixable}" * bool(fixable)])


def annotation(level: str, path: str, title: str, message: str) -> str:
    """One workflow command. Nothing that a model names can end it or begin another."""

    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in plain(text))

    return f"::{level} file={escaped(path, '%:,')},title={escaped(title, '%:,')}::{escaped(message, '%')}"


def as_annotations(result: _Result) -> str:
    levels = {"error": "error", "note": "notice"}
    lines = [annotation(levels[f.severity], result.model, f.code, _sentence(f)) for f in result.findings]
    return "\n".join(lines + [annotation("notice", result.model, "dla", line) for line in _summary(result)])
