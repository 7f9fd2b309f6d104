"""Writes one region anew, without its selections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rewriter.pass_api import Edit, Node, Refused
from rewriter.pass_api.internal import Array

from ...common.tensors import has_quantizer
from .families import Analysis, Family
from .lanes import Bypass, carried
from .views import View, concatenated, convolved, copied, padded


@dataclass(frozen=True)
class Form:
    """One way to write a region.

    Attributes:
        nodes: those to write, in topological order.
        families: those whose channels may move.
        divided: the tensors whose selections are made by the convolutions behind them.
        bypasses: by Concat, the branches that carry its other input.
        slack: how many times the channels that it needs a Concat may take in, before a convolution picks them out.
    """

    nodes: Sequence[Node]
    families: Set[Family]
    divided: Set[str]
    bypasses: Mapping[Node, Bypass]
    slack: int
    multiple: int


def build(analysis: Analysis, form: Form, edit: Edit) -> None:
    _Writer(analysis, form, edit).write()


class _Writer:
    def __init__(self, analysis: Analysis, form: Form, edit: Edit) -> None:
        self.analysis, self.form, self.edit = analysis, form, edit
        self.views: dict[str, View] = {}
        self.orders: dict[Family, Array] = {}

    def write(self) -> None:
        analysis, form = self.analysis, self.form
        deferred = {node for bypass in form.bypasses.values() for node in bypass.branch}
        for root in form.divided:
            deferred.update(analysis.families[root].heads, analysis.families[root].nodes)
        for node in form.nodes:
            if node in deferred:
                continue
            if node in analysis.selections:
                self._select(node)
            elif node in analysis.concats:
                self._settle(node.outputs[0], self._concat(node))
            else:
                order = self._order(analysis.families[node.outputs[0]])
                self._note(node.outputs[0], self._layer(node, order, {}), order)

    def _view(self, name: str) -> View:
        return self.views.get(name) or View.holding(name, np.arange(self.analysis.families[name].channels))

    def _tensor(self, name: str) -> str:
        return self.views[name].tensor if name in self.views else name

    def _note(self, name: str, tensor: str, order: Array) -> None:
        self.views[name] = View.holding(tensor, order)
        if self.analysis.families[name] not in self.form.families and tensor != name:
            self.edit.replace(name, tensor)

    def _order(self, family: Family, offered: View | None = None) -> Array:
        """The order of a family's channels. It takes that of a selection if it can, as convolutions can make any."""
        if family not in self.form.families:
            return np.arange(family.channels)
        if family not in self.orders:
            views = [offered] if offered else []
            picks = [self.analysis.picks[name] for name in family.tensors if name in self.analysis.picks]
            views += [self.views[pick.root].picked(pick.channels) for pick in picks if pick.root in self.views]
            orders = [order for view in views if (order := view.order()) is not None]
            multiple = self.form.multiple if self.analysis.is_paddable(family) else 1
            self.orders[family] = orders[0] if orders else padded(family.channels, multiple)
        return self.orders[family]

    def _layer(self, node: Node, order: Array, local: Mapping[str, str]) -> str:
        """A convolution or a channelwise operator that makes the channels `order`. `local` overrides its inputs."""
        if conv := self.analysis.mixers.get(node):
            return convolved(self.edit, node, conv, self._view(node.inputs[0]), order)
        step = self.analysis.channelwise[node]
        return step.emit(self.edit, order, lambda name: local.get(name) or self._tensor(name), self._tensor)

    def _select(self, node: Node) -> None:
        analysis = self.analysis
        for name in analysis.results(node):
            pick = analysis.picks[name]
            if name not in analysis.leaves[pick.root]:
                continue
            if pick.root not in self.form.divided:
                self._settle(name, self._view(pick.root).picked(pick.channels))
                continue
            order, family = self._order(analysis.families[name]), analysis.families[pick.root]
            made: dict[str, str] = {}
            for layer in sorted([*family.heads, *family.nodes], key=analysis.places.__getitem__):
                made[layer.outputs[0]] = self._layer(layer, pick.channels[order], made)
            self._note(name, made[pick.root], order)

    def _settle(self, name: str, view: View) -> None:
        """Hand a view to a family, in the family's order if operators have to work on it."""
        family = self.analysis.families[name]
        if family in self.form.families and not family.nodes:
            self.views[name] = view
            return
        order = self._order(family, view)
        self._note(name, view.tensor if view.holds(order) else self._copy(view, order), order)

    def _copy(self, view: View, order: Array) -> str:
        self._refuse_if_quantized()
        return copied(self.edit, view, order)

    def _refuse_if_quantized(self) -> None:
        if self._is_quantized:
            raise Refused("quantization-would-change", "it would take a further convolution, which has no scales")

    @cached_property
    def _is_quantized(self) -> bool:
        graph = self.analysis.graph
        for node in self.form.nodes:
            makers = [graph.definition(name) for name in node.inputs if name]
            readers = [reader for name in self.analysis.results(node) for reader in graph.consumers(name)]
            if has_quantizer([*makers, *readers]):
                return True
        return False

    def _concat(self, node: Node) -> View:
        bypass = self.form.bypasses.get(node)
        if bypass is None:
            return concatenated(self.edit, self._trimmed([self._view(name) for name in node.inputs]), node)
        self._refuse_if_quantized()
        kept = self._view(bypass.kept)
        start = concatenated(self.edit, [self._view(bypass.branch[0].inputs[0]), kept], node)
        lanes = len(kept.positions)
        result = carried(self.edit, bypass, start, lanes, self.form.multiple)
        return replace(result, positions=np.roll(result.positions, lanes)) if node.inputs[0] == bypass.kept else result

    def _trimmed(self, views: list[View]) -> list[View]:
        """The views, on narrower tensors where theirs hold too many channels that none of them needs."""
        for tensor, view in {view.tensor: view for view in views}.items():
            used = np.unique(np.concatenate([each.positions for each in views if each.tensor == tensor]))
            if len(np.unique(view.firsts)) > self.form.slack * len(used):
                order = padded(len(used), self.form.multiple)
                narrow = View.holding(self._copy(replace(view, positions=used), order), order)
                views = [
                    narrow.picked(np.searchsorted(used, each.positions)) if each.tensor == tensor else each
                    for each in views
                ]
        return views
