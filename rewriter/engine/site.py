"""A place where a pass offers rewrites, and what a chooser makes of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rewriter.engine.accuracy import require_accuracy
from rewriter.engine.disputed import require_agreement
from rewriter.engine.finite import require_finite
from rewriter.engine.ranges import require_range
from rewriter.engine.soundness import require_soundness
from rewriter.errors import PassError, RewriterError, brief
from rewriter.graph.change import Change
from rewriter.graph.draft import BrokenEditError, Draft, Refused
from rewriter.graph.model import Scope
from rewriter.graph.node import Node, id_of
from rewriter.pass_api.contract import Candidate, Pass, traits_of
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.graph import Graph, scope_of
from rewriter.pass_api.target import Target
from rewriter.targets.base import Judge, Verdict


@contextmanager
def blame(name: str) -> Iterator[None]:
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


def _no_rivals(nodes: Collection[Node]) -> Iterable[list[Site]]:
    return ()


@dataclass(eq=False)
class Site:
    """The alternatives that one pass offers for one place. `pass_name` is for plans and messages, not for judging."""

    pass_name: str
    proposer: Pass
    round: int
    graph: Graph
    candidates: list[Candidate]
    target: Target
    refusal: Refused | None = None
    rivals: Callable[[Collection[Node]], Iterable[list[Site]]] = _no_rivals  # by later pass, its sites on these nodes
    peers: Callable[[Collection[Node]], Iterable[list[Site]]] = _no_rivals  # the same for its own pass
    agreed: Decision | None = None  # what was decided for it together with other sites

    @property
    def id(self) -> str:
        return id_of(self.candidates[0].nodes[0])

    @property
    def scope(self) -> Scope:
        return scope_of(self.graph)

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(node for candidate in self.candidates for node in candidate.nodes))

    @property
    def is_current(self) -> bool:
        """Whether no change has removed a node that a candidate lists."""
        members = self.scope.members
        return all(node in members for candidate in self.candidates for node in candidate.nodes)

    @property
    def tidies(self) -> bool:
        """Whether every candidate only tidies the graph, so that there is nothing to weigh."""
        return all(traits_of(self.proposer, candidate).tidies for candidate in self.candidates)

    def outline(self, candidate: Candidate, sketch: bool) -> Change | None:
        """The candidate written out for judging; None if it is not legal. A sketch may omit weights and sizes."""
        draft = Draft(self.scope, candidate.nodes[0], self.pass_name, sketch)
        try:
            with blame(self.pass_name):
                candidate.build(Edit(self.graph, draft))
                change = draft.finish(candidate.nodes, traits_of(self.proposer, candidate), self.proposer.references)
            if not change.prunes:
                require_agreement(change)
            require_soundness(change, self.target)
            if not change.traits.required and not change.prunes:
                require_range(change, self.target.precision)
            return change
        except Refused as refusal:
            self.refusal = self.refusal or refusal
            return None
        finally:
            draft.discard()

    def draft(self, candidate: Candidate, whole: Change | None = None) -> Change | None:
        """The candidate, fit to be applied; None if it is not legal. `whole` is its outline, if that is no sketch."""
        change = whole or self.outline(candidate, sketch=False)
        try:
            if change and not change.traits.required and not change.prunes:
                require_finite(change)
                require_accuracy(change, self.target.precision)
        except Refused as refusal:
            self.refusal = refusal
            return None
        return change

    def drafts(self) -> Iterator[tuple[Candidate, Change]]:
        for candidate in self.candidates:
            if change := self.draft(candidate):
                yield candidate, change


@dataclass(frozen=True)
class Weighed:
    candidate: Candidate
    verdict: Verdict


@dataclass(frozen=True)
class Hope:
    """Declined candidates that `judge` may yet take together with others, none of which may meet one of the `bars`.

    `first` is the one to begin a group with, if any, and `later` the one to try after another change.
    """

    first: Weighed | None
    later: Weighed
    judge: Judge
    bars: tuple[Callable[[Change], bool], ...] = ()

    def is_barred(self, change: Change) -> bool:
        return any(bar(change) for bar in self.bars)


@dataclass(frozen=True)
class Decision:
    """What a chooser made of a site. `change` is None if nothing is to be applied."""

    code: str
    message: str
    candidate: Candidate | None = None
    change: Change | None = None
    hope: Hope | None = None


Chooser = Callable[[Site], Decision | None]  # None: no candidate was legal
