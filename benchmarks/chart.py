"""Turn the result of benchmarks/speed.py into the table (on standard output) and the chart of docs/benchmarks.md.

python benchmarks/chart.py RESULT.json docs/speedup.svg [VERIFIED.json]

If the timing ran with --no-verify, VERIFIED.json is the result of a run with --no-timing.
"""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

COLUMNS = ("static", "batch-1", "dynamic")
TARGETS = {"tensorrt-rtx": "#2f7d32", "tensorrt": "#90a4ae"}
Cells = dict[tuple[str, str], dict]


def speedup(cells: Cells, model: str, column: str, target: str) -> float | None:
    return cells.get((model, column), {}).get(target, {}).get("speedup", {}).get("value")


def mean(cells: Cells, names: list[str], column: str, target: str) -> float:
    return statistics.geometric_mean(filter(None, (speedup(cells, name, column, target) for name in names)))


def table(cells: Cells, names: list[str]) -> str:
    views = [(column, target) for target in TARGETS for column in COLUMNS]
    head = ["Model", "Original, us", "onnxslim, us", "Ours, us"]
    head += [column if target == "tensorrt-rtx" else f"default, {column}" for column, target in views]
    rows = [head, ["---", *["---:"] * (len(head) - 1)]]
    for name in names:
        times = [cells[name, "static"][variant]["us"] for variant in ("original", "onnxslim", "tensorrt-rtx")]
        ratios = [speedup(cells, name, *view) for view in views]
        rows.append([name, *(f"{t:.0f}" if t else "-" for t in times), *(f"{r:.2f}" if r else "-" for r in ratios)])
    rows.append(["**Geometric mean**", "", "", "", *(f"**{mean(cells, names, *view):.2f}**" for view in views)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(cells: Cells, names: list[str]) -> str:
    bars = {name: {t: speedup(cells, name, "static", t) or 0 for t in TARGETS} for name in names}
    bars = dict(sorted(bars.items(), key=lambda item: -item[1]["tensorrt-rtx"]))
    bars["geometric mean"] = {target: mean(cells, names, "static", target) for target in TARGETS}
    left, top, row = 140, 44, 32
    unit, height = 520 / max(max(values.values()) for values in bars.values()), top + row * len(bars) + 22
    parts = [f'<rect width="720" height="{height}" fill="#fff"/>']
    for i, (target, colour) in enumerate(TARGETS.items()):
        parts.append(f'<rect x="{left + 190 * i}" y="14" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 190 * i + 18}" y="25">--target {target}</text>')
    parts.append(f'<path d="M{left + unit:.0f} {top - 6}V{height - 22}" stroke="#555" stroke-dasharray="3 3"/>')
    parts.append(f'<text x="{left + unit:.0f}" y="{height - 8}" text-anchor="middle">baseline</text>')
    for n, (name, values) in enumerate(bars.items()):
        parts.append(f'<text x="{left - 8}" y="{top + n * row + 17}" text-anchor="end">{name}</text>')
        for i, (target, value) in enumerate(values.items()):
            y = top + n * row + 13 * i
            parts.append(f'<rect x="{left}" y="{y}" width="{value * unit:.0f}" height="12" fill="{TARGETS[target]}"/>')
            parts.append(f'<text x="{left + value * unit + 5:.0f}" y="{y + 10}" font-size="11">{value:.2f}x</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


def read(path: str) -> Cells:
    return {(row["model"], row["column"]): row["variants"] for row in json.loads(Path(path).read_text())["rows"]}


def unverified(timed: Cells, verified: Cells) -> list[str]:
    ours = [(cell, target) for cell in timed for target in TARGETS]
    good = {v["sha256"] for cell in verified.values() for v in cell.values() if v.get("verification") == "equivalent"}
    return [" ".join((*cell, target)) for cell, target in ours if timed[cell].get(target, {}).get("sha256") not in good]


if __name__ == "__main__":
    found = read(sys.argv[1])
    if missing := unverified(found, read(sys.argv[3]) if sys.argv[3:] else found):
        sys.exit(f"timed but not verified: {', '.join(missing)}")
    listed = list(dict.fromkeys(model for model, _ in found))
    print(table(found, listed))
    Path(sys.argv[2]).write_text(chart(found, listed))
