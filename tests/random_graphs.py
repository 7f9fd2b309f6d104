"""Random graphs, each made from a seed, and the trial that puts one through random passes and candidates.

A long run prints the seeds that fail. Runs over different seeds are independent, so they can share the work:

    python tests/random_graphs.py FIRST_SEED COUNT [--no-parser]
"""

from __future__ import annotations

import argparse
import copy
import math
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import oracle
from nets import BF16, FP16, FP32
from random_moves import CHANNELS, Grower, random_input, random_net, random_window
from random_patterns import Patterns

from rewriter.engine import choosers
from rewriter.engine.plan import Replay
from rewriter.engine.site import Decision
from rewriter.graph import operators
from rewriter.measure.network import parse_summary

__all__ = ["grow", "parser_errors", "random_input", "random_net", "random_window", "trial"]

_MOST_ELEMENTS = 20_000
_BATCH = 500  # models that one process of TensorRT's parser is given
_TARGETS = ("tensorrt", "tensorrt", "tensorrt-rtx", "orin-dla", "orin-dla", "xavier-dla")
_LOW_LIMITS = {"cbuf_bank_bytes": 128, "channels": 8, "kernel": 3, "pad": 1, "pool_window": 2}  # for small layers
_COMPUTED_WEIGHTS = {FP32: oracle.TOLERANCE, FP16: 5e-3, BF16: 4e-2}  # ten roundings in their type
_MUCH_WORSE = 10, 0.01  # in true FP16: times the original's relative L2 error, and the least error that matters
_MOVES = [name for name in vars(Grower) if not name.startswith("_")] + ["conv"] * 6 + ["same_conv"] * 5
_MOVES += ["unary", "binary", "with_constant", "reshape", "concat", "shared_weights", "pooling", "pooling", "pooling"]
_MOVES += ["pole", "slice", "slice"]
# These may rightly make a layer of something else, or take the quantizers away.
_CHANGE_THE_LAYERS = {"absorb-shuffles", "decode-by-level", "lower-pads", "merge-pixel-shuffles", "stft-to-conv"}
_CHANGE_THE_LAYERS |= {"dequantize-constants", "inline-if", "repair-quantizers", "spell-out-quantization"}
_PATTERNS = [name for name in vars(Patterns) if not name.startswith("_")]


def _pruned(net, outputs):
    """Drop what no output needs: the leavings of moves that did not fit."""
    needed, kept = set(outputs), []
    for node in reversed(net.nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input, (n for a in node.attribute for inner in a.g.node for n in inner.input))
    net.nodes, net.initializers = kept[::-1], [tensor for tensor in net.initializers if tensor.name in needed]
    return net.model(*outputs)


def grow(rng, first=None):
    """A net, and its model. `first` names the move that it starts with."""
    net = random_net(rng)
    grower = Patterns(rng, net, net.dtype == FP32 and net.opset >= 10 and rng.random() < 0.3)
    pool, wanted = grower.pool, rng.randint(3, 7)
    patterned = rng.random() < 0.5
    if patterned and rng.random() < 0.7:
        pool.append(grower._image())
    else:
        least = rng.choice([[7], [7], [7], [4, 5], [4, 5], [3, 3, 4]])
        pool.append(random_input(rng, net, rng.choice(CHANNELS), least))
    while len(pool) <= wanted:
        x = pool[-1] if rng.random() < 0.7 else rng.choice(pool)
        if first:
            move, first = first, None
        elif len(net.shape(x)) <= 2:
            move = rng.choice(["product", "unary"])
        elif patterned and rng.random() < 0.5:
            move = rng.choice(_PATTERNS)
        else:
            move = rng.choice(["conv", "same_conv"] if len(pool) == 1 else _MOVES)
        try:
            made = getattr(grower, move)(x)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):  # no fit
            continue
        if made and all(min(s, default=0) > 0 and math.prod(s) <= _MOST_ELEMENTS for s in net.shapes[made]):
            pool.append(made)
    read = {name for node in net.nodes for name in node.input}
    outputs = [name for name in pool[1:] if name == pool[-1] or rng.random() < (0.12 if name in read else 0.8)]
    return net, _pruned(net, outputs)


def random_chooser(rng):
    def choose(site):
        for candidate in rng.sample(site.candidates, len(site.candidates)):
            edit = site.draft(candidate)
            if edit and sum(array.size for array in edit.constants.values()) <= 50 * _MOST_ELEMENTS:
                return Decision("random", "random", candidate, edit)
        return None

    return choose


