"""Turn results of benchmarks/speed.py into a table, on standard output, and a chart.

    python benchmarks/chart.py RESULT.json ... [--variants A B] [--svg FILE] [--twins | --deployed]

Give the results of `time`, all from one engine, and those of `verify`. Of two timings of a model, the later file's
counts. It fails if a figure is missing, or if a timed file was not verified.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from variants import BATCH_1, DYNAMIC, ONNXSLIM, ORIGINAL, STATIC

COLOURS = ("#2f7d32", "#90a4ae", "#1565c0", "#ef6c00")
REWRITTEN = "tensorrt"  # the variant that `speed.py prepare` makes by default
DEPLOYED = {  # the column of each figure, and its key
    "Batch 1": (BATCH_1, "speedup"),
    "Min": (DYNAMIC, "speedup_at_min"),
    "Opt": (DYNAMIC, "speedup"),
    "Max": (DYNAMIC, "speedup_at_max"),
}
SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "Geometric mean": statistics.geometric_mean,
    "Median": statistics.median,
    "Worst": min,
}


@dataclass
class Results:
    timed: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)  # variants, by model and column
    verified: set[str] = field(default_factory=set)  # hashes
    backends: set[str] = field(default_factory=set)

    def read(self, path: Path) -> None:
        result = json.loads(path.read_text())
        if "backend" in result:
            self.backends.add("{engine} {version} on {gpu}".format(**result["backend"]))
        for row in result["rows"]:
            if "backend" in result:
                self.timed[row["model"], row["column"]] = row["variants"]
            for facts in row["variants"].values():
                if facts.get("verification") == "equivalent":
                    self.verified.add(facts["sha256"])

    def models(self, *columns: str) -> list[str]:
        return list(dict.fromkeys(model for model, column in self.timed if column in columns))

    @property
    def variants(self) -> list[str]:
        names = dict.fromkeys(name for found in self.timed.values() for name in found)
        return [name for name in names if name not in (ORIGINAL, ONNXSLIM)]

    def is_unchanged(self, model: str, column: str, variant: str) -> bool:
        """Whether the variant is the very file that it would be compared with."""
        found = self.timed[model, column]
        baselines = {found[name].get("sha256") for name in (ORIGINAL, ONNXSLIM) if name in found}
        return "sha256" in found[variant] and baselines == {found[variant]["sha256"]}

    def speedup(self, model: str, column: str, variant: str) -> float:
        if self.is_unchanged(model, column, variant):
            return 1.0
        return float(self.timed[model, column][variant]["speedup"]["value"])

    def speedups(self, column: str, variant: str) -> list[float]:
        return [self.speedup(model, column, variant) for model in self.models(column)]

    def problems(self, variants: list[str]) -> Iterator[str]:
        if len(self.backends) != 1:
            yield f"the timings must come from one engine, not from {sorted(self.backends)}"
        for model, column in self.timed:
            for variant in variants:
                if problem := self._problem(model, column, variant):
                    yield f"{model} {column} {variant}: {problem}"

    def _problem(self, model: str, column: str, variant: str) -> str | None:
        facts = self.timed[model, column].get(variant)
        if facts is None or not ("speedup" in facts or self.is_unchanged(model, column, variant)):
            return "not timed"
        return None if facts["sha256"] in self.verified else "timed but not verified"


def as_table(head: list[str], rows: list[list[str]]) -> str:
    """In Markdown, with all columns but the first set right."""
    rule = ["---", *("---:" for _ in head[1:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))


def table(results: Results, variants: list[str]) -> str:
    rows = []
    for model in results.models(STATIC):
        original_us = results.timed[model, STATIC][ORIGINAL].get("us")
        row = [model, f"{original_us:.0f}" if original_us else "not timed"]
        for variant in variants:
            is_unchanged = results.is_unchanged(model, STATIC, variant)
            row.append("unchanged" if is_unchanged else f"{results.speedup(model, STATIC, variant):.2f}")
        rows.append(row)
    for label, summarize in SUMMARIES.items():
        figures = (summarize(results.speedups(STATIC, variant)) for variant in variants)
        rows.append([f"**{label}**", "", *(f"**{figure:.2f}**" for figure in figures)])
    return as_table(["Model", "Original, us", *variants], rows)


def deployed(results: Results, variant: str) -> str:
    """At a batch of 1, and as one dynamic engine at the three shapes of its profile."""
    rows = []
    for model in results.models(BATCH_1, DYNAMIC):
        found = (results.timed.get((model, column), {}).get(variant, {}).get(key) for column, key in DEPLOYED.values())
        rows.append([model, *(f"{speedup['value']:.2f}" if speedup else "" for speedup in found)])
    return as_table(["Model", *DEPLOYED], rows)


def twins(results: Results) -> str:
    """For the blocks, each of which has variants of its own."""
    rows = []
    for (block, column), found in results.timed.items():
        gains = {name: f"{results.speedup(block, column, name):.2f}" for name in found if name != ORIGINAL}
        own = "unchanged" if results.is_unchanged(block, column, REWRITTEN) else gains[REWRITTEN]
        rows.append([block, ", ".join(f"`{name}` {gain}" for name, gain in gains.items() if name != REWRITTEN), own])
    return as_table(["Block", "Twins", REWRITTEN], rows)


def chart(results: Results, variants: list[str]) -> str:
    """The static speedups, with the models in the order of the first variant's."""
    bars = {model: [results.speedup(model, STATIC, each) for each in variants] for model in results.models(STATIC)}
    bars = dict(sorted(bars.items(), key=lambda item: -item[1][0]))
    bars["geometric mean"] = [statistics.geometric_mean(results.speedups(STATIC, variant)) for variant in variants]
    left, top, bar_height = 140, 62, 13
    row_height = bar_height * len(variants) + 8
    unit = 520 / max(max(values) for values in bars.values())
    height = top + row_height * len(bars) + 22
    parts = [f'<rect width="720" height="{height}" fill="#fff"/>']
    parts.append(f'<text x="{left}" y="20">Speedup in FP16: {escape(", ".join(results.backends))}</text>')
    for i, variant in enumerate(variants):
        parts.append(f'<rect x="{left + 140 * i}" y="32" width="12" height="12" fill="{COLOURS[i]}"/>')
        parts.append(f'<text x="{left + 140 * i + 18}" y="43">{escape(variant)}</text>')
    parts.append(f'<path d="M{left + unit:.0f} {top - 6}V{height - 22}" stroke="#555" stroke-dasharray="3 3"/>')
    parts.append(f'<text x="{left + unit:.0f}" y="{height - 8}" text-anchor="middle">baseline</text>')
    for n, (name, values) in enumerate(bars.items()):
        row_top = top + n * row_height
        parts.append(f'<text x="{left - 8}" y="{row_top + row_height // 2}" text-anchor="end">{escape(name)}</text>')
        for i, value in enumerate(values):
            y = row_top + bar_height * i
            parts.append(f'<rect x="{left}" y="{y}" width="{value * unit:.0f}" height="12" fill="{COLOURS[i]}"/>')
            parts.append(f'<text x="{left + value * unit + 5:.0f}" y="{y + 10}" font-size="11">{value:.2f}x</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--variants", nargs="+", help="default: all")
    parser.add_argument("--svg", type=Path, help=f"also draw the first {len(COLOURS)} variants")
    parser.add_argument("--twins", action="store_true", help="for the blocks: list each one's twins")
    parser.add_argument("--deployed", action="store_true", help="show a batch of 1 and the dynamic engines")
    args, results = parser.parse_args(), Results()
    for path in args.results:
        results.read(path)
    variants = args.variants or ([REWRITTEN] if args.twins else results.variants)
    if problems := list(results.problems(variants)):
        sys.exit("\n".join(problems))
    if args.deployed:
        print(deployed(results, variants[0]))
    else:
        print(twins(results) if args.twins else table(results, variants))
    if args.svg:
        args.svg.write_text(chart(results, variants[: len(COLOURS)]))


if __name__ == "__main__":
    main()
