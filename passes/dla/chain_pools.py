"""Rewrites global pools, spatial reductions and large pools as chains of pools that the DLA takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rewriter.pass_api import (
    DLAS,
    Axis,
    Candidate,
    Context,
    Edit,
    Example,
    Graph,
    Node,
    Refused,
    Traits,
    arguments,
    operators,
)
from rewriter.pass_api.internal import Dim, NodePass, Offers, counted

from ..common.builds import copy_on, replacing
from ..common.marks import PLACED
from ..common.tensors import is_float

_POOLS = dict.fromkeys(operators.MEANS, "AveragePool") | dict.fromkeys(operators.MAXIMA, "MaxPool")
Chain = list[Axis]  # the windows of successive pools along one axis


class ChainPools(NodePass):
    """The DLA has no global average, no global maximum before TensorRT 10, and no window above 8. The pass takes
    GlobalAveragePool, GlobalMaxPool, ReduceMean and ReduceMax over the height and the width, and large pools, such as
    the 13x13 of YOLO's SPP. Where the windows do not divide a size, an average is padded and then corrected by a Mul.
    For Xavier it sets `count_include_pad` on averages that do not pad.

    Refusals:
        not-spatial: The reduction is not over the height or the width alone.
        unsupported-pool: No chain gives this pool, as for a large average with overlapping windows, a dilated pool, or
            a window that `ceil_mode` adds.
    """

    summary = "Rewrite global pooling, spatial reductions and large pools as chains of small pools, for the DLA"
    targets = DLAS
    traits = Traits(repairs=("dla-global-pool", "dla-pool"), marks=(PLACED,))
    ops = _POOLS
    example = Example(
        "float[1,16,56,56] x",
        before="y = GlobalAveragePool(x)",
        after="""a = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
                 y = AveragePool<kernel_shape=[7,7], strides=[7,7]>(a)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if graph.info(node.input(0)).rank != 4 or not is_float(graph, node.input(0)):
            return
        chains = (_pool if node.op in operators.POOLS else _reduction)(graph, node, context.target.dla_limits)
        # Xavier's DLA averages only with the padding counted, even where there is none.
        counts = context.target.name == "xavier-dla" and _POOLS[node.op] == "AveragePool"
        if chains:
            summary = f"{node.op} as {counted(max(1, *map(len, chains)), 'pool')}"
            yield Candidate([node], partial(_build, node, chains, False), summary)
            if counts:
                yield Candidate([node], partial(_build, node, chains, True), summary, {"padding": "counted"})
        elif counts and not node.attribute("count_include_pad") and _is_unpadded(graph, node):
            summary = "count the padding of an AveragePool that has none"
            build = replacing(node, copy_on, node.inputs[0], count_include_pad=1)
            yield Candidate([node], build, summary, {"padding": "counted"})


def _has_whole_windows(node: Node, axis: Axis, length: Dim) -> bool:
    """Whether `ceil_mode` adds no window. ONNX, ONNX Runtime and TensorRT disagree about some that it would add."""
    if not node.attribute("ceil_mode"):
        return True
    rest = (length + axis.begin + axis.end - axis.span) % axis.stride
    return axis.end < axis.span and (axis.stride == 1 or rest == 0)


def _is_unpadded(graph: Graph, node: Node) -> bool:
    lengths = (graph.info(node.inputs[0]).shape or ())[2:]
    axes = arguments.pool(graph, node)
    if axes is None or any(axis.begin or axis.end or axis.same for axis in axes):
        return False
    return all(_has_whole_windows(node, axis, length) for axis, length in zip(axes, lengths, strict=True))


def factors_of(size: int, most: int) -> list[int] | None:
    """Numbers of at most `most` whose product is `size`, largest first."""
    factors = []
    while size > 1:
        factor = next(n for n in range(min(most, size), 0, -1) if size % n == 0)
        if factor == 1:
            return None
        factors.append(factor)
        size //= factor
    return factors


