"""Applies changes that pay only together: all of a group, or none.

Once no change pays alone, the declined ones that have hope are completed to groups. The groups are rehearsed on the
model, with every guard, and the rehearsal is undone. The members of those that came through are then settled like any
other site, the first ones in one round and the second ones in the next, which is how a plan replays them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count

from rewriter.engine.lookahead import Group, Lookahead, Member
from rewriter.engine.proposals import propose
from rewriter.engine.site import Decision, Hope, Site, blame
from rewriter.errors import PassError
from rewriter.graph.change import Change
from rewriter.graph.commit import commit, validate
from rewriter.graph.model import Model
from rewriter.graph.node import id_of
from rewriter.graph.trial import undone
from rewriter.pass_api.contract import Candidate, Context, Pass

_MOST_SEARCHES = 5  # that succeed in a run; each is followed by another
_MOST_REHEARSALS = 4  # in a search; one in which a group fails is followed by another


def _is_as_tried(change: Change, tried: Change) -> bool:
    """A pass that sees the whole scope may write another change than it did for an excerpt."""
    if [(id_of(node), node.op) for node in change.added] != [(id_of(node), node.op) for node in tried.added]:
        return False
    removed = set(map(id_of, change.removed))
    return removed.issuperset(id_of(node) for node in tried.removed if node.op != "Constant")


def _drafted(site: Site, group: Group, member: Member) -> tuple[Candidate, Change] | None:
    """The member as the site offers it, unless the chooser bars it. The costly guards have yet to see it."""
    for candidate in site.candidates:
        change = site.outline(candidate, sketch=False) if candidate.params == member.candidate.params else None
        if change and _is_as_tried(change, member.change) and not group.hope.is_barred(change):
            return candidate, change
    return None


def _message(group: Group, member: Member) -> str:
    others = [each for each in group.members if each is not member]
    places = " and ".join(f"{each.site.pass_name} at '{each.candidate.nodes[0].name}'" for each in others)
    return f"judged together with {places}: {group.verdict.message}"


class Together:
    """`declined` has, for each pass, the sites that were declined in its last turn, each with its hope."""

    def __init__(self, model: Model, passes: Mapping[str, Pass], context: Context) -> None:
        self._model, self._passes, self._context = model, passes, context
        self.declined: dict[str, list[tuple[Site, Hope | None]]] = {name: [] for name in passes}
        self._searches_left = _MOST_SEARCHES
        self._in_vain_at = -1  # the revision of the model in which the last search found nothing

    def settle(self, rounds: Iterator[int], settle: Callable[[Site], None]) -> bool:
        """Have the members of the groups that pay settled, in the next of the `rounds`. Tells if there were any."""
        if self._searches_left <= 0 or self._in_vain_at == self._model.revision:
            return False
        groups = self._groups()
        if not groups:
            self._in_vain_at = self._model.revision
            return False
        self._searches_left -= 1
        if failed := self._made(groups, rounds, settle):
            name = failed[0].members[0].site.pass_name
            raise PassError(f"the rewrites that go with '{name}' differ from call to call; try --skip {name}")
        return True

    def _groups(self) -> list[Group]:
        declined = [entry for name in self._passes for entry in self.declined[name]]
        if not any(hope and hope.first for _, hope in declined):
            return []
        lookahead, groups = Lookahead(self._passes, self._context, declined), list[Group]()
        for attempt in range(_MOST_REHEARSALS):
            if attempt < _MOST_REHEARSALS / 2:
                groups += lookahead.groups(beside=groups)
            if not groups:
                break
            kept = self._rehearsed(groups)
            if kept == groups:
                return groups
            groups = kept
        return []

    def _rehearsed(self, groups: list[Group]) -> list[Group]:
        """Those that came through, or only the first half if the whole model does not bear out their verdicts."""
        judge = groups[0].hope.judge
        before = judge.burden(self._model)
        with undone(self._model):
            if failed := set(self._made(groups, count(1), _rehearse)):
                return [group for group in groups if group not in failed]
            has_gained = not before or () < judge.burden(self._model) < before
            return groups if has_gained else groups[: len(groups) // 2]

    def _made(self, groups: Sequence[Group], rounds: Iterator[int], settle: Callable[[Site], None]) -> list[Group]:
        """Give the members their turns. Returns the groups that were not completed."""
        made = dict.fromkeys(groups, 0)
        for place in range(max((len(group.members) for group in groups), default=0)):
            due = [group for group in groups if made[group] == place < len(group.members)]
            for site, group in self._turns(due, place, next(rounds)):
                member = group.members[place]
                if drafted := _drafted(site, group, member):
                    site.agreed = Decision(group.verdict.code, _message(group, member), *drafted)
                    revision = self._model.revision
                    settle(site)
                    if self._model.revision != revision:
                        made[group] += 1
        return [group for group in groups if made[group] < len(group.members)]

    def _turns(self, groups: Iterable[Group], place: int, number: int) -> Iterator[tuple[Site, Group]]:
        """The sites of the groups' members at a place, in the order in which a round meets them."""
        wanted: dict[tuple[str, str], dict[str, Group]] = defaultdict(dict)
        for group in groups:
            site = group.members[place].site
            wanted[site.pass_name, site.scope.path][site.id] = group
        for name, rewrite in self._passes.items():
            for scope in reversed(self._model.scopes()):
                by_id = wanted.get((name, scope.path))
                for site in propose(name, rewrite, number, scope, self._context).sites if by_id else ():
                    if by_id and site.id in by_id and site.is_current:
                        yield site, by_id.pop(site.id)


def _rehearse(site: Site) -> None:
    """Settles a site in a rehearsal: with the costly guards, and unheard by any chooser."""
    agreed = site.agreed
    if agreed and agreed.candidate and (change := site.draft(agreed.candidate, agreed.change)):
        with blame(site.pass_name):
            validate(change)
        commit(change, site.pass_name)
