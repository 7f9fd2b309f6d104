"""Rewrites the pools and convolutions whose attributes TensorRT's parser refuses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rewriter.pass_api import Candidate, Context, Convolution, Edit, Example, Graph, Node, Refused, operators
from rewriter.pass_api.internal import NodePass, Offers

from ..common.releases import PARSED, REQUIRED, UNLESS_PARSED, is_older
from ..common.tensors import is_read

_TOO_LARGE = {1: 100_000, 2: 100_000, 3: 31_622_777}  # elements of a window, by its rank
_SKIPS_EMPTY_OUTPUTS = (10, 0)  # older parsers were not tried
_ALONG_AXES = ("kernel_shape", "strides", "dilations")
_Window = dict[str, Any]  # the attributes of one pool


class RepairPools(NodePass):
    """TensorRT refuses a window of 100,000 elements or more (in 3D, 31,622,777). Such a pool becomes a global pool, or
    one pool for each axis. It also refuses a MaxPool with an output for indices, which is dropped if nothing reads it.

    Refusals:
        unsupported-pool: No chain of smaller pools has that window at that stride.
    """

    summary = "Split a pool whose window is too large for TensorRT, and drop a MaxPool's unused indices"
    traits = REQUIRED
    traits_by_kind = UNLESS_PARSED
    ops = operators.POOLS
    example = Example(
        "float[1,1,400,800] x",
        before="y = MaxPool<kernel_shape=[400,400], strides=[400,400]>(x)",
        after="""a = MaxPool<kernel_shape=[400,1], strides=[400,1]>(x)
                 y = MaxPool<kernel_shape=[1,400], strides=[1,400]>(a)""",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        indices, kernel = "".join(node.outputs[1:]), node.attribute("kernel_shape", ())
        if indices and is_read(graph, indices):
            return
        if len(node.outputs) > 1:
            kind = "" if indices or is_older(context.target, _SKIPS_EMPTY_OUTPUTS) else PARSED
            yield Candidate(
                [node], partial(_build, node, [_window(node)]), "drop the MaxPool's unused indices", kind=kind
            )
        elif len(kernel) in _TOO_LARGE and math.prod(kernel) >= _TOO_LARGE[len(kernel)]:
            yield _smaller(graph, node, kernel)


def _window(node: Node) -> _Window:
    names = (*_ALONG_AXES, "pads", "auto_pad", "ceil_mode", "count_include_pad", "p")
    return {name: node.attribute(name) for name in names}


def _is_plain(window: _Window) -> bool:
    """Whether it has no padding and no dilation."""
    is_padded = any(window["pads"] or ()) or window["auto_pad"] not in (None, "NOTSET", "VALID")
    return not is_padded and max(window["dilations"] or [1]) == 1


def _smaller(graph: Graph, node: Node, kernel: Sequence[int]) -> Candidate:
    window, size = _window(node), "x".join(map(str, kernel))
    if _is_plain(window) and (graph.info(node.input(0)).shape or ())[2:] == tuple(kernel):
        return Candidate([node], partial(_build_global, node), f"{node.op} over all {size} positions as a global pool")
    chain = []
    for axis, length in enumerate(kernel):
        along = _along(window, axis)
        steps = [along] if length < _TOO_LARGE[len(kernel)] else _in_two_steps(along, axis)
        if steps is None:
            raise Refused("unsupported-pool", f"no chain of smaller pools has a window of {size} at this stride")
        chain += steps
    chain = [step for step in chain if math.prod(step["kernel_shape"]) > 1 or max(step["strides"] or [1]) > 1]
    return Candidate([node], partial(_build, node, chain), f"{node.op} of {size} as {len(chain)} smaller pools")


def _along(window: _Window, axis: int) -> _Window:
    """The pool along one axis. A maximum, a mean and a norm can each be taken one axis at a time."""
    rank, result = len(window["kernel_shape"]), dict(window)
    for name in _ALONG_AXES:
        if window[name]:
            result[name] = [value if i == axis else 1 for i, value in enumerate(window[name])]
    if window["pads"]:
        result["pads"] = [value if i % rank == axis else 0 for i, value in enumerate(window["pads"])]
    return result


def _in_two_steps(window: _Window, axis: int) -> list[_Window] | None:
    """First blocks that divide both the window and the stride, then a window of such blocks."""
    if not _is_plain(window) or window["ceil_mode"] or not window["strides"]:
        return None
    kernel, strides = window["kernel_shape"], window["strides"]
    limit, common = _TOO_LARGE[len(kernel)], math.gcd(kernel[axis], strides[axis])
    blocks = (size for size in range(kernel[axis] // limit + 1, min(common + 1, limit)) if common % size == 0)
    block = next(blocks, None)
    if block is None:
        return None
    first = [block if i == axis else 1 for i in range(len(kernel))]
    rest = {
        "kernel_shape": [size // part for size, part in zip(kernel, first, strict=True)],
        "strides": [size // part for size, part in zip(strides, first, strict=True)],
    }
    return [window | {"kernel_shape": first, "strides": first}, window | rest]


def _build(node: Node, chain: Sequence[_Window], edit: Edit) -> None:
    data = node.inputs[0]
    for window in chain:
        data = edit.op(node.op, data, **window)
    edit.replace(node.outputs[0], data)


def _build_global(node: Node, edit: Edit) -> None:
    edit.replace(node.outputs[0], edit.op(f"Global{node.op}", node.inputs[0], p=node.attribute("p")))


class StateDeconvPads(NodePass):
    """The pads are worked out from the length of the input. A node on whose padding TensorRT and ONNX Runtime disagree
    is left.
    """

    summary = "Give a 1D ConvTranspose its pads in place of an output_shape, which TensorRT's parser misreads"
    traits = REQUIRED
    ops = ("ConvTranspose",)
    example = Example(
        "float[1,8,10] x",
        before="y = ConvTranspose<strides=[2], output_shape=[20]>(x, float[8,4,4])",
        after="y = ConvTranspose<pads=[1,1], strides=[2]>(x, float[8,4,4])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        conv = graph.convolution(node) if node.attribute("output_shape") else None
        if conv and len(conv.axes) == 1 and node.attribute("auto_pad", "NOTSET") == "NOTSET":
            yield Candidate([node], partial(_build_pads, node, conv), f"state the pads of {conv}")


def _build_pads(node: Node, conv: Convolution, edit: Edit) -> None:
    edit.replace(node.outputs[0], edit.clone(node, node.inputs, **conv.attributes())[0])
