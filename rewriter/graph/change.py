"""A finished rewrite, as one read-only value."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import FunctionProto

from rewriter.graph.model import Scope
from rewriter.graph.node import Node, reads_of
from rewriter.graph.tensors import Array, Info
from rewriter.graph.traits import Traits
from rewriter.graph.view import Overlay


@dataclass(frozen=True, eq=False)
class Change(Overlay):
    """What a rewrite removes from `scope`, adds to it and relies on. It reads like the scope with the change made.

    Attributes:
        removed: the nodes that go, in no order.
        added: the nodes that come, in topological order.
        relied_on: the nodes that the candidate lists and that stay.
        replaced: the tensors that keep their names and get a new producer, or become constants.
        dropped: the initializers that go though no removed node read them.
        constants: the constants that it adds.
        computed: the names of those whose values the pass computed, and did not only move.
        copies: for each added node that is a copy, its original.
        imports: the version of each custom domain that it uses.
        references: functions that say what its custom operators compute.
        stores: the names of its constants by their source, so that later changes can share them.
        is_sketch: whether some constants have only their shapes. A sketch can be judged, but not applied.
    """

    scope: Scope
    traits: Traits
    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    relied_on: tuple[Node, ...]
    replaced: tuple[str, ...]
    dropped: tuple[str, ...]
    constants: Mapping[str, Array]
    computed: tuple[str, ...]
    infos: Mapping[str, Info]
    samples: Mapping[str, Info]
    made: Mapping[str, Node]
    copies: Mapping[Node, Node]
    imports: Mapping[str, int]
    references: tuple[FunctionProto, ...]
    stores: Mapping[object, list[str]]
    place: int
    is_sketch: bool

    @functools.cached_property
    def gone(self) -> frozenset[Node]:
        """`removed`, for looking up."""
        return frozenset(self.removed)

    @functools.cached_property
    def prunes(self) -> bool:
        """Whether it tidies without a new operator. Such a change may cover a whole scope, in many separate places."""
        kept = (node in self.copies and self.copies[node].op == node.op for node in self.added if node.op != "Identity")
        return self.traits.tidies and all(kept)

    @functools.cached_property
    def _new_readers(self) -> Mapping[str, list[Node]]:
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.added:
            for name in dict.fromkeys(reads_of(node)):
                readers[name].append(node)
        return readers

    def consumers(self, name: str) -> list[Node]:
        """The nodes that read a tensor once the change is made."""
        staying = [node for node in self.scope.consumers(name) if node not in self.gone]
        return staying + self._new_readers.get(name, [])

    def is_output(self, name: str) -> bool:
        return self.scope.is_output(name)
