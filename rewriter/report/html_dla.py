"""The page's sections on a DLA: the partition before and after, and every fallback with its reason."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.report import outcome
from rewriter.report.markup import SHOWN, Markup, folded, join, section, table, tag
from rewriter.report.outcome import Record
from rewriter.report.terminal import percent
from rewriter.text import counted


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _strip(partition: Sequence[Record]) -> Markup:
    total, subgraphs, blocks = sum(each["flops"] for each in partition) or 1, 0, []
    for each in partition:
        share, title = each["flops"] / total, "GPU"
        if each["place"] == "dla":
            subgraphs += 1
            title = f"DLA {subgraphs}"
        facts = [counted(len(each["nodes"]), "node"), f"{percent(share)} of FLOPs"]
        if each["bytes_in"]:
            facts.append(f"copies in {_size(each['bytes_in'])}")
        content = tag("b", title), *(tag("small", fact) for fact in facts)
        blocks.append(
            tag("div.dla" if each["place"] == "dla" else "div.gpu", *content, style=f"flex-grow:{1 + 99 * share:.0f}")
        )
    return tag("div.partition", *blocks)


def _reason(why: Record) -> Markup:
    advice = tag("small", f"fix: {why['advice']}") if why["advice"] else ""
    return tag("div", why["message"], " ", tag("code.muted", f"[{why['code']}]"), advice)


def _fallbacks(nodes: Sequence[Record]) -> Markup:
    heaviest = sorted(nodes, key=lambda node: -node["flops"])
    rows = [[join([tag("code", n["node"]), tag("small", n["op"])]), join(map(_reason, n["reasons"]))] for n in heaviest]
    return table(["node", "why it falls back"], rows, "remarks", SHOWN)


def sections(report: Record) -> list[Markup]:
    if not (placements := outcome.placements(report)):
        return []
    before, after = placements
    strips = []
    for side, placement in (("Before", before), ("After", after)):
        strips += [tag("p", tag("b", side), f": {outcome.placement_text(placement)}"), _strip(placement["partition"])]
    legend = tag("p.muted", "In running order, and wider for more work. Each change of colour is a copy and a wait.")
    fallbacks = [_fallbacks(after["fallback_nodes"]) if after["fallback_nodes"] else tag("p", "Nothing falls back.")]
    if before["fallback_nodes"] and report["rewrites"]:
        title = f"{counted(len(before['fallback_nodes']), 'node')} before the rewrites"
        fallbacks.append(folded(title, _fallbacks(before["fallback_nodes"])))
    return [section("Partition (predicted)", *strips, legend), section("Fallbacks to the GPU (predicted)", *fallbacks)]
