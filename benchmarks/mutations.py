"""Measure the verifier: put small faults into correctly rewritten models, and count those that it rejects.

    python benchmarks/mutations.py [--random GRAPHS] [--first SEED] [--detectors FAULTS] [--real FAULTS]

Whether a fault matters is decided without the verifier, by ONNX Runtime in FP32 on other data. The status is 1 if less
than 99% of those that matter are rejected, or if a correct rewrite is.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
from faults import FAULTS, mutated

import rewriter
from rewriter.convert.fp16 import to_fp16

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
nets, oracle, random_graphs = map(importlib.import_module, ("nets", "oracle", "random_graphs"))

Feed = dict[str, Any]
LEAST_REJECTED = 0.99
# A fault matters if it moves an element by this share of the largest value in one of its slices, and by `_VISIBLE`.
MATTERS = {"FP32": 1e-3, "FP16": 5e-2}
_VISIBLE = 1e-4
_FAULTS_OF_A_GRAPH = 4
_REAL: dict[str, list[dict[str, Any]]] = {  # a tuple is the shape of random data
    "silero-vad": [
        {"input": (2, length), "state": (2, 2, 128), "sr": np.array(rate)}
        for length, rate in ((576, 16000), (288, 8000))
    ],
    "ppocr-det": [{"x": (1, 3, 64, 96)}, {"x": (1, 3, 96, 64)}],
    "basic-pitch": [{"serving_default_input_2:0": (1, 43844, 1)}],
    "resnet18": [{"input": (1, 3, 224, 224)}],
}


@dataclass(frozen=True)
class Subject:
    group: str
    name: str
    precision: str
    model: onnx.ModelProto
    feeds: list[Feed]
    options: dict[str, Any]  # for `optimize`
    faults: int


def detector(dtype: int, channels_last: bool) -> tuple[onnx.ModelProto, list[Feed]]:
    """Two levels, with boxes of up to 640 pixels beside scores of about 0.05 in one output."""
    net = nets.Net(dtype=dtype)

    def block(x: str, outputs: int, stride: int = 1) -> Any:
        y = net.same(x, outputs, strides=[stride, stride])
        return net.op("Mul", y, net.op("Sigmoid", y))

    x, levels = block(net.input((1, 2), 3, 32, 32), 8, 2), []
    for _ in range(2):
        x = block(x, 12, 2)
        x = net.op("Add", x, block(x, 12))
        boxes = net.op("Mul", net.op("Sigmoid", net.conv(block(x, 12), 4, 1)), net.constant(640))
        scores = net.op("Sigmoid", net.op("Sub", net.conv(block(x, 12), 10, 1), net.constant(3)))
        levels.append(net.op("Reshape", net.op("Concat", boxes, scores, axis=1), net.ints([0, 14, -1])))
    y = net.op("Concat", *levels, axis=2)
    return net.model(net.op("Transpose", y, perm=[0, 2, 1]) if channels_last else y), net.feeds() + net.feeds()


def detectors(faults: int) -> Iterator[Subject]:
    for (precision, dtype), last in itertools.product((("FP32", nets.FP32), ("FP16", nets.FP16)), (False, True)):
        name = "channels last" if last else "channels first"
        options = {"passes": ["fold-stride", "pad-channels", "merge-siblings"], "force": True}
        yield Subject("detector", name, precision, *detector(dtype, last), options, faults)


def random_subjects(first: int, count: int) -> Iterator[Subject]:
    for seed in range(first, first + count):
        rng = random.Random(seed)
        net, model = random_graphs.grow(rng)
        if net.dtype != nets.BF16:
            precision = "FP16" if net.dtype == nets.FP16 else "FP32"
            options = {"target": rng.choice(["tensorrt", "orin-dla"]), "force": True}
            feeds = net.feeds() + net.feeds()
            yield Subject("random", f"seed {seed}", precision, model, feeds, options, _FAULTS_OF_A_GRAPH)


def real_subjects(faults: int) -> Iterator[Subject]:
    data = np.random.default_rng(1234)
    if not faults:
        return
    for name, sizes in _REAL.items():
        model = onnx.load(models.fetch(name))
        feeds = [
            {key: data.standard_normal(v, np.float32) if isinstance(v, tuple) else v for key, v in each.items()}
            for each in sizes
        ]
        yield Subject("real", name, "FP32", model, feeds, {}, faults)
        yield Subject("real", name, "FP16", to_fp16(model), feeds, {}, faults)


def _normalizes_nothing(model: onnx.ModelProto, feeds: Sequence[Feed]) -> bool:
    """Whether an InstanceNormalization gets an empty tensor, on which ONNX Runtime crashes the process."""
    if not oracle.nodes(model, "InstanceNormalization"):
        return False
    probe = copy.deepcopy(model)
    for node in probe.graph.node:
        if node.op_type == "InstanceNormalization":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
            if all(value.name != node.output[0] for value in probe.graph.output):
                probe.graph.output.add(name=node.output[0])
    return not all(value.size for outputs in oracle.run(probe, feeds) for value in outputs)


def results(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[Any] | None:
    try:
        if _normalizes_nothing(model, feeds):
            return None
        return [output for outputs in oracle.run(model, feeds) for output in outputs]
    except Exception:  # ONNX Runtime's exceptions share no base
        return None


def matters(expected: Sequence[Any], actual: Sequence[Any], share: float) -> bool:
    for first, second in zip(expected, actual, strict=True):
        if first.shape != second.shape or not np.isfinite(second).all():
            return True
        sizes, gaps = np.abs(np.atleast_1d(first)), np.abs(np.atleast_1d(second - first))
        for axis in range(sizes.ndim):
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            whole_slices = sizes.size // sizes.shape[axis] >= 16
            largest = sizes.max(others, keepdims=True) if whole_slices else sizes.max()
            if np.any((gaps > share * largest) & (gaps > _VISIBLE)):
                return True
    return False


class Tally:
    def __init__(self) -> None:
        self.rows: dict[str, Counter[str]] = defaultdict(Counter)
        self.correct: Counter[str] = Counter()

    def measure(self, subject: Subject) -> None:
        label = f"{subject.group} {subject.name} {subject.precision}"
        original = results(subject.model, subject.feeds)
        if original is None or not all(value.size and np.isfinite(value).all() for value in original):
            print(f"{label}: left out, as it does not run or is not finite", flush=True)
            return
        try:
            rewritten = rewriter.optimize(subject.model, **subject.options)
        except rewriter.RewriterError as error:
            self.correct["rejected" if isinstance(error, rewriter.NotEquivalentError) else "no verdict"] += 1
            print(f"{label}: a correct rewrite was not accepted: {error}", flush=True)
            return
        if rewritten.changed:
            self.correct["accepted"] += 1
        base, rng, made = rewritten.model, random.Random(label), 0
        expected = results(base, subject.feeds) or original
        for _ in range(4 * subject.faults):
            mutant = mutated(base, kind := rng.choice(list(FAULTS)), rng)
            actual = None if mutant is None else results(mutant, subject.feeds)
            if actual is None:  # a fault that stops the model from running would be too easy
                continue
            counts = ["faults"]
            if matters(expected, actual, MATTERS[subject.precision]):
                outcome = self.outcome(subject.model, mutant)
                counts += ["matter", outcome]
                if outcome != "different":
                    print(f"{label}: fault {made} ({kind}) is {outcome}", flush=True)
            for row in (f"{subject.group}, {subject.precision}", kind, "all"):
                self.rows[row].update(counts)
            made += 1
            if made == subject.faults:
                break

    @staticmethod
    def outcome(model: onnx.ModelProto, mutant: onnx.ModelProto | None) -> str:
        try:
            return rewriter.verify(model, mutant).outcome
        except rewriter.InputError:  # its shapes no longer fit together
            return "could not be checked"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=250, help="graphs")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first random graph")
    parser.add_argument("--detectors", type=int, default=50, help="faults in each of the four")
    parser.add_argument("--real", type=int, default=10, help="faults in each real model, in each precision")
    args, tally = parser.parse_args(), Tally()
    graphs = random_subjects(args.first, args.random)
    subjects = itertools.chain(detectors(args.detectors), graphs, real_subjects(args.real))
    for subject in subjects:
        if subject.faults:
            tally.measure(subject)
    columns = ("faults", "matter", "different", "could not be checked", "equivalent")
    print("| | " + " | ".join(columns) + " |")
    for name in sorted(tally.rows, key=lambda name: (name == "all", name in FAULTS, name)):
        print(f"| {name} | " + " | ".join(str(tally.rows[name][column]) for column in columns) + " |")
    print(f"correctly rewritten models: {dict(tally.correct)}; {time.process_time():.0f} s of processor time")
    total = tally.rows["all"]
    return int(total["different"] < LEAST_REJECTED * total["matter"] or tally.correct["rejected"] > 0)


if __name__ == "__main__":
    sys.exit(main())
