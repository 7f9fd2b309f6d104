"""Refuses a change that is exact in real arithmetic, but much less accurate in FP16 than the nodes that it replaces.

Both forms are run, as small as they can be made, on noise, on loud noise, and on noise with a large offset.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from rewriter.engine import ranges
from rewriter.engine.arithmetic import formula, rounds_otherwise
from rewriter.errors import InputError
from rewriter.graph.change import Change
from rewriter.graph.cutout import Cutout
from rewriter.graph.draft import Refused
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import real_inputs
from rewriter.graph.load import load
from rewriter.graph.model import Model
from rewriter.graph.ranges import FP16_LIMIT
from rewriter.graph.shrink import shrunk
from rewriter.graph.tensors import FLOATS, Info, numpy_type
from rewriter.runtime.half import Rehearsal
from rewriter.runtime.runner import RunError

CODE = "fp16-accuracy"
_HARMLESS = 2e-3  # the relative error of a few roundings
_SIZES = (1000.0, 100.0, 10.0)  # of an offset or of loud noise: the first that the original takes with room to spare
# For each model, the formulas that have passed: a transformer has the same norm and activation in every layer.
_PASSED: WeakKeyDictionary[Model, set[object]] = WeakKeyDictionary()


def _noise(inputs: Mapping[str, Info]) -> Feed:
    random, feed = np.random.default_rng(0), {}
    for name, info in inputs.items():
        if info.dtype in FLOATS:
            feed[name] = np.asarray(random.standard_normal(info.static, np.float32))
        else:
            feed[name] = np.asarray(random.integers(0, 2, info.static), numpy_type(info.dtype))
    return feed


def _shifted(noise: Feed, offset: float = 0.0, scale: float = 1.0) -> Feed:
    return {name: np.asarray(v * scale + offset, v.dtype) if v.dtype.kind == "f" else v for name, v in noise.items()}


def _harm(rehearsal: Rehearsal, noise: Feed, is_faint: bool) -> Refused | None:
    code = ranges.CODE if is_faint else CODE
    how = "some of its new filters would underflow in FP16" if is_faint else "it would be less accurate in FP16"
    if found := rehearsal.harm(noise, is_faint):
        return Refused(code, f"{how}: {found}")
    for is_offset in (False, True):
        for size in _SIZES:
            feed = _shifted(noise, offset=size) if is_offset else _shifted(noise, scale=size)
            found = rehearsal.harm(feed, is_faint and not is_offset)
            if rehearsal.peak > FP16_LIMIT / 4:
                continue
            if found:
                return Refused(code, f"{how}: on inputs {'near' if is_offset else 'of the size'} {size:g}, {found}")
            break
    return None


def _rehearse(cutout: Cutout, samples: Mapping[str, Info], is_faint: bool) -> None:
    for sides in shrunk(cutout, samples):
        with np.errstate(all="ignore"), ExitStack() as cleanup, suppress(RunError):
            before, after = map(load, sides)
            noise = _noise(real_inputs(before))
            rehearsal = Rehearsal(before, after, cleanup, _HARMLESS)
            refusal = _harm(rehearsal, noise, is_faint)
            if refusal is None:
                return
            if rehearsal.is_same_function(noise):
                raise refusal


def require_accuracy(change: Change, precision: str) -> None:
    """An INT8 engine runs some layers in FP16 too. A change that computes something else is left to verification."""
    if change.traits.neutral:  # the engine holds the same nodes either way
        return
    types = {change.scope.info(name).dtype for name in change.replaced}
    if precision == "tf32" and types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16)):
        return
    cutout = Cutout(change)
    samples = cutout.completed(cutout.samples, 0)
    if not all(info.dtype and info.size for info in samples.values()) or not rounds_otherwise(cutout):
        return
    passed = _PASSED.setdefault(change.scope.model, set())
    respelled = formula(cutout) if change.traits.tidies or change.traits.prevents_overflow else None
    if respelled is None or respelled not in passed:
        with suppress(InputError):  # a broken change is for `validate` to name
            _rehearse(cutout, samples, ranges.has_faint_filters(change))
        passed.add(respelled)
