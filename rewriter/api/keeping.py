"""Follows the nodes that --keep-fp32 names through the rewrites."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from rewriter.engine.site import Chooser, Decision, Site
from rewriter.errors import InputError
from rewriter.graph.change import Change
from rewriter.graph.model import Model
from rewriter.graph.node import Node, form_of, id_of

CODE = "kept-in-fp32"


def _nodes(model: Model) -> Iterator[Node]:
    return (node for scope in model.scopes() for node in scope.members if node.op != "Constant")


def _matches(pattern: str, node: Node) -> bool:
    """A name with brackets is also a pattern for itself."""
    return any(text == pattern or fnmatchcase(text, pattern) for text in (node.name, form_of(node).op_type))


class Keeping:
    """A pattern names nodes of the user's model, or of the rewritten one."""

    def __init__(self, patterns: Sequence[str], model: Model) -> None:
        self._patterns, self._model = patterns, model
        self._unmatched = [
            pattern for pattern in patterns if not any(_matches(pattern, node) for node in _nodes(model))
        ]
        self._ids = {id_of(node) for node in _nodes(model) if self.names(node)}

    def names(self, node: Node) -> bool:
        return any(_matches(pattern, node) for pattern in self._patterns)

    def _dissolves_one(self, change: Change) -> bool:
        copied = set(change.copies.values())
        return any(id_of(node) in self._ids and node not in copied for node in change.removed)

    def _follow(self, change: Change) -> None:
        takes_over = self._dissolves_one(change) and not change.prunes
        for node in change.added:
            original = change.copies.get(node)
            if takes_over or (original is not None and id_of(original) in self._ids):
                self._ids.add(id_of(node))

    def watching(self, choose: Chooser, is_replay: bool) -> Chooser:
        """No rewrite for speed merges such a node with others. What must replace one is kept in its turn."""

        def chosen(site: Site) -> Decision | None:
            decision = choose(site)
            if decision and (change := decision.change):
                is_optional = not (is_replay or change.traits.required or change.traits.tidies)
                if is_optional and self._dissolves_one(change):
                    return Decision(CODE, "it would dissolve a node that --keep-fp32 names", decision.candidate)
                self._follow(change)
            elif decision and decision.hope:
                return replace(decision, hope=replace(decision.hope, bars=(*decision.hope.bars, self._dissolves_one)))
            return decision

        return chosen

    def require_matches(self) -> None:
        """Call it after the rewriting."""
        for pattern in self._unmatched:
            if not any(_matches(pattern, node) for node in _nodes(self._model)):
                known = {text for node in _nodes(self._model) for text in (node.name, node.op)}
                nearest = "".join(f"; did you mean '{each}'?" for each in difflib.get_close_matches(pattern, known, 1))
                raise InputError(f"--keep-fp32 '{pattern}' matches no node's whole name, and no operator{nearest}")

    def test(self) -> Callable[[Node], bool]:
        """Tells the kept nodes in a copy of the rewritten model."""
        results = {name for node in _nodes(self._model) if id_of(node) in self._ids for name in node.outputs if name}
        return lambda node: self.names(node) or not results.isdisjoint(node.outputs)
