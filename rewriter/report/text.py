"""A report as the terminal shows it: the outcome, what is left, what to do next, and then the details."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from rewriter.report import outcome, timing
from rewriter.report.outcome import Record
from rewriter.report.terminal import plain, table

_SHOWN = 3  # findings of one code, unless all are asked for


def block(title: str, lines: Iterable[str]) -> str:
    """Indented lines under a title; nothing if there are none."""
    indented = [f"  {plain(line)}" for line in lines if line]
    return "\n".join([plain(title), *indented]) if indented else ""


def advice_lines(advice: Sequence[Record]) -> list[str]:
    return [line for each in advice for line in (f"# {each['why']}", each["command"])]


def finding_lines(findings: Sequence[Record], verbose: bool, prefix: str = "") -> list[str]:
    totals = Counter((finding["severity"], finding["code"]) for finding in findings)
    lines, seen = [], Counter[tuple[str, str]]()
    for finding in findings:
        severity, code = kind = finding["severity"], finding["code"]
        shown = totals[kind] if verbose or code.startswith("log-") or totals[kind] == _SHOWN + 1 else _SHOWN
        seen[kind] += 1
        if seen[kind] <= shown:
            lines.append(f"{prefix}{severity}: {outcome.sentence(finding, verbose)} [{code}]")
        elif seen[kind] == shown + 1:
            lines.append(f"{prefix}{severity}: {totals[kind] - shown} more; -v lists them [{code}]")
        if verbose and finding["source"]:
            lines.append(f"  {finding['basis'] or 'source'}: {finding['source']}")
    return lines


def _outcome(report: Record) -> str:
    changes = outcome.changes(report)
    width = max((len(name) for name, _ in changes), default=0)
    lines = [f"{outcome.headline(report)}{':' if changes else '.'}"]
    lines += [f"  {name:{width}}  {what}" for name, what in changes]
    lines += [outcome.blocked_line(report), *outcome.warning_lines(report), *outcome.effect_lines(report)]
    lines += [outcome.verification_line(report), outcome.written_line(report), outcome.unused_line(report)]
    lines.append(outcome.engine_line(report))
    return "\n".join(plain(line) for line in lines if line)


def _remarks(remarks: Sequence[Record], verbose: bool) -> str:
    if verbose:
        ordered = sorted(remarks, key=lambda remark: remark["kind"])
        return "\n".join(
            plain(f"{r['kind']:8}{r['pass']} at {r['node']}: {r['message']} [{r['code']}]") for r in ordered
        )
    codes = Counter(each["code"] for each in remarks if each["kind"] != "applied" and not outcome.is_open(each))
    listed = ", ".join(f"{count} {code}" for code, count in codes.most_common())
    return plain(f"Left as they are (-v says why for each): {listed}") if codes else ""


def _fallbacks(report: Record) -> str:
    nodes = [node for placement in outcome.placements(report)[1:] for node in placement["fallback_nodes"]]
    rows = [[node["node"], node["op"], "; ".join(why["message"] for why in node["reasons"])] for node in nodes]
    return table(["on the GPU (predicted)", "operator", "why"], rows) if rows else ""


def render(report: Record, verbose: bool = False) -> str:
    left = [*finding_lines(report["findings"], verbose), *outcome.left_lines(report)]
    parts = [
        _outcome(report),
        block("What is left:", left),
        block("Next:", advice_lines(report["next"])),
        block("Notes:", outcome.notes(report)),
        table(["", "before", "after"], outcome.comparison_rows(report)),
        _remarks(report["remarks"], verbose),
        _fallbacks(report) if verbose else "",
        plain(f"tuning: {report['tuning']['message']}") if report["tuning"] and report["benchmark"] else "",
        timing.render(report["benchmark"]) if report["benchmark"] else "",
    ]
    return "\n\n".join(part for part in parts if part)
