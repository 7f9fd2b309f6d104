"""The page's sections on a measurement: the latency, and the time of each layer before and after."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rewriter.report import html_times, timing
from rewriter.report.markup import SHOWN, Markup, folded, join, section, table, tag
from rewriter.report.outcome import Record

_MICRO = "\N{MICRO SIGN}"
duration = functools.partial(timing.duration, micro=_MICRO)


def _latency(benchmark: Record) -> Markup:
    cells = (timing.run_cells(run, _MICRO) for run in benchmark["runs"])
    rows = [[tag("code", shapes), *figures] for shapes, *figures in cells]
    backend, mismatch = benchmark["backend"], benchmark["mismatch"]
    outputs = {None: "were not compared", True: "agree", False: "DIFFER"}[benchmark["outputs_agree"]]
    distance = "" if mismatch is None else f" (relative L2 error {mismatch:.2g})"
    setting = f"{backend['gpu']}, {backend['engine']} {backend['version']}, {benchmark['precision']}"
    return section(
        "Latency",
        tag("p", f"{setting}. The engines' outputs {outputs}{distance}."),
        table(["shapes", "before", "after", "speedup", "95% interval"], rows, "figures"),
        *(tag("p.muted", note) for note in benchmark["notes"]),
    )


def _bar(side: str, us: float, longest: float) -> Markup:
    bar = tag(f"i.{side}", style=f"width:{82 * us / longest:.1f}%")
    return tag("div.bar", bar, tag("span", duration(us) if us else "none"))


def _engine_layers(profile: Record, side: str) -> Markup:
    rows = [
        [
            join([tag("code", layer["name"]), tag("small", ", ".join(layer["nodes"])), tag("b", layer["hint"] or "")]),
            duration(layer["us"]),
            f"{layer['share']:.1%}",
            join([layer["tensor_cores"], tag("small", layer["evidence"])]),
        ]
        for layer in profile["layers"]
    ]
    title = f"The engine's {len(rows)} layers {side}; copies take {profile['reformat_share']:.1%}"
    return folded(title, table(["layer", "time", "share", "Tensor Cores"], rows, "layers"))


def _layer_times(report: Record, profiles: Sequence[Record]) -> Markup:
    geometry = {convolution["node"]: convolution["geometry"] for convolution in report["convolutions"]}
    found, rows, sides = html_times.rows(report, profiles), [], ("before", "after")
    longest = max((max(row.us) for row in found), default=0.0) or 1.0
    for row in found:
        names, (before, after) = row.convolutions, row.us
        label: list[object] = [row.label]
        if names:
            detail = f"and {len(names) - 1} more, timed together" if names[1:] else geometry[names[0]]
            label = [tag("code", names[0]), tag("small", detail)]
        bars = join(_bar(side, us, longest) for side, us in zip(sides, row.us, strict=True))
        rows.append([join(label), bars, f"{before / after:.2f}x" if before and after else "-"])
    legend = tag("p.legend", tag("i.before"), "before", tag("i.after"), "after")
    return section(
        "Time by layer",
        legend,
        table(["layer", "time", "speedup"], rows, "times", SHOWN),
        tag("p.muted", "Layers are timed one by one, so their sum differs from the latency."),
        *map(_engine_layers, profiles, sides),
    )


def sections(report: Record) -> list[Markup]:
    if not (benchmark := report["benchmark"]):
        return []
    if len(benchmark["profiles"]) != 2:
        return [_latency(benchmark)]
    return [_latency(benchmark), _layer_times(report, benchmark["profiles"])]
