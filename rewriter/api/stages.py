"""The stages of `optimize` around the rewriting. Each imports its heavy packages only if it runs."""

from __future__ import annotations

from rewriter.api import demands, int8, interface, parsing, precisions, unlocking
from rewriter.api.run import Run, failed_repairs, request_of
from rewriter.config import borders as flags
from rewriter.config.shapes import typed
from rewriter.config.tolerances import Tolerances
from rewriter.errors import MeasureError
from rewriter.graph.borders import TO_NCHW
from rewriter.graph.feeds import checked_inputs
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.node import id_of, origins_of
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.opsets import conversion_note
from rewriter.graph.sampling import assume
from rewriter.graph.save import size_of
from rewriter.measure.trtexec_command import Command
from rewriter.report.records import Finding
from rewriter.support.table import newer_than_the_table
from rewriter.targets import blockers, fixed_sizes
from rewriter.text import counted


def _counts(model: Model) -> dict[str, int]:
    nodes = [(scope, node) for scope in model.scopes() for node in scope.nodes if node.op in CONVOLUTIONS]
    ranks = [scope.info(node.input(1)).rank for scope, node in nodes]
    return {"nodes": model.node_count(), "convolutions": len(ranks), "1D_convolutions": ranks.count(3)}


def read_inputs(run: Run) -> None:
    """Check the user's data and tolerances against the model, and their trtexec command, before any work."""
    if run.settings.trtexec is not None:
        Command(run.settings.trtexec).require_room_for(run.settings.plugins)
    run.tolerances = Tolerances.checked(run.settings.rtol, run.settings.atol, run.model.graph.outputs)
    if run.settings.inputs is not None:
        run.feeds = checked_inputs(run.model, run.settings.inputs)


def _add_column(run: Run, model: Model) -> None:
    run.facts.sizes.append(size_of(model))
    for key, count in _counts(model).items():
        run.facts.counts.setdefault(key, []).append(count)
    for key, value in (run.judge.placement(model) or {}).items():
        run.facts.sections.setdefault("dla", {}).setdefault(key, []).append(value)


def survey_input(run: Run) -> None:
    """The report's convolutions, and its column "before", which shows the model ahead of any cut or conversion."""
    run.facts.layers = {
        id_of(node): {"node": node.name, "op": node.op, "geometry": str(scope.convolution(node) or "unknown")}
        for scope in run.model.scopes()
        for node in scope.nodes
        if origins_of(node)
    }
    if run.loaded is not run.model:
        assume(run.loaded, run.original.borders.shapes_for(run.loaded, run.settings.shapes, TO_NCHW))
    _add_column(run, run.loaded)


def survey_output(run: Run) -> None:
    _add_column(run, run.output)


def list_steps(run: Run) -> None:
    facts, outcome = run.facts, run.outcome
    facts.steps, facts.tidying = outcome.steps, frozenset(outcome.tidying)
    if facts.tidying:
        facts.sections["cleanup"] = {"nodes": [run.nodes_before, run.nodes_before - outcome.tidied_away]}


def list_conversions(run: Run) -> None:
    """Note what flags changed, beside the passes."""
    model, found = run.model, run.facts.conversions
    if model.graph.outputs != run.loaded.graph.outputs:
        found["--outputs"] = f"cut the model at {counted(len(model.graph.outputs), 'tensor')}"
    if run.made_constant:
        found["--constant-weights"] = f"make constants of {counted(len(run.made_constant), 'weight')} listed as inputs"
    if model.frozen:
        found["--static"] = f"freeze {', '.join(typed(name, shape) for name, shape in model.frozen.items())}"
    if borders := run.original.borders:
        run.facts.sections["interface"] = interface.described(run.output, borders)
        for key in flags.KEYS:
            names = borders.outputs if key == "output_type" else borders.inputs
            if asked := [text for name in names for text in flags.typed(key, getattr(run.settings, key), name)]:
                found[flags.flag(key)] = " ".join(asked)
    if (half := run.settings.narrowing) and run.output is not model:
        found[f"--to-{half}"] = f"convert FP32 to {half.upper()}, which is lossy; see the notes"


def review(run: Run) -> None:
    """Note what is still wrong with the result."""
    facts = run.facts
    facts.findings += blockers.findings(run.model, run.judge.target, failed_repairs(run))
    is_named = any(finding.severity == "error" and finding.code in blockers.CODES for finding in facts.findings)
    facts.findings += fixed_sizes.findings(run.model, "note")
    if (parser := facts.sections.get("parser")) and parser["is_chosen"] and not parser["parses"][-1] and not is_named:
        message = f"{parser['engine']} cannot parse the result: {parser['errors'][-1]}"
        facts.findings.append(Finding(parsing.CODE, "error", "", message))
    run.builds = all(finding.severity != "error" for finding in facts.findings)
    if dla := facts.sections.get("dla"):
        placement = {key: values[-1] for key, values in dla.items()}
        facts.findings += demands.unmet(run.settings, placement, placement)
    facts.precision = precisions.of_the_engine(run)
    facts.findings += [*precisions.int8_is_lost(run), *precisions.fp32_note(run)]
    int8.review(run)
    facts.findings += unlocking.constant_weights_hint(run)
    facts.findings.sort(key=lambda finding: finding.severity)
    facts.notes += run.judge.notes(run.output, run.outcome.traits)
    facts.notes += filter(None, (conversion_note(run.output), newer_than_the_table(run.judge.target)))


def verify(run: Run) -> None:
    from rewriter.verify.proof import prove

    verification, run.facts.evidence = prove(reload(run.model), run.model, run.outcome, request_of(run))
    run.facts.sections["verification"] = verification.summary().to_dict()
    run.facts.notes += verification.notes


def benchmark(run: Run) -> None:
    """Time the original against the result. A failure is kept, as the result is good without the figures."""
    from rewriter.measure.bench import bench

    settings = run.settings
    try:
        timed = bench(
            reload(run.model),
            run.output,
            precision=run.judge.target.precision,
            shapes=run.test_shapes,
            inputs=settings.inputs,
            profile=True,
            plugins=settings.plugins,
            trtexec=settings.trtexec,
        )
    except MeasureError as error:
        run.bench_failure = error
    else:
        run.facts.sections["benchmark"] = timed.to_dict()
