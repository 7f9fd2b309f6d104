"""A report as one page that loads nothing and runs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from rewriter.report import html_times
from rewriter.report.terminal import plain
from rewriter.report.text import comparison_rows, verification_line

_Record = Mapping[str, Any]
_SHOWN = 12  # rows of a long table; the rest are folded
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_EVIDENCE = {"whole-model": "whole model", "region": "region alone"}


class _Markup(str):
    """HTML that `_tag` built. Every other value is text, and is escaped."""


def _join(parts: Iterable[object]) -> _Markup:
    return _Markup("".join(part if isinstance(part, _Markup) else escape(plain(part)) for part in parts))


def _tag(selector: str, *content: object) -> _Markup:
    name, *classes = selector.split(".")
    attributes = f' class="{" ".join(classes)}"' if classes else ""
    return _Markup(f"<{name}{attributes}>{_join(content)}</{name}>")


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], kind: str, shown: int | None = None) -> _Markup:
    def table(part: Sequence[Sequence[object]]) -> _Markup:
        head = _tag("thead", _tag("tr", *(_tag("th", cell) for cell in header)))
        body = _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in part))
        return _tag("div.scroll", _tag(f"table.{kind}", head, body))

    if shown is None or len(rows) <= shown + 3:
        return table(rows)
    return _join([table(rows[:shown]), _folded(f"{len(rows) - shown} more", table(rows[shown:]))])


def _folded(title: str, content: _Markup) -> _Markup:
    return _tag("details", _tag("summary", title), content)


def _section(title: str, *content: object) -> _Markup:
    return _tag("section", _tag("h2", title), *content)


def _duration(us: float) -> str:
    return f"{us:.1f} \N{MICRO SIGN}s" if us < 1000 else f"{us / 1000:.3f} ms"


def _card(value: object, caption: str, tone: str = "neutral") -> _Markup:
    return _tag(f"div.card.{tone}", _tag("strong", value), _tag("span", caption))


def _cards(report: _Record) -> _Markup:
    cards, benchmark, verification = [], report["benchmark"], report["verification"]
    run = benchmark["runs"][0] if benchmark and benchmark["runs"] else None
    if run and (speedup := run["speedup"]):
        tone = "good" if speedup["low"] > 1 else "bad" if speedup["high"] < 1 else "neutral"
        cards.append(_card(f"{speedup['value']:.2f}x", " to ".join(map(_duration, run["median_us"])), tone))
    changed = sum(any(r["kind"] == "applied" for r in conv["remarks"]) for conv in report["convolutions"])
    cards.append(
        _card(len(report["rewrites"]), "rewrite applied" if len(report["rewrites"]) == 1 else "rewrites applied")
    )
    cards.append(_card(f"{changed} of {len(report['convolutions'])}", "convolutions changed"))
    outcome = verification["outcome"] if verification else "not verified"
    cards.append(_card(outcome, "verification", "good" if outcome == "equivalent" else "bad"))
    return _tag("div.cards", *cards)


def _comparison(report: _Record) -> _Markup:
    return _section("Before and after", _table(["", "before", "after"], comparison_rows(report), "figures"))


def _verification(report: _Record) -> _Markup:
    rows = [
        [
            _tag("code", each["name"]),
            "-" if each["error"] is None else f"{each['error']:.2g}",
            f"{each['tolerance']:.2g}",
        ]
        for each in (report["verification"] or {}).get("outputs", ())
    ]
    errors = _table(["output", "largest error", "tolerance"], rows, "figures", _SHOWN) if rows else ""
    return _section("Verification", _tag("p", verification_line(report)), errors)


def _latency(benchmark: _Record) -> _Markup:
    rows = [
        [
            _tag("code", " ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in run["shapes"].items())),
            *map(_duration, run["median_us"]),
            f"{run['speedup']['value']:.2f}x",
            f"{run['speedup']['low']:.3f} to {run['speedup']['high']:.3f}",
        ]
        for run in benchmark["runs"]
    ]
    backend, mismatch = benchmark["backend"], benchmark["mismatch"]
    outputs = {None: "were not compared", True: "agree", False: "DIFFER"}[benchmark["outputs_agree"]]
    distance = "" if mismatch is None else f" (relative L2 error {mismatch:.2g})"
    setting = f"{backend['gpu']}, {backend['engine']} {backend['version']}, {benchmark['precision']}"
    return _section(
        "Latency",
        _tag("p", f"{setting}. The engines' outputs {outputs}{distance}."),
        _table(["shapes", "before", "after", "speedup", "95% interval"], rows, "figures"),
        *(_tag("p.muted", note) for note in benchmark["notes"]),
    )


def _bar(side: str, us: float, longest: float) -> _Markup:
    bar = _Markup(f'<i class="{side}" style="width:{82 * us / longest:.1f}%"></i>')
    return _tag("div.bar", bar, _tag("span", _duration(us) if us else "none"))


def _engine_layers(profile: _Record, side: str) -> _Markup:
    rows = [
        [
            _join(
                [_tag("code", layer["name"]), _tag("small", ", ".join(layer["nodes"])), _tag("b", layer["hint"] or "")]
            ),
            _duration(layer["us"]),
            f"{layer['share']:.1%}",
            _join([layer["tensor_cores"], _tag("small", layer["evidence"])]),
        ]
        for layer in profile["layers"]
    ]
    title = f"The engine's {len(rows)} layers {side}; copies take {profile['reformat_share']:.1%}"
    return _folded(title, _table(["layer", "time", "share", "Tensor Cores"], rows, "layers"))


def _layer_times(report: _Record, profiles: Sequence[_Record]) -> _Markup:
    geometry = {convolution["node"]: convolution["geometry"] for convolution in report["convolutions"]}
    found, rows, sides = html_times.rows(report, profiles), [], ("before", "after")
    longest = max((max(row.us) for row in found), default=0.0) or 1.0
    for row in found:
        names, (before, after) = row.convolutions, row.us
        label: list[object] = [row.label]
        if names:
            detail = f"and {len(names) - 1} more, timed together" if names[1:] else geometry[names[0]]
            label = [_tag("code", names[0]), _tag("small", detail)]
        bars = _join(_bar(side, us, longest) for side, us in zip(sides, row.us, strict=True))
        rows.append([_join(label), bars, f"{before / after:.2f}x" if before and after else "-"])
    legend = _tag("p.legend", _tag("i.before"), "before", _tag("i.after"), "after")
    return _section(
        "Time by layer",
        legend,
        _table(["layer", "time", "speedup"], rows, "times", _SHOWN),
        _tag("p.muted", "Layers are timed one by one, so their sum differs from the latency."),
        *map(_engine_layers, profiles, sides),
    )


def _rewrites(report: _Record) -> _Markup:
    rows = [
        [
            _tag("code", rewrite["node"]),
            _join([_tag("b", rewrite["pass"]), " ", rewrite["summary"]]),
            _join([_tag("span.chip.applied", _EVIDENCE.get(kind, kind)) for kind in rewrite["evidence"]] or ["none"]),
        ]
        for rewrite in report["rewrites"]
    ]
    empty = _tag("p", f"No rewrite was applied for {report['target']}.")
    return _section("Rewrites", _table(["at", "rewrite", "evidence"], rows, "rewrites", _SHOWN) if rows else empty)


def _remark(remark: _Record) -> _Markup:
    kind = remark["kind"] if remark["kind"] in ("applied", "missed") else "refused"
    text = _join([_tag("b", remark["pass"]), " ", remark["message"], " ", _tag("code.muted", f"[{remark['code']}]")])
    return _tag("div.remark", _tag(f"span.chip.{kind}", kind), _tag("span", text))


def _convolutions(report: _Record) -> _Markup:
    rows = [
        [_join([_tag("code", conv["node"]), _tag("small", conv["geometry"])]), _join(map(_remark, conv["remarks"]))]
        for conv in report["convolutions"]
    ]
    empty = _tag("p", "The model has none.")
    return _section("Convolutions", _table(["convolution", "remarks"], rows, "remarks") if rows else empty)


def render(report: _Record) -> str:
    """`report` is the result of `Report.to_dict`."""
    name, benchmark = report["model"] or "model", report["benchmark"]
    subtitle = f"trt-rewriter report: target {report['target']}, precision {report['precision']}"
    body = [
        _tag("header", _tag("h1", name), _tag("p.muted", subtitle)),
        _cards(report),
        *(_tag("p.note", note) for note in report["notes"]),
        _tag("div.pair", _comparison(report), _verification(report)),
        _latency(benchmark) if benchmark else "",
        _layer_times(report, benchmark["profiles"]) if benchmark and len(benchmark["profiles"]) == 2 else "",
        _section("Tuning", _tag("p", report["tuning"]["message"])) if report["tuning"] else "",
        _rewrites(report),
        _convolutions(report),
    ]
    style = files("rewriter.report").joinpath("html.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{_tag('title', name, ': trt-rewriter report')}\n<style>\n{style}</style>\n</head>\n"
        f"<body>{_tag('main', *body)}</body>\n</html>\n"
    )
