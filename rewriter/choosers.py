"""The choosers that need no GPU: the target's cost model, and `--force`."""

from __future__ import annotations

from rewriter.driver import Chooser, Decision, Site
from rewriter.targets.base import Target


def by_cost(target: Target) -> Chooser:
    def choose(site: Site) -> Decision | None:
        best, rank = None, (False, 0.0)
        for candidate, edit in site.drafts():
            verdict = target._judge(edit, site.pass_name, candidate.kind)
            if best is None or (verdict.pays, verdict.gain) > rank:
                rank = verdict.pays, verdict.gain
                best = Decision(verdict.code, verdict.message, candidate, edit if verdict.pays else None)
        return best

    return choose


def by_force(site: Site) -> Decision | None:
    return next((Decision("forced", "forced", candidate, edit) for candidate, edit in site.drafts()), None)
