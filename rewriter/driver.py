"""Propose, choose, apply: runs the passes until none has anything left to change."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rewriter.contract import Candidate, Context, Pass, Refusal
from rewriter.errors import InputError, PassError, RewriterError, brief
from rewriter.graph.cutout import Cutout
from rewriter.graph.draft import BrokenEditError, Refused
from rewriter.graph.edit import Edit
from rewriter.graph.model import Graph, Model
from rewriter.graph.node import Node
from rewriter.report.records import Remark, Step

MAX_ROUNDS = 24


@contextmanager
def _blame(name: str) -> Iterator[None]:
    """Name the pass whose code fails."""
    try:
        yield
    except (Refused, RewriterError, MemoryError):
        raise
    except BrokenEditError as error:
        raise PassError(f"pass '{name}' broke the graph: {error}; leave it out with --skip {name}") from error
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {brief(error)}"
        raise PassError(f"pass '{name}' raised {cause}; leave it out with --skip {name}") from error


@dataclass
class Site:
    """The alternatives that one pass offers for one place."""

    pass_name: str
    round: int
    graph: Graph
    candidates: list[Candidate]
    refusal: Refused | None = None

    @property
    def id(self) -> str:
        return self.candidates[0].nodes[0]._id

    def draft(self, candidate: Candidate, sketch: bool = False) -> Edit | None:
        """The candidate written out; None if it turns out not to be legal. A sketch may omit weights and sizes."""
        edit = Edit(self.graph, candidate.nodes[0], self.pass_name, sketch)
        try:
            with _blame(self.pass_name):
                candidate.build(edit)
                edit._finish()
        except Refused as refusal:
            self.refusal = self.refusal or refusal
            return None
        return edit

    def drafts(self) -> Iterator[tuple[Candidate, Edit]]:
        for candidate in self.candidates:
            if edit := self.draft(candidate):
                yield candidate, edit


@dataclass(frozen=True)
class Decision:
    """What a chooser made of a site. `edit` is None if nothing is to be applied."""

    code: str
    message: str
    candidate: Candidate | None = None
    edit: Edit | None = None


Chooser = Callable[[Site], Decision | None]  # None: no candidate was legal


@dataclass
class Outcome:
    steps: list[Step] = field(default_factory=list)
    cutouts: list[Cutout] = field(default_factory=list)  # one for each step, if they were asked for
    remarks: list[Remark] = field(default_factory=list)


class _Run:
    def __init__(self, model: Model, context: Context, choose: Chooser, keep_cutouts: bool) -> None:
        self.model, self.context, self.choose, self.keep_cutouts = model, context, choose, keep_cutouts
        self.outcome = Outcome()
        self.layers = {node._id: node.name for graph in model.scopes() for node in graph.nodes if node._origins}
        self.seen: dict[str, int] = {}  # how many steps there were when each pass last began
        self.applied: list[Remark] = []
        self.declined: dict[str, list[Remark]] = {}

    def remark(self, kind: str, name: str, code: str, message: str, nodes: list[Node]) -> Remark:
        origins = tuple(dict.fromkeys(origin for node in nodes for origin in node._origins))
        label = self.layers[origins[0]] if origins else nodes[0].name
        return Remark(kind, name, code, message, label, origins)

    def sweep(self, name: str, rewrite: Pass, number: int) -> None:
        declined = self.declined[name] = []
        for graph in reversed(self.model.scopes()):  # inner scopes first: an outer edit may remove them
            sites: dict[Node, list[Candidate]] = defaultdict(list)
            with _blame(name):
                for found in rewrite.propose(graph, self.context):
                    if isinstance(found, Refusal):
                        declined.append(self.remark("refused", name, found.code, found.message, [found.node]))
                    elif any(type(x) not in (int, str) for pair in found.params.items() for x in pair):
                        raise TypeError("a candidate's params must be plain integers or strings, as plans store them")
                    elif found.late and not number:
                        self.seen[name] = -1
                    else:
                        sites[found.nodes[0]].append(found)
            for candidates in sites.values():
                # A site that an earlier edit has touched is proposed afresh in the next round.
                if all(node in graph._members for candidate in candidates for node in candidate.nodes):
                    self.settle(Site(name, number, graph, candidates))
            try:
                graph.nodes  # noqa: B018
            except InputError as error:
                raise PassError(f"pass '{name}' broke the graph: {error}") from error

    def settle(self, site: Site) -> None:
        name, decision = site.pass_name, self.choose(site)
        candidate = (decision and decision.candidate) or site.candidates[0]
        nodes = list(candidate.nodes)
        if decision is None:
            if site.refusal:
                self.declined[name].append(self.remark("refused", name, site.refusal.code, str(site.refusal), nodes))
            return
        message = f"{candidate.summary}: {decision.message}"
        remark = self.remark("applied" if decision.edit else "missed", name, decision.code, message, nodes)
        if decision.edit is None:
            self.declined[name].append(remark)
            return
        with _blame(name):
            decision.edit._validate()
        if self.keep_cutouts:
            self.outcome.cutouts.append(Cutout(decision.edit))
        decision.edit._commit()
        self.applied.append(remark)
        step = Step(name, site.round, site.id, remark.node, dict(candidate.params), candidate.summary)
        self.outcome.steps.append(step)

    def finish(self) -> Outcome:
        done = {(remark.pass_name, layer) for remark in self.applied for layer in remark.layers}
        declined = (remark for remarks in self.declined.values() for remark in remarks)
        kept = [r for r in declined if not r.layers or any((r.pass_name, layer) not in done for layer in r.layers)]
        self.outcome.remarks = self.applied + list(dict.fromkeys(kept))
        return self.outcome


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Drafts make many objects and few cycles; at the usual rate, collecting takes a fifth of a large graph's time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 50_000), max(usual[1], 1000), *usual[2:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_rare_collections()
def run(
    model: Model, passes: Mapping[str, Pass], context: Context, choose: Chooser, keep_cutouts: bool = False
) -> Outcome:
    """Rewrite the model in memory. At the end no pass would change it again."""
    state = _Run(model, context, choose, keep_cutouts)
    steps, seen = state.outcome.steps, state.seen
    for number in range(MAX_ROUNDS):
        for name, rewrite in passes.items():
            if seen.get(name) != len(steps):
                seen[name] = len(steps)
                state.sweep(name, rewrite, number)
        if all(count == len(steps) for count in seen.values()):
            return state.finish()
    raise PassError(f"pass '{steps[-1].pass_name}' still changes the model after {MAX_ROUNDS} rounds")
