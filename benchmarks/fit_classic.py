"""Fit the rates of classic TensorRT to profiled layers, and print them as rewriter/targets/gpu/rates.toml has them.

    python benchmarks/fit_classic.py benchmarks/results/classic-layers.csv

A row has a convolution's input, output and kernel shapes, its groups, whether it is transposed, and its time.
"""

from __future__ import annotations

import csv
import math
import sys
from collections import defaultdict
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np

from rewriter.graph.geometry import Axis, Convolution
from rewriter.targets.gpu.classic_kernels import LAYER_RATES, Rates, combined_us, kernel_class, work_of
from rewriter.targets.gpu.costs import Layer

PROFILER_US = 3.0  # what profiling adds to each layer
Sample = tuple[tuple[float, float, float, float], float]  # a layer's work, and its time


def layer_in(row: dict[str, str]) -> Layer:
    data, result, kernel = (tuple(map(int, row[key].split("x"))) for key in ("input", "output", "kernel"))
    strides = [round(max(a, b) / min(a, b)) for a, b in zip(data[2:], result[2:], strict=True)]
    axes = tuple(map(Axis, kernel, strides))
    return Layer(Convolution(data[1], result[1], int(row["groups"]), axes, row["transposed"] == "1"), data, result)


def errors_of(samples: list[Sample], rates: Rates) -> np.ndarray:
    return np.log([combined_us(work, rates) / time for work, time in samples])


def fitted(samples: list[Sample], start: Rates) -> Rates:
    """By coordinate descent. A rate that the samples say little about stays near where it was."""
    first = np.array(astuple(start))

    def loss(factors: np.ndarray) -> float:
        errors = errors_of(samples, Rates(*first * factors))
        return float(np.sqrt(errors**2 + 0.01).sum() + 0.1 * (np.log(factors) ** 2).sum())

    factors = np.ones(len(first))
    for step in np.geomspace(1.5, 1.01, 30):
        for unit in np.eye(len(first)):
            factors = min((factors * step ** (sign * unit) for sign in (0, 1, -1)), key=loss)
    return Rates(*first * factors)


def print_table(engine: str, rows: dict[str, dict[str, float]], errors: np.ndarray, source: str) -> None:
    median, high = (math.exp(value) - 1 for value in np.percentile(np.abs(errors), (50, 90)))
    print(f"# Fitted to {len(errors)} timings in {source}: median error {median:.0%}, 90th percentile {high:.0%}")
    print(f"[{engine}.layers]")
    for name, rates in rows.items():
        print(f'"{name}" = {{ {", ".join(f"{key} = {rate:.3g}" for key, rate in rates.items())} }}')


def main(path: Path) -> None:
    """A class without samples keeps its rates."""
    by_class: dict[str, list[Sample]] = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        layer = layer_in(row)
        by_class[kernel_class(layer.conv)].append((work_of(layer, "fp16"), float(row["us"]) - PROFILER_US))
    rates = LAYER_RATES | {name: fitted(samples, LAYER_RATES[name]) for name, samples in by_class.items()}
    errors = np.concatenate([errors_of(samples, rates[name]) for name, samples in by_class.items()])
    print_table("tensorrt", {name: asdict(each) for name, each in rates.items()}, errors, path.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
