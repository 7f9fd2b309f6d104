"""Finds the tensors that FP16 cannot hold on given data, and makes up the pictures that an image model must survive."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

import numpy as np
from onnx import TensorProto

from rewriter.convert.flow import SHAPE_READERS, Flow, Step, Tensor
from rewriter.convert.front_ends import BRIGHTEST_PIXEL, images
from rewriter.convert.magnitudes import SMALLEST
from rewriter.graph.feeds import Feed
from rewriter.graph.ranges import FP16_LIMIT
from rewriter.graph.tensors import Array, Shape
from rewriter.runtime.runner import RunError, Runner, quiet
from rewriter.verify.pair import peak_nodes, peak_of

_LARGE = FP16_LIMIT / 4  # leaves room for other data


def peaks_on(flow: Flow, feeds: Sequence[Feed]) -> dict[Tensor, float]:
    """The largest finite magnitude that each FP32 tensor of the main graph reaches in the FP32 model."""
    if not feeds:
        return {}
    tensors = [
        tensor
        for tensor in flow.tensors.values()
        if tensor.scope is flow.model.graph and tensor.dtype == TensorProto.FLOAT and tensor.stored is None
    ]
    peaks = dict.fromkeys(tensors, 0.0)
    with quiet(), ExitStack() as cleanup, suppress(RunError):
        run = Runner(flow.model, cleanup, extra=peak_nodes([tensor.name for tensor in tensors]))
        for outputs in map(run, feeds):
            for tensor in tensors:
                if math.isfinite(peak := peak_of(outputs, tensor.name)):
                    peaks[tensor] = max(peaks[tensor], peak)
    return peaks


def _touching(tensors: Sequence[Tensor]) -> list[Step]:
    steps = [step for tensor in tensors for step in (tensor.maker, *tensor.readers)]
    return [step for step in steps if step and step.op not in SHAPE_READERS]


def too_large(peaks: dict[Tensor, float]) -> list[Step]:
    return _touching([tensor for tensor, peak in peaks.items() if peak > _LARGE])


def too_small(peaks: dict[Tensor, float]) -> list[Step]:
    return _touching([tensor for tensor, peak in peaks.items() if 0 < peak < SMALLEST])


def _pictures(shape: Shape) -> Iterator[Array]:
    """White, and black and white patches of several sizes."""
    yield np.ones(shape)
    random = np.random.default_rng(0)
    for side in (1, 8):
        steps = [side if size > 4 else 1 for size in shape]
        patches = random.integers(0, 2, [-(-size // step) for size, step in zip(shape, steps, strict=True)])
        yield patches[np.ix_(*(np.arange(size) // step for size, step in zip(shape, steps, strict=True)))]


def bright_feeds(flow: Flow, like: Feed) -> list[Feed]:
    """The feed with pictures from 0 to 255 in each input that has the shape of one."""
    names = [each.name for each in images(flow)]
    return [
        like
        | {
            name: (picture * BRIGHTEST_PIXEL).astype(like[name].dtype)
            for name, picture in zip(names, pictures, strict=True)
        }
        for pictures in zip(*(_pictures(like[name].shape) for name in names), strict=True)
    ]
