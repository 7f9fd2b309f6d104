"""The choosers that need no GPU: the target's cost model, and `--force`."""

from __future__ import annotations

from collections.abc import Collection

from rewriter.contract import Candidate
from rewriter.driver import Chooser, Decision, Site
from rewriter.graph.edit import Edit
from rewriter.graph.model import Graph
from rewriter.graph.node import Node
from rewriter.targets.base import Target, Verdict

_REGION = 8  # nodes; the only candidate for a region this large usually pays, so it is written in full at once


def _surroundings(graph: Graph, nodes: Collection[Node]) -> list[object]:
    """Compares equal later if no edit has touched the nodes' neighbours, or a Q/DQ pair ahead of them."""
    makers = [graph.producer(name) for node in nodes for name in node.inputs]
    earlier = [graph.producer(maker.input(0)) for maker in makers if maker]
    shared = [len(graph._consumers.get(name, ())) for node in nodes for name in node.inputs]
    return [makers, earlier, shared, [graph.consumers(name) for node in nodes for name in node.outputs]]


def by_cost(target: Target) -> Chooser:
    declined: dict[object, tuple[Collection[Node], list[object], Decision]] = {}

    def choose(site: Site) -> Decision | None:
        key = site.pass_name, tuple((*each.nodes, *each.params.items()) for each in site.candidates)
        if (known := declined.get(key)) and known[1] == _surroundings(site.graph, known[0]):
            return known[2]
        judged: list[tuple[Verdict, Candidate, Edit | None]] = []
        touched = dict.fromkeys(node for candidate in site.candidates for node in candidate.nodes)
        for candidate in site.candidates:
            if edit := site.draft(candidate, sketch=len(site.candidates) > 1 or len(candidate.nodes) < _REGION):
                verdict = target._judge(edit, site.pass_name, candidate.kind)
                touched |= edit._removed
                if edit._has_outlines:
                    edit._discard()
                    edit = None
                judged.append((verdict, candidate, edit))
                judged.sort(key=lambda each: (each[0].pays, each[0].gain), reverse=True)
                judged[1:] = [(verdict, other, None) for verdict, other, _ in judged[1:]]  # drafts are large
        for verdict, candidate, edit in judged:
            if not verdict.pays:
                decision = Decision(verdict.code, verdict.message, candidate)
                if target._judges_locally:
                    declined[key] = touched, _surroundings(site.graph, touched), decision
                return decision
            if whole := edit or site.draft(candidate):
                return Decision(verdict.code, verdict.message, candidate, whole)
        return None

    return choose


def by_force(site: Site) -> Decision | None:
    return next((Decision("forced", "forced", candidate, edit) for candidate, edit in site.drafts()), None)
