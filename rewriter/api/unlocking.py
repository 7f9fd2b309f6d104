"""Finds out whether `--constant-weights` would let a rewrite apply."""

from __future__ import annotations

from rewriter.api.run import Run
from rewriter.engine import choosers, driver
from rewriter.engine.site import Decision, Site
from rewriter.graph.freeze import fold_shape_arithmetic, make_weights_constant, overridable_weights
from rewriter.graph.load import reload
from rewriter.graph.sampling import assume
from rewriter.report.records import Finding
from rewriter.text import counted

CODE = "constant-weights"


class _Unlocked(Exception):
    """Ends the trial at the first rewrite that the real run lacks."""


def _first_unlocked(run: Run) -> str | None:
    settings, done = run.settings, {(step.pass_name, step.site) for step in run.outcome.steps}
    judged = choosers.by_force if settings.force else choosers.by_cost(run.judge)

    def choose(site: Site) -> Decision | None:
        decision = judged(site)
        if decision and decision.change and not site.tidies and (site.pass_name, site.id) not in done:
            raise _Unlocked(f"{site.pass_name} at '{site.candidates[0].nodes[0].name}'")
        return decision

    model = reload(run.model)
    make_weights_constant(model)
    assume(model, settings.shapes, settings.static)
    if settings.static:
        fold_shape_arithmetic(model)
    try:
        driver.run(model, run.passes, settings.context(run.judge), choose)
    except _Unlocked as first:
        return str(first)
    return None


def constant_weights_hint(run: Run) -> list[Finding]:
    """A note that names the flag, if it would unlock a rewrite. Call it after the rewriting.

    It costs nothing unless weights are listed as inputs, and then at most one more turn of the passes.
    """
    names = overridable_weights(run.model)
    first = _first_unlocked(run) if names and run.plan is None else None
    if first is None:
        return []
    message = (
        f"the model lists {counted(len(names), 'weight')} as inputs, which blocks rewrites such as {first}; "
        "TensorRT takes such weights as constants anyway"
    )
    return [Finding(CODE, "note", "", message, "give --constant-weights")]
