"""Fit the rates of classic TensorRT to profiled layers, and print them as rewriter/targets/gpu/rates.toml has them.

    python benchmarks/fit_classic.py

It reads three files of benchmarks/results, which profile_rows.py writes. A row of classic-layers.csv, or of
classic-int8-layers.csv, has a convolution's input, output and kernel shapes, its groups, whether it is transposed, and
its time. One of classic-kernels.csv has the kind of another kernel, its elements and its time.
"""

from __future__ import annotations

import csv
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rewriter.graph.geometry import Axis, Convolution
from rewriter.targets.gpu.classic_kernels import (
    INT8_RATES,
    KERNELS,
    LAYER_RATES,
    Line,
    Rates,
    combined_us,
    kernel_class,
    work_of,
)
from rewriter.targets.gpu.costs import Layer

PROFILER_US = 3.0  # what profiling adds to each layer
_SHORTEST_US = 0.5
_LAYERS = (
    ("tensorrt.layers", "classic-layers.csv", "fp16", LAYER_RATES),
    ("tensorrt.int8_layers", "classic-int8-layers.csv", "int8", INT8_RATES),
)
Sample = tuple[Any, float]  # a kernel's work, and its time
R = TypeVar("R", Rates, Line)
Predict = Callable[[Any, R], float]


def layer_in(row: dict[str, str]) -> Layer:
    data, result, kernel = (tuple(map(int, row[key].split("x"))) for key in ("input", "output", "kernel"))
    strides = [round(max(a, b) / min(a, b)) for a, b in zip(data[2:], result[2:], strict=True)]
    axes = tuple(map(Axis, kernel, strides))
    return Layer(Convolution(data[1], result[1], int(row["groups"]), axes, row["transposed"] == "1"), data, result)


def rows_of(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((Path(__file__).parent / "results" / name).read_text().splitlines()))


def time_in(row: dict[str, str]) -> float:
    return max(float(row["us"]) - PROFILER_US, _SHORTEST_US)


def errors_of(samples: list[Sample], rates: R, predict: Predict[R]) -> np.ndarray:
    return np.log([predict(work, rates) / time for work, time in samples])


def fitted(samples: list[Sample], start: R, predict: Predict[R]) -> R:
    """By coordinate descent. A rate that the samples say little about stays near where it was."""
    first, make = np.array(astuple(start)), type(start)

    def loss(factors: np.ndarray) -> float:
        errors = errors_of(samples, make(*first * factors), predict)
        return float(np.sqrt(errors**2 + 0.01).sum() + 0.1 * (np.log(factors) ** 2).sum())

    factors = np.ones(len(first))
    for step in np.geomspace(1.5, 1.01, 30):
        for unit in np.eye(len(first)):
            factors = min((factors * step ** (sign * unit) for sign in (0, 1, -1)), key=loss)
    return make(*first * factors)


def print_table(table: str, rows: dict[str, dict[str, float]], errors: np.ndarray, source: str) -> None:
    median, high = (math.exp(value) - 1 for value in np.percentile(np.abs(errors), (50, 90)))
    print(f"# Fitted to {len(errors)} timings in {source}: median error {median:.0%}, 90th percentile {high:.0%}")
    print(f"[{table}]")
    for name, rates in rows.items():
        print(f'"{name}" = {{ {", ".join(f"{key} = {rate:.3g}" for key, rate in rates.items())} }}')


def _fit(table: str, source: str, by_class: dict[str, list[Sample]], now: dict[str, R], predict: Predict[R]) -> None:
    """A class without samples keeps its rates."""
    rates = now | {name: fitted(samples, now[name], predict) for name, samples in by_class.items()}
    errors = np.concatenate([errors_of(samples, rates[name], predict) for name, samples in by_class.items()])
    print_table(table, {name: asdict(each) for name, each in rates.items()}, errors, source)


def main() -> None:
    kernels = defaultdict(list)
    for row in rows_of("classic-kernels.csv"):
        kernels[row["kind"]].append((int(row["elements"]) / 1e6, time_in(row)))
    _fit("tensorrt.kernels", "classic-kernels.csv", kernels, KERNELS, lambda millions, line: line.us(millions))
    for table, source, precision, now in _LAYERS:
        layers = defaultdict(list)
        for row in rows_of(source):
            layer = layer_in(row)
            layers[kernel_class(layer.conv, precision)].append((work_of(layer, precision), time_in(row)))
        _fit(table, source, layers, now, combined_us)


if __name__ == "__main__":
    main()