def _is_on_an_edge(model, feed, expected, error, size):
    """Whether the original itself moves that much when its input changes in the last bits, as at a rounding step."""
    noise = np.random.default_rng(0)
    nudged = [
        {n: v if v.dtype == bool else np.asarray(v + noise.normal(0, size, v.shape), v.dtype) for n, v in feed.items()}
        for _ in range(24)
    ]
    return any(oracle.difference(expected, outputs) > error / 2 for outputs in oracle.run(model, nudged))


def _agrees(model, feed, expected, actual, tolerance):
    error = oracle.difference(expected, actual)
    return error <= tolerance or _is_on_an_edge(model, feed, expected, error, tolerance / 30)


def _has_a_tie(model, feed, expected, error):
    """Whether the original moves that much when its quantizers' inputs do in the last bits.

    Sums of quantized values fall exactly between two steps, and no small change of the model's input moves them.
    """
    for factor in (1 - 2e-6, 1 + 2e-6):
        nudged = copy.deepcopy(model)
        nudged.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "nudge"))
        del nudged.graph.node[:]
        for node in copy.deepcopy(model).graph.node:
            if node.op_type == "QuantizeLinear":
                nudged.graph.node.append(onnx.helper.make_node("Mul", [node.input[0], "nudge"], [node.output[0] + "'"]))
                node.input[0] = node.output[0] + "'"
            nudged.graph.node.append(node)
        if oracle.difference(expected, oracle.run(nudged, [feed])[0]) > error / 2:
            return True
    return False


def _is_exact_in_fp32(model, feeds, passes, steps, settings):
    """Whether the same rewrites agree closely on the model in FP32, so that only their rounded weights differed."""
    wide, replay = oracle.in_fp32(model), Replay(steps)
    after, _ = oracle.rewrite(wide, *passes, choose=replay, **settings)
    results = zip(feeds, oracle.run(wide, feeds), oracle.run(after, feeds), strict=True)
    return not replay.left and all(_agrees(wide, *each, oracle.TOLERANCE) for each in results)


def _with_silence(net, feed):
    """Exact zeros inside ordinary data: one element of each input, and a position in all its channels."""
    silent = {name: value.copy() for name, value in feed.items()}
    for value in silent.values():
        if value.dtype != bool and value.ndim > 2:
            value.flat[net.random.integers(value.size)] = 0
            value[(0, slice(None), *map(net.random.integers, value.shape[2:]))] = 0
    return silent


def _assert_as_accurate_in_fp16(net, before, after, where):
    """One value that tips over a step or meets a pole can rule an error, so harm counts if most feeds show it."""

    def errors(offset, feeds):
        moved = [{n: v if v.dtype == bool else np.asarray(v + np.float32(offset)) for n, v in f.items()} for f in feeds]
        return [np.median(oracle.fp16_errors(before, model, moved), axis=0) for model in (before, after)]

    def is_worse(old, new):
        return (old < _MUCH_WORSE[1]) & (new > _MUCH_WORSE[0] * old) & (new > _MUCH_WORSE[1])

    for offset in (0, 100):
        if is_worse(*errors(offset, net.feeds()[:1])).any():
            old, new = errors(offset, [net.feeds()[0] for _ in range(9)])
            assert not is_worse(old, new).any(), f"in FP16, near {offset}, errors of {old} become {new} after {where}"


def _has_new_weights(before, after):
    """Whether a rewrite computed values, which it had to round, and did not only move them."""

    def values(model):
        arrays = [a.astype(np.float64).ravel() for a in oracle.stored(model).values() if a.dtype.kind not in "iub"]
        return np.abs(np.concatenate([[0, 1], *arrays]))

    return not np.isin(values(after), values(before)).all()