def _whole(length: int, limits: Mapping[str, int]) -> Chain:
    """Pools that reduce an axis to 1. A length with a large prime factor is padded at its end."""
    most, chain = min(limits["pool_window"], max(limits["pool_stride"], 2)), []
    while (factors := factors_of(length, most)) is None:
        chain.append(Axis(most, most, end=-length % most))
        length = -(-length // most)
    return chain + [Axis(factor, factor) for factor in factors]


def _reduction(graph: Graph, node: Node, limits: Mapping[str, int]) -> list[Chain]:
    axes = set(arguments.axes(graph, node) or ())
    if not axes or not axes <= {2, 3}:
        raise Refused("not-spatial", "it does not reduce H or W alone")
    shape, chains = graph.info(node.inputs[0]).shape or (), []
    for axis in (2, 3):
        length = shape[axis] if axis in axes else 1
        if not isinstance(length, int) or length < 1:
            raise Refused("dynamic-shape", "the window would depend on a dynamic dimension; use --static")
        chains.append(_whole(length, limits))
    return chains


def _overlapping(axis: Axis, most: int) -> Chain:
    """A maximum of maxima: each further pool widens the window by its own size less one, and the last one strides."""
    count = -(-(axis.kernel - 1) // (most - 1))
    reaches = [(axis.kernel - 1) * i // count for i in range(count + 1)]
    begins = [axis.begin * reach // (axis.kernel - 1) for reach in reaches]
    ends = [-(-axis.end * reach // (axis.kernel - 1)) for reach in reaches]
    chain = [
        Axis(reaches[i + 1] - reaches[i] + 1, 1, 1, begins[i + 1] - begins[i], ends[i + 1] - ends[i])
        for i in range(count)
    ]
    return [*chain[:-1], replace(chain[-1], stride=axis.stride)]


def _pool(graph: Graph, node: Node, limits: Mapping[str, int]) -> list[Chain]:
    kernel, most = node.attribute("kernel_shape", [1]), limits["pool_window"]
    if max(kernel) <= most:
        return []
    lengths = (graph.info(node.inputs[0]).shape or ())[2:]
    axes = arguments.pool(graph, node)
    if axes is None or any(node.outputs[1:]) or any(a.same or a.dilation > 1 for a in axes):
        raise Refused("unsupported-pool", "it is dilated, gives indices, or pads by a dynamic amount")
    chains, average = [], node.op == "AveragePool"
    for axis, length in zip(axes, lengths, strict=True):
        padded = axis.begin or axis.end
        if not _has_whole_windows(node, axis, length) or (average and padded):
            raise Refused("unsupported-pool", "some of its windows reach beyond the input")
        if axis.kernel <= most:
            chains.append([axis])
        elif length == axis.kernel and not padded:
            chains.append(_whole(axis.kernel, limits))
        elif axis.stride == axis.kernel and not padded and (factors := factors_of(axis.kernel, most)):
            chains.append([Axis(factor, factor) for factor in factors])
        elif average or not isinstance(length, int) or max(axis.begin, axis.end) >= axis.kernel:
            raise Refused("unsupported-pool", f"a window of {axis.kernel} with stride {axis.stride} has no such chain")
        else:
            chains.append(_overlapping(axis, most))
            for step in chains[-1]:
                length = step.output(length)
                if isinstance(length, int) and length < 1:
                    raise Refused("unsupported-pool", "the input is smaller than the chain's windows")
    return chains


def _build(node: Node, chains: Sequence[Chain], counts_padding: bool, edit: Edit) -> None:
    op, result, scale = _POOLS[node.op], node.inputs[0], 1.0
    for axes in list(itertools.zip_longest(*chains, fillvalue=Axis())) or [(Axis(), Axis())]:
        is_padded = op == "AveragePool" and any(axis.end for axis in axes)
        if is_padded:  # the zeros that fill the last window are averaged in, and made up for at the end
            pairs = zip(axes, edit.sizes(result)[2:], strict=True)
            scale *= math.prod((n + axis.end) / n for axis, n in pairs if isinstance(n, int))
        result = edit.op(
            op,
            result,
            kernel_shape=[axis.kernel for axis in axes],
            strides=[axis.stride for axis in axes],
            pads=[axis.begin for axis in axes] + [axis.end for axis in axes],
            count_include_pad=1 if is_padded or counts_padding else None,
        )
    if scale != 1:
        result = edit.op("Mul", result, edit.literal(np.full((1, 1, 1, 1), scale), result))
    if not node.attribute("keepdims", 1):
        result = edit.with_axes("Squeeze", result, sorted(arguments.axes(edit, node) or ()))
    edit.replace(node.outputs[0], result)
