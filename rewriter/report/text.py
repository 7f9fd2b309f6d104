"""A report as the terminal shows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.report import timing
from rewriter.report.terminal import plain, table

_SHOWN = 12  # remarks of one kind, unless all are asked for


def comparison_rows(report: Mapping[str, Any]) -> list[list[object]]:
    """What, before, after."""
    rows: list[list[object]] = [[name.replace("_", " "), *pair] for name, pair in report["counts"].items()]
    if parser := report["parser"]:
        rows.append([f"parsed by {parser['engine']}", *("yes" if ok else "no" for ok in parser["parses"])])
        rows.append(["reshape layers", *("-" if n is None else n for n in parser["reshapes"])])
    if dla := report["dla"]:
        rows.append(["FLOPs on the DLA (predicted)", *(f"{share:.1%}" for share in dla["flops_share"])])
        rows.append(["DLA subgraphs (predicted)", *dla["subgraphs"]])
    return rows


def verification_line(report: Mapping[str, Any]) -> str:
    found = report["verification"]
    return f"{found['outcome']}: {found['message']}" if found else "not verified"


def _remark_lines(remarks: Sequence[Mapping[str, Any]], verbose: bool) -> list[str]:
    lines = []
    for kind in ("applied", "missed", "refused"):
        listed = [r for r in remarks if r["kind"] == kind]
        shown = listed if verbose else [r for r in listed if kind == "applied" or r["code"] == "worth-tuning"][:_SHOWN]
        lines += [plain(f"{kind:8}{r['pass']} at {r['node']}: {r['message']} [{r['code']}]") for r in shown]
        rest = Counter((r["pass"], r["code"]) for r in listed) - Counter((r["pass"], r["code"]) for r in shown)
        lines += [plain(f"{kind:8}{name} at {n} place{'s' * (n > 1)} [{code}]") for (name, code), n in rest.items()]
    return lines


def render(report: Mapping[str, Any], verbose: bool = False) -> str:
    parts = [
        "\n".join(_remark_lines(report["remarks"], verbose)),
        "" if report["rewrites"] else f"No rewrite was applied for {report['target']}.",
        table(["", "before", "after"], comparison_rows(report)),
        "\n".join(plain(line) for line in (*(f"note: {note}" for note in report["notes"]), verification_line(report))),
    ]
    parts += [plain(f"{each['severity']}: {each['message']} [{each['code']}]") for each in report["findings"]]
    if written := report["written"]:
        parts.append(plain(f"wrote {' and '.join([written['model'], *written['data']])}"))
    if report["tuning"]:
        parts.append(plain(f"tuning: {report['tuning']['message']}"))
    if report["benchmark"]:
        parts.append(timing.render(report["benchmark"]))
    return "\n\n".join(part for part in parts if part)