def trial(seed, applied=None, first=None):
    """Asserts all that must hold, and gives the model before and after; None if the seed makes no usable model.

    `applied` counts the rewrites of each pass.
    """
    rng = random.Random(seed)
    net, before = grow(rng, first)
    feeds = net.feeds()
    feeds += [_with_silence(net, feed) for feed in feeds]
    try:
        onnx.checker.check_model(before, full_check=True)
        references = oracle.run(before, feeds)
    except Exception:  # ONNX Runtime lacks some operators in some opsets, and its exceptions share no base
        return None
    if not all(value.size for outputs in references for value in outputs):
        return None
    share, target = rng.choice([0.25, 0.5, 1]), rng.choice(_TARGETS)
    passes = [name for name in oracle.ALL_PASSES if rng.random() < share] or ["pad-channels"]
    is_forced = seed % 4 == 0
    choose = choosers.by_force if is_forced else random_chooser(rng)
    settings = {"target": target}
    if target.endswith("dla"):
        settings["dla_limits"] = {key: value for key, value in _LOW_LIMITS.items() if rng.random() < 0.15}
    after, outcome = oracle.rewrite(before, *passes, choose=choose, **settings)
    if oracle.miscounts_padding(after):
        return None
    used = list(dict.fromkeys(step.pass_name for step in outcome.steps))
    if applied is not None:
        applied.update(used)
    where = f"{', '.join(used)} with {settings}"
    if is_forced:
        again = oracle.rewrite(after, *passes, **settings)[1].steps
        assert not again, f"a second run applies {again[0].pass_name} after {where}"
    keeps_layers = set(used).isdisjoint(_CHANGE_THE_LAYERS)
    tolerance = _COMPUTED_WEIGHTS[net.dtype] if _has_new_weights(before, after) else oracle.TOLERANCE
    oracle.assert_well_formed(before, after)
    assert bool(outcome.steps) == (after != before)
    for feed, expected, actual in zip(feeds, references, oracle.run(after, feeds), strict=True):
        error = oracle.difference(expected, actual)
        agrees = _agrees(before, feed, expected, actual, tolerance)
        if not agrees and net.dtype == FP32:
            agrees = _has_a_tie(before, feed, expected, error)
        elif not agrees:
            agrees = _is_exact_in_fp32(before, feeds, passes, outcome.steps, settings)
        assert agrees, f"off by {error:.3g} after {where}"
    if outcome.steps and net.dtype != BF16 and not any(each.required or each.neutral for each in outcome.traits):
        _assert_as_accurate_in_fp16(net, before, after, where)
    if keeps_layers and not oracle.nodes(before, "Shape"):  # a layer that only a Shape reads may rightly go
        for ops in (operators.WEIGHTED, ["DequantizeLinear"]):
            assert bool(oracle.nodes(after, *ops)) == bool(oracle.nodes(before, *ops)), f"layers are lost after {where}"
    return before, after


def parser_errors(pairs, folder):
    """For each seed whose original TensorRT parses: its error on the rewritten model, or None."""
    paths = [Path(folder) / f"{seed}-{side}.onnx" for seed in pairs for side in ("before", "after")]
    for path, model in zip(paths, (model for pair in pairs.values() for model in pair), strict=True):
        path.write_bytes(model.SerializeToString())
    summaries = parse_summary(paths) or []
    return {seed: b.error for seed, a, b in zip(pairs, summaries[::2], summaries[1::2], strict=False) if a.parses}


def _run(seeds, tally, applied):
    """The pairs of the seeds that pass and were rewritten."""
    changed = {}
    for seed in seeds:
        try:
            pair = trial(seed, applied)
        except Exception as error:
            tally["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            continue
        tally["unusable" if pair is None else "passed"] += 1
        if pair and pair[0] != pair[1]:
            changed[seed] = pair
    tally["rewritten"] += len(changed)
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--no-parser", action="store_true", help="do not give the results to TensorRT's parser")
    args = parser.parse_args()
    tally, applied, end = Counter(), Counter(), args.first + args.count
    for start in range(args.first, end, _BATCH):
        changed = _run(range(start, min(start + _BATCH, end)), tally, applied)
        with tempfile.TemporaryDirectory() as folder:
            errors = {} if args.no_parser else parser_errors(changed, folder)
        tally["parsed"] += len(errors)
        for seed in filter(errors.get, errors):
            tally["refused by the parser"] += 1
            print(f"seed {seed}: TensorRT: {errors[seed][:300]}", flush=True)
    print("graphs that each pass rewrote:", {name: applied[name] for name in oracle.ALL_PASSES})
    print(dict(tally), f"in {time.process_time():.0f} s of processor time, without the parser's")
    return int(tally["failed"] + tally["refused by the parser"] > 0)


if __name__ == "__main__":
    sys.exit(main())
