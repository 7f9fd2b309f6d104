"""Asks passes for their candidates, and keeps the answers for as long as they hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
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
        Site(name, rewrite, number, graph, candidates, context.target.precision) for candidates in by_anchor.values()
    ]
    return proposal


class Rivals:
    """The sites of the passes that come later in a round. They are asked once for a sweep, and only on demand."""

    def __init__(self, passes: Mapping[str, Pass], number: int, scope: Scope, context: Context) -> None:
        self._passes, self._number, self._scope, self._context = passes, number, scope, context
        self._sites: dict[str, dict[Node, list[Site]]] = {}

    def _by_node(self, name: str) -> dict[Node, list[Site]]:
        if name not in self._sites:
            sites = self._sites[name] = defaultdict(list)
            for site in propose(name, self._passes[name], self._number, self._scope, self._context).sites:
                for node in site.nodes:
                    sites[node].append(site)
        return self._sites[name]

    def __call__(self, nodes: Collection[Node]) -> Iterator[list[Site]]:
        """For each later pass, its sites that have one of the nodes."""
        for name in self._passes:
            by_node = self._by_node(name)
            found = {site for node in nodes for site in by_node.get(node, ())}
            if current := sorted((site for site in found if site.is_current), key=lambda site: site.id):
                yield current
