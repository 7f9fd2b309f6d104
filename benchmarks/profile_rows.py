"""Turn the profiles of `speed.py time --profile` or `int8.py time` into the rows that fit_classic.py reads.

    python benchmarks/profile_rows.py convolutions RESULT.json ... >> benchmarks/results/classic-layers.csv
    python benchmarks/profile_rows.py int8 RESULT.json ... >> benchmarks/results/classic-int8-layers.csv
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
_CONVERSIONS = {(False, True): "quantize", (True, False): "dequantize"}  # by whether it reads and writes INT8
_LONG_EPILOGUE = "PWN(PWN(PWN("  # such as a GELU, which has a rate of its own


def _spelled(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


def _has_int8(layer: dict[str, Any], side: str) -> bool:
    return any("Int8" in (form or "") for _, form in layer[side])


def _convolution(layer: dict[str, Any]) -> Row | None:
    if "convolution" not in (layer["type"] or "").lower() or not layer["window"] or _LONG_EPILOGUE in layer["name"]:
        return None
    shapes = layer["inputs"][0][0], layer["outputs"][0][0], layer["window"]
    return *map(_spelled, shapes), layer["groups"], int("Deconv" in layer["type"])


def convolution_row(layer: dict[str, Any]) -> Row | None:
    return None if _has_int8(layer, "inputs") else _convolution(layer)


def int8_row(layer: dict[str, Any]) -> Row | None:
    """Of a layer that reads and writes INT8, and adds no residual."""
    is_plain = len(layer["inputs"]) == 1 and _has_int8(layer, "inputs") and _has_int8(layer, "outputs")
    return _convolution(layer) if is_plain else None


def kernel_row(layer: dict[str, Any]) -> Row | None:
    """The elements are those that the kernel writes. A stream or an activation also counts what it reads.

    A reduction counts only that.
    """
    kind, types = _KINDS.get(layer["type"]), (_has_int8(layer, "inputs"), _has_int8(layer, "outputs"))
    if layer["type"] == "Reformat":
        kind = "reformat" if layer["name"].startswith("Reformatting") else "copy"
    if layer["type"] == "PointWiseV2" and len(layer["inputs"]) == 1 and _LONG_EPILOGUE not in layer["name"]:
        kind = "activation"
    if any(types):
        kind = _CONVERSIONS.get(types) if kind == "copy" else None
    if kind is None:
        return None
    read, written = (sum(math.prod(shape) for shape, _ in layer[side]) for side in ("inputs", "outputs"))
    return kind, {"stream": read + written, "activation": read + written, "reduce": read}.get(kind, written)


_ROWS = {"convolutions": convolution_row, "int8": int8_row, "kernels": kernel_row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=_ROWS)
    parser.add_argument("results", nargs="+", type=Path)
    args = parser.parse_args()
    row_of = _ROWS[args.what]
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
