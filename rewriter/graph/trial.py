"""Ways to make changes on trial, so that the model ends as it began."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from onnx import GraphProto

from rewriter.graph.change import Change
from rewriter.graph.commit import commit
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, in_order, place_of


class _FurtherNames(set[str]):
    """New names, which read as if they had been added to the `taken` ones."""

    def __init__(self, taken: set[str]) -> None:
        super().__init__()
        self._taken = taken

    def __contains__(self, name: object) -> bool:
        return name in self._taken or super().__contains__(name)


def _inside(whole: Scope, source: Scope, nodes: Iterable[Node], outputs: Iterable[str]) -> Scope:
    """A subgraph of `whole` that no node holds, with nodes of `source`. Changing it leaves both as they are."""
    model = copy.copy(source.model)
    model.names, model.other_samples = _FurtherNames(model.names), {}
    model.imports, model.references = dict(model.imports), dict(model.references)
    scope = Scope(model, GraphProto(), None, whole.path)
    scope.parent, scope.opset, scope.outputs = whole, whole.opset, tuple(outputs)
    scope.output_set = frozenset(scope.outputs)
    for node in nodes:
        scope.add(node)
    for name in scope.producers:
        scope.infos[name], scope.samples[name] = source.info(name), source.sample_info(name)
    return scope


@dataclass(frozen=True)
class Excerpt:
    """A few nodes of the scope `whole`, with `changes` made. Passes read `scope` as if it were a subgraph of that one.

    Its cost does not depend on the size of the model. None of the nodes may have subgraphs.
    """

    whole: Scope
    originals: Mapping[Node, None]
    scope: Scope
    changes: tuple[Change, ...] = ()

    @staticmethod
    def of(whole: Scope, nodes: Iterable[Node]) -> Excerpt:
        originals = dict.fromkeys(nodes)

        def is_seen_outside(name: str) -> bool:
            return whole.is_output(name) or any(reader not in originals for reader in whole.readers.get(name, ()))

        outputs = [name for node in originals for name in node.outputs if name and is_seen_outside(name)]
        return Excerpt(whole, originals, _inside(whole, whole, originals, outputs))

    def after(self, change: Change, maker: str) -> Excerpt:
        """The excerpt with a change made: one of its own or, at first, one of `whole` that removes only its nodes."""
        scope = _inside(self.whole, self.scope, self.scope.members, self.scope.outputs)
        for name, array in self.scope.initializers.items():
            scope.initializers[name] = array
            scope.infos[name] = scope.samples[name] = self.scope.info(name)
        commit(replace(change, scope=scope), maker)
        return replace(self, scope=scope, changes=(*self.changes, change))

    def new_nodes(self) -> list[Node]:
        return [node for node in self.scope.members if node not in self.originals]

    def ending_with(self, last: Change) -> Change:
        """All that was made, and then `last`, as one change of the whole scope. It is for judging only."""
        changes = [*self.changes, last]
        staying = dict.fromkeys(node for node in self.scope.members if node not in last.gone)
        removed = tuple(node for node in self.originals if node not in staying)
        added = [node for node in (*staying, *last.added) if node not in self.originals]
        made = {name: node for node in added for name in node.outputs if name}
        read = {name for node in added for name in node.inputs}
        return replace(
            last,
            scope=self.whole,
            removed=removed,
            added=tuple(in_order(sorted(added, key=place_of), made)),
            relied_on=(),
            replaced=tuple(name for name in made if name in self.whole.producers),
            constants={name: array for each in changes for name, array in each.constants.items() if name in read},
            computed=(),
            infos={name: info for each in changes for name, info in each.infos.items()},
            samples={name: info for each in changes for name, info in each.samples.items()},
            made=made,
            copies={},
        )


def _copied(value: Any) -> Any:
    """Of a table also the tables in it, but not the nodes and the tensors."""
    if not isinstance(value, dict):
        return copy.copy(value) if isinstance(value, set | list) else value
    result = copy.copy(value)
    result.update((key, _copied(inner)) for key, inner in value.items())
    return result


@contextmanager
def undone(model: Model) -> Iterator[None]:
    """Take back all changes to a model at the end. None of them may add or remove a node with subgraphs."""
    states = [(each, {key: _copied(value) for key, value in vars(each).items()}) for each in model.scopes()]
    names, imports, references = set(model.names), dict(model.imports), dict(model.references)
    other_samples = {words: _copied(each) for words, each in model.other_samples.items()}
    try:
        yield
    finally:
        for scope, state in states:
            vars(scope).update(state)
        model.names, model.imports, model.references, model.other_samples = names, imports, references, other_samples
        model.revision += 1
