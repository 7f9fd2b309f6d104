"""Sum up the profiles that `int8.py time` wrote, or print the figures of such a summary.

    python benchmarks/int8_table.py PROFILES.json ... --results benchmarks/results/int8.json
    python benchmarks/int8_table.py --results benchmarks/results/int8.json

A later file's network takes the place of an earlier one's. A file that a rewriting left as it was counts as 1.
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from int8_networks import FITTED, FLOAT, MAIN_SET, REWRITTEN, STYLES_OF

Variants = dict[str, dict[str, Any]]
_KINDS = {"Reformat": "copies", "Shuffle": "copies", "Scale": "copies", "PointWiseV2": "pointwise"}


def _is_convolution(layer: dict[str, Any]) -> bool:
    """Also one that is fused with a pool."""
    return "conv" in (layer["type"] or "").lower()


def summed_up(facts: dict[str, Any]) -> dict[str, Any]:
    """The layers become their time by kind, and the numbers of convolutions: all, in INT8, and predicted rightly."""
    kept = {key: value for key, value in facts.items() if key not in ("layers", "predicted")}
    if "layers" not in facts:
        return kept
    times: dict[str, float] = {}
    actual: dict[str, bool] = {}
    for layer in facts["layers"]:
        kind = "convolutions" if _is_convolution(layer) else _KINDS.get(layer["type"], "other")
        times[kind] = round(times.get(kind, 0) + layer["us"], 1)
        if _is_convolution(layer):
            actual |= dict.fromkeys(layer["nodes"], "Int8" in layer["inputs"][0][1])
    predicted = facts["predicted"]
    counts = {
        "all": len(predicted),
        "int8": sum(actual.get(name, False) for name in predicted),
        "as_predicted": sum(actual.get(name) == is_int8 for name, is_int8 in predicted.items()),
    }
    return kept | {"profile_us": times, "convolutions": counts}


def gains(networks: dict[str, Variants]) -> dict[tuple[str, str], float]:
    """Of the default rewrites in the main set, for each file that TensorRT builds as it is."""
    found = {}
    for name in MAIN_SET:
        for style in STYLES_OF[name]:
            before, after = networks[name][style], networks[name].get(style + REWRITTEN)
            if after and "us" in before:
                found[name, style] = 1.0 if before["sha256"] == after["sha256"] else before["us"] / after["us"]
    return found


def _time(variants: Variants, name: str) -> str:
    return f"{variants[name]['us']:.0f}" if "us" in variants[name] else "refused"


def _cell(variants: Variants, style: str) -> str:
    is_same = variants.get(style + REWRITTEN, variants[style])["sha256"] == variants[style]["sha256"]
    return _time(variants, style) if is_same else f"{_time(variants, style)} → {_time(variants, style + REWRITTEN)}"


def table(networks: dict[str, Variants]) -> list[str]:
    styles = STYLES_OF[MAIN_SET[0]][1:]
    lines = [f"| Network | FP16 | {' | '.join(styles)} | `--fit-int8` |", "|---|--:|--:|--:|--:|--:|"]
    for name in MAIN_SET:
        variants = networks[name]
        cells = [_time(variants, FLOAT), *(_cell(variants, style) for style in styles)]
        lines.append(f"| {name} | {' | '.join(cells)} | {_time(variants, 'ort-default' + FITTED)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profiles", nargs="*", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    args = parser.parse_args()
    if runs := [json.loads(path.read_text()) for path in args.profiles]:
        rows = {row["model"]: row["variants"] for run in runs for row in run["rows"]}
        summary = {name: {variant: summed_up(facts) for variant, facts in row.items()} for name, row in rows.items()}
        header = {key: runs[-1][key] for key in ("gpu", "tensorrt")}
        args.results.write_text(json.dumps(header | {"networks": summary}) + "\n")
    networks = json.loads(args.results.read_text())["networks"]
    found = list(gains(networks).values())
    engines = [facts for name in MAIN_SET for key, facts in networks[name].items() if "us" in facts and key != FLOAT]
    right, total = (sum(facts["convolutions"][key] for facts in engines) for key in ("as_predicted", "all"))
    print("\n".join(table(networks)))
    print(f"{len(found)} files gain {statistics.geometric_mean(found):.2f}x, and each at least {min(found):.3f}x")
    print(f"in {len(engines)} engines, {right} of {total} convolutions ran in the predicted precision")


if __name__ == "__main__":
    main()
