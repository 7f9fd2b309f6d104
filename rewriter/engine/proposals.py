"""Asks passes for their candidates, and keeps the answers for as long as they hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rewriter.engine.site import Site, blame
from rewriter.graph.model import Scope
from rewriter.graph.node import Node
from rewriter.pass_api.contract import Candidate, Context, Pass, Refusal
from rewriter.pass_api.graph import Graph


@dataclass
class Proposal:
    """What one pass says of one scope. `has_late` tells that some candidates wait for the next round."""

    sites: list[Site] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    has_late: bool = False


def propose(name: str, rewrite: Pass, number: int, scope: Scope, context: Context) -> Proposal:
    graph, proposal = Graph(scope), Proposal()
    by_anchor: dict[Node, list[Candidate]] = defaultdict(list)
    with blame(name):
        for found in rewrite.propose(graph, context):
            if isinstance(found, Refusal):
                proposal.refusals.append(found)
            elif any(type(x) not in (int, str) for pair in found.params.items() for x in pair):
                raise TypeError("a candidate's params must be plain integers or strings, as plans store them")
            elif found.late and not number:
                proposal.has_late = True
            else:
                by_anchor[found.nodes[0]].append(found)
    proposal.sites = [
        Site(name, rewrite, number, graph, candidates, context.target) for candidates in by_anchor.values()
    ]
    return proposal


class Proposals:
    """A pass that was asked as a rival is not asked again for its own turn, unless the model has changed since."""

    def __init__(self, passes: Mapping[str, Pass], context: Context) -> None:
        self._passes, self._context = passes, context
        self._kept: dict[tuple[str, int, Scope], Proposal] = {}

    def peek(self, name: str, number: int, scope: Scope) -> Proposal:
        key = name, number, scope
        if key not in self._kept:
            self._kept[key] = propose(name, self._passes[name], number, scope, self._context)
        return self._kept[key]

    def take(self, name: str, number: int, scope: Scope) -> Proposal:
        """For the pass's own turn, after which nobody asks for it in this round."""
        proposal = self.peek(name, number, scope)
        del self._kept[name, number, scope]
        for site in proposal.sites:
            site.refusal = None
        return proposal

    def forget(self) -> None:
        self._kept.clear()


class Rivals:
    """The sites of some passes, which are asked once for a sweep, and only on demand."""

    def __init__(self, proposals: Proposals, names: Sequence[str], number: int, scope: Scope) -> None:
        self._proposals, self._names, self._number, self._scope = proposals, names, number, scope
        self._sites: dict[str, dict[Node, list[Site]]] = {}

    def _by_node(self, name: str) -> dict[Node, list[Site]]:
        if name not in self._sites:
            sites = self._sites[name] = defaultdict(list)
            for site in self._proposals.peek(name, self._number, self._scope).sites:
                for node in site.nodes:
                    sites[node].append(site)
        return self._sites[name]

    def __call__(self, nodes: Collection[Node]) -> Iterator[list[Site]]:
        """For each of the passes, its sites that have one of the nodes."""
        for name in self._names:
            by_node = self._by_node(name)
            found = {site for node in nodes for site in by_node.get(node, ())}
            if current := sorted((site for site in found if site.is_current), key=lambda site: site.id):
                yield current
