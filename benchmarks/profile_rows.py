"""Turn the profiles of `speed.py time --profile` into the rows that fit_classic.py reads.

    python benchmarks/profile_rows.py convolutions RESULT.json ... >> benchmarks/results/classic-layers.csv
    python benchmarks/profile_rows.py kernels RESULT.json ... >> benchmarks/results/classic-kernels.csv

Equal layers of a model give one row, with their median time.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = tuple[object, ...]
_KINDS = {
    "Slice": "pad",
    "Padding": "pad",
    "Shuffle": "shuffle",
    "Scale": "scale",
    "Reduce": "reduce",
    "CaskSoftMaxV2": "softmax",
    "CaskPooling": "stream",
    "Resize": "stream",
    "PointWiseV2": "stream",
    "ElementWise": "stream",
}
_LONG_EPILOGUE = "PWN(PWN(PWN("  # such as a GELU, which has a rate of its own


def _spelled(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


def convolution_row(layer: dict[str, Any]) -> Row | None:
    if "Convolution" not in (layer["type"] or "") or not layer["window"] or _LONG_EPILOGUE in layer["name"]:
        return None
    shapes = layer["inputs"][0][0], layer["outputs"][0][0], layer["window"]
    return *map(_spelled, shapes), layer["groups"], 0


def kernel_row(layer: dict[str, Any]) -> Row | None:
    """The elements are those that the kernel writes. A stream also counts what it reads, and a reduction only that."""
    kind = _KINDS.get(layer["type"])
    if layer["type"] == "Reformat":
        kind = "reformat" if layer["name"].startswith("Reformatting") else "copy"
    if kind is None or any("Int8" in form for _, form in (*layer["inputs"], *layer["outputs"])):
        return None
    read, written = (sum(math.prod(shape) for shape, _ in layer[side]) for side in ("inputs", "outputs"))
    return kind, {"stream": read + written, "reduce": read}.get(kind, written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("convolutions", "kernels"))
    parser.add_argument("results", nargs="+", type=Path)
    args = parser.parse_args()
    row_of = convolution_row if args.what == "convolutions" else kernel_row
    times: dict[Row, list[float]] = defaultdict(list)
    for path in args.results:
        for timed in json.loads(path.read_text())["rows"]:
            for facts in timed["variants"].values():
                for layer in facts.get("layers", [])[1:]:  # the first one's time includes the profiler's start
                    if row := row_of(layer):
                        times[(timed["model"], *row)].append(layer["us"])
    for row, samples in times.items():
        print(*row, round(statistics.median(samples), 1), sep=",")


if __name__ == "__main__":
    main()
