"""Fit the rates of TensorRT for RTX, and print them as rewriter/targets/gpu/rates.toml has them.

python benchmarks/fit_rtx.py RESULT.json...

The results are those of benchmarks/layers.py.
"""

from __future__ import annotations

import functools
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from fit_classic import print_table
from layers import Case, variants

from rewriter.graph import operators
from rewriter.graph.load import load
from rewriter.graph.node import id_of
from rewriter.targets.gpu import rtx_kernels as rules
from rewriter.targets.gpu.costs import Work, layer_of
from rewriter.targets.gpu.rtx import Rtx, copy_us

Sample = tuple[float, float, list[tuple[float, ...]]]  # measured time, time that no rate affects, each layer's work


def sample_of(proto: onnx.ModelProto, measured: float) -> Sample:
    graph = load(proto).graph
    costs = Rtx("fp16").costs(graph, graph.nodes)
    fixed, layers = sum(costs.values()) + sum(copy_us(2 * graph.info(name).size) for name in graph.outputs), []
    for node in graph.nodes:
        if node.op in operators.WEIGHTED:
            layer = layer_of(graph, node)
            kernel = rules.kernel_for(layer.conv, "fp16")
            fixed += rules.FIXED["launch_us"] - costs[id_of(node), Work.LAYERS]
            layers.append((rules.KERNELS.index(kernel), *rules.work_of(layer, "fp16", kernel)))
    return measured, fixed, layers


def samples_in(path: Path) -> list[Sample]:
    made = functools.cache(lambda case: list(variants(case)))
    samples = []
    for row in json.loads(path.read_text())["rows"]:
        case = Case(**{key: tuple(value) if isinstance(value, list) else value for key, value in row["case"].items()})
        samples += [
            sample_of(proto, row["us"]) for params, proto in made(case) if row["us"] and params == row["params"]
        ]
    return samples


def fit(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Each kernel class's three rates, by coordinate descent from the present ones, and each sample's log error."""
    owner = np.array([i for i, sample in enumerate(samples) for _ in sample[2]])
    work = np.array([layer for sample in samples for layer in sample[2]])
    measured, fixed = (np.array([sample[i] for sample in samples]) for i in (0, 1))
    start = np.array([(1 / kernel.tflops, kernel.traffic, kernel.step_us) for kernel in rules.KERNELS])

    def errors(rates: np.ndarray) -> np.ndarray:
        times = np.linalg.norm(work[:, 1:] * rates[work[:, 0].astype(int)], axis=1)
        return np.log((fixed + np.bincount(owner, times, len(samples))) / measured)

    def loss(rates: np.ndarray) -> float:  # a rate that the samples say little about stays near where it was
        return float(np.sqrt(errors(rates) ** 2 + 0.01).sum() + 0.1 * (np.log(rates / start) ** 2).sum())

    rates = start
    for step in np.geomspace(1.5, 1.01, 40):
        for place in np.ndindex(*rates.shape):
            trials = [rates, rates.copy(), rates.copy()]
            trials[1][place] *= step
            trials[2][place] /= step
            rates = min(trials, key=loss)
    return rates, errors(rates)


def main(paths: list[Path]) -> None:
    rates, errors = fit([sample for path in paths for sample in samples_in(path)])
    rows = {
        kernel.name: {"tflops": 1 / per_flop, "traffic": traffic, "step_us": step}
        for kernel, (per_flop, traffic, step) in zip(rules.KERNELS, rates, strict=True)
    }
    print_table("tensorrt-rtx.layers", rows, errors, ", ".join(path.name for path in paths))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
