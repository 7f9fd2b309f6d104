"""A report as one page that loads nothing and runs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files

from rewriter.report import html_bench, html_dla, outcome
from rewriter.report.markup import SHOWN, Markup, folded, join, section, table, tag
from rewriter.report.outcome import Record
from rewriter.report.terminal import percent
from rewriter.text import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_EVIDENCE = {"whole-model": "whole model", "region": "region alone"}


def _card(value: object, caption: str, tone: str = "neutral") -> Markup:
    return tag(f"div.card.{tone}", tag("strong", value), tag("span", caption))


def _tone(speedup: Record) -> str:
    if speedup["low"] > 1:
        return "good"
    return "bad" if speedup["high"] < 1 else "neutral"


def _int8_cards(report: Record) -> list[Markup]:
    int8 = report.get("int8")
    return [_card("INT8", f"predicted: {outcome.int8_text(int8)}")] if int8 else []


def _effect_cards(report: Record) -> list[Markup]:
    if placements := outcome.placements(report):
        before, after = placements
        subgraphs = "DLA subgraph" if after["subgraphs"] == 1 else "DLA subgraphs"
        return [
            _card(
                percent(after["flops_share"]),
                f"of FLOPs on the DLA, predicted; {percent(before['flops_share'])} before",
            ),
            _card(after["subgraphs"], f"{subgraphs}, predicted; {before['subgraphs']} before"),
        ]
    if speedup := outcome.measured_speedup(report):
        times = " to ".join(map(html_bench.duration, report["benchmark"]["runs"][0]["median_us"]))
        return [_card(f"{speedup['value']:.2f}x", f"measured{outcome.once_converted(report)}: {times}", _tone(speedup))]
    span = outcome.estimated_range(report["estimate"])
    if not span or report["tuning"] or not outcome.rewrites(report):
        return []
    part = f" of {outcome.estimated_part(report)}" if report["estimate"].get("unknown") else ""
    label = f"estimated speedup{part}{outcome.once_converted(report)}; not measured"
    return [_card(span, label)]


def _cards(report: Record) -> Markup:
    count, verification = len(outcome.rewrites(report)), report["verification"]
    verdict = verification["outcome"] if verification else "not verified"
    cards = [_card("blocked", "TensorRT cannot build it", "bad")] if outcome.blocked_line(report) else []
    cards += [*_effect_cards(report), *_int8_cards(report)]
    cards.append(_card(count, "rewrite applied" if count == 1 else "rewrites applied"))
    scope = "apart from the lossy conversion" if verification and outcome.is_lossy(report) else "verification"
    cards.append(_card(verdict, scope, "good" if verdict == "equivalent" else "bad"))
    return tag("div.cards", *cards)


def _changes(report: Record) -> Markup:
    items = [tag("li", tag("b", name), " ", what) for name, what in outcome.changes(report)]
    tuning = f"tuning: {report['tuning']['message']}" if report["tuning"] else ""
    lines = [outcome.written_line(report), outcome.unused_line(report), outcome.engine_line(report), tuning]
    warnings = [tag("p", tag("b", line)) for line in outcome.warning_lines(report)]
    listed = tag("ul", *items) if items else tag("p", f"{outcome.headline(report)}.")
    return section("What changed", listed, *warnings, *(tag("p.muted", line) for line in lines if line))


def _finding(finding: Record) -> Markup:
    label = tag("b.error", "error: ") if finding["severity"] == "error" else ""
    return tag("li", label, outcome.sentence(finding), " ", tag("code.muted", f"[{finding['code']}]"))


def _left(report: Record) -> Markup:
    items = [*map(_finding, report["findings"]), *(tag("li", line) for line in outcome.left_lines(report))]
    if not items:
        return section("What is left", tag("p", "Nothing was found that blocks or slows the model."))
    rest = folded(f"{len(items) - SHOWN} more", tag("ul", *items[SHOWN:])) if items[SHOWN:] else ""
    return section("What is left", tag("ul", *items[:SHOWN]), rest)


def _next(advice: Sequence[Record]) -> Markup:
    steps = (join([tag("p.muted", each["why"]), tag("pre", each["command"])]) for each in advice)
    return section("Next", *steps)


def _comparison(report: Record) -> Markup:
    return section("Before and after", table(["", "before", "after"], outcome.comparison_rows(report), "figures"))


def _verification(report: Record) -> Markup:
    rows = [
        [
            tag("code", each["name"]),
            "-" if each["error"] is None else f"{each['error']:.2g}",
            f"{each['tolerance']:.2g}",
        ]
        for each in (report["verification"] or {}).get("outputs", ())
    ]
    errors = table(["output", "largest error", "tolerance"], rows, "figures", SHOWN) if rows else ""
    return section("Verification", tag("p", outcome.verification_line(report)), errors)


def _rewrites(report: Record) -> Markup:
    rows = [
        [
            tag("code", rewrite["node"]),
            join([tag("b", rewrite["pass"]), " ", rewrite["summary"]]),
            join([tag("span.chip.applied", _EVIDENCE.get(kind, kind)) for kind in rewrite["evidence"]] or ["none"]),
        ]
        for rewrite in report["rewrites"]
    ]
    return section("Rewrites", table(["at", "rewrite", "evidence"], rows, "rewrites", SHOWN))


def _remark(remark: Record) -> Markup:
    label = "open" if outcome.is_open(remark) else "left"
    if remark["kind"] == "applied":
        label = "applied"
    text = join([tag("b", remark["pass"]), " ", remark["message"], " ", tag("code.muted", f"[{remark['code']}]")])
    return tag("div.remark", tag(f"span.chip.{label}", label), tag("span", text))


def _matters(remark: Record) -> bool:
    return remark["kind"] == "applied" or outcome.is_open(remark)


def _convolution(conv: Record) -> list[Markup]:
    """If some of its remarks matter, the others are folded."""
    shown = list(filter(_matters, conv["remarks"])) or conv["remarks"]
    others = [_remark(remark) for remark in conv["remarks"] if remark not in shown]
    rest = folded(counted(len(others), "other remark"), *others) if others else ""
    return [join([tag("code", conv["node"]), tag("small", conv["geometry"])]), join([*map(_remark, shown), rest])]


def _convolutions(convolutions: Sequence[Record]) -> Markup:
    notable: list[list[Markup]] = []
    fine: list[list[Markup]] = []
    for conv in convolutions:
        (notable if any(map(_matters, conv["remarks"])) else fine).append(_convolution(conv))
    header, parts = ["convolution", "remarks"], []
    if notable:
        parts.append(table(header, notable, "remarks", SHOWN))
    if fine:
        parts.append(folded(f"{counted(len(fine), 'convolution')} left as they are", table(header, fine, "remarks")))
    return section("Convolutions", *parts)


def render(report: Record) -> str:
    """`report` is the result of `Report.to_dict`."""
    name = report["model"] or "model"
    subtitle = f"trt-rewriter report: target {report['target']}, precision {report['precision']}"
    body = [
        tag("header", tag("h1", name), tag("p.muted", subtitle)),
        _cards(report),
        tag("div.pair", _changes(report), _left(report)),
        _next(report["next"]) if report["next"] else "",
        *(tag("p.note", note) for note in outcome.notes(report)),
        *html_dla.sections(report),
        *html_bench.sections(report),
        tag("div.pair", _comparison(report), _verification(report)),
        _rewrites(report) if report["rewrites"] else "",
        _convolutions(report["convolutions"]) if report["convolutions"] else "",
    ]
    style = files("rewriter.report").joinpath("html.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', name, ': trt-rewriter report')}\n<style>\n{style}</style>\n</head>\n"
        f"<body>{tag('main', *body)}</body>\n</html>\n"
    )
