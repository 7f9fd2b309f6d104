"""Tensors that are never made, because another tensor holds their channels; and convolutions that read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewriter.pass_api import Convolution, Edit, Node, value_of
from rewriter.pass_api.internal import Array, round_up


@dataclass(frozen=True, eq=False)
class View:
    """Channel `i` is channel `positions[i]` of `tensor`. Channel `j` of `tensor` equals its channel `firsts[j]`.

    Padding repeats a real channel, so no operator makes it Inf or NaN where the real channels are finite.
    """

    tensor: str
    positions: Array
    firsts: Array

    @staticmethod
    def holding(tensor: str, order: Array) -> View:
        """Of a tensor whose channel `j` is the view's channel `order[j]`."""
        positions = np.unique(order, return_index=True)[1]
        return View(tensor, positions, positions[order])

    @property
    def width(self) -> int:
        return len(self.firsts)

    @property
    def has_repeats(self) -> bool:
        return len(set(self.positions.tolist())) < len(self.positions)

    def picked(self, channels: Array) -> View:
        return View(self.tensor, self.positions[channels], self.firsts)

    def order(self) -> Array | None:
        """The inverse of `holding`; None if the tensor has other channels too, or too few."""
        channels = np.full(self.width, -1)
        channels[self.positions] = np.arange(len(self.positions))
        order = channels[self.firsts]
        return None if self.has_repeats or order.min() < 0 else order

    def holds(self, order: Array) -> bool:
        return np.array_equal(self.positions[order], self.firsts)


def padded(channels: int, multiple: int) -> Array:
    """The channels in their own order, with the last repeated up to a multiple."""
    return np.minimum(np.arange(round_up(channels, multiple)), channels - 1)


def concatenated(edit: Edit, views: Sequence[View], concat: Node) -> View:
    """The views end to end. Each tensor goes in once, whole."""
    offsets: dict[str, int] = {}
    firsts: list[Array] = []
    for view in views:
        if view.tensor not in offsets:
            offsets[view.tensor] = sum(map(len, firsts))
            firsts.append(view.firsts + offsets[view.tensor])
    if len(offsets) == 1:
        tensor = views[0].tensor
    elif tuple(offsets) == concat.inputs:
        tensor = concat.outputs[0]
    else:
        tensor = edit.clone(concat, list(offsets))[0]
    positions = [view.positions + offsets[view.tensor] for view in views]
    return View(tensor, np.concatenate(positions), np.concatenate(firsts))


def copied(edit: Edit, view: View, order: Array) -> str:
    """A tensor with the channels `order`, made by a pointwise convolution of zeros and ones."""
    kernel = [1] * (len(edit.sizes(view.tensor)) - 2)
    matrix = np.zeros((len(order), view.width), bool)
    matrix[np.arange(len(order)), view.positions[order]] = True
    weights = edit.literal(matrix.reshape(*matrix.shape, *kernel), view.tensor)
    return edit.op("Conv", view.tensor, weights, kernel_shape=kernel)


def _groups_left(conv: Convolution, view: View, order: Array) -> int:
    """The most groups in which every output still finds its inputs."""
    sources = view.positions.reshape(conv.groups, -1)
    old_groups = order // (conv.outputs // conv.groups)
    most = math.gcd(conv.groups, view.width, len(order))
    for groups in range(most, 1, -1):
        if most % groups == 0:
            new_groups = np.arange(len(order)) // (len(order) // groups)
            if np.all(sources[old_groups] // (view.width // groups) == new_groups[:, None]):
                return groups
    return 1


def _swapped(weights: Array, groups: int) -> Array:
    """Between the layouts of a Conv's and a ConvTranspose's weights."""
    blocks = weights.reshape(groups, weights.shape[0] // groups, *weights.shape[1:]).swapaxes(1, 2)
    return blocks.reshape(groups * weights.shape[1], *blocks.shape[2:])


def scattered(weights: Array, conv: Convolution, view: View, order: Array, groups: int = 1) -> Array:
    """The weights that read `view.tensor` and make the channels `order`."""
    width = view.width // groups
    if not weights.itemsize:  # a sketch asks only for the shape
        channels = (view.width, len(order) // groups) if conv.transposed else (len(order), width)
        return np.empty((*channels, *conv.kernel), weights.dtype)
    if conv.transposed:
        weights = _swapped(weights, conv.groups)
    columns = view.positions.reshape(conv.groups, -1)[order // (conv.outputs // conv.groups)] % width
    rows = np.arange(len(order))[:, None]
    result = np.zeros((len(order), width, *conv.kernel), weights.dtype)
    if view.has_repeats:
        sums = result.astype(np.float64)
        np.add.at(sums, (rows, columns), weights[order].astype(np.float64))
        result = sums.astype(weights.dtype)
    else:
        result[rows, columns] = weights[order]
    return _swapped(result, groups) if conv.transposed else result


def convolved(edit: Edit, node: Node, conv: Convolution, view: View, order: Array) -> str:
    """A convolution of a view, which makes the channels `order`."""
    groups = _groups_left(conv, view, order)
    rearrange = partial(scattered, conv=conv, view=view, order=order, groups=groups)
    keeps_outputs = np.array_equal(order, np.arange(conv.outputs))
    inputs = [view.tensor, *node.inputs[1:]]
    if view.has_repeats:
        inputs[1] = edit.store(rearrange(value_of(edit, node.inputs[1])), node.inputs[1])
    elif not keeps_outputs or not view.holds(np.arange(conv.inputs)):
        inputs[1] = edit.weight(node.inputs[1], rearrange)
    if node.input(2) and not keeps_outputs:
        inputs[2] = edit.weight(node.inputs[2], lambda bias: bias[order])
    if tuple(inputs) == node.inputs and groups == conv.groups:
        return node.outputs[0]
    return edit.clone(node, inputs, group=groups)[0]
