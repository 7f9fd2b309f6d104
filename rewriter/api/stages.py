"""The stages of `optimize` around the rewriting. Each imports its heavy packages only if it runs."""

from __future__ import annotations

import tempfile
from pathlib import Path

from rewriter.api import demands
from rewriter.api.run import Run
from rewriter.errors import MeasureError
from rewriter.graph.feeds import checked_inputs
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.node import id_of, origins_of
from rewriter.graph.operators import CONVOLUTIONS
from rewriter.graph.save import on_disk


def _counts(model: Model) -> dict[str, int]:
    nodes = [(scope, node) for scope in model.scopes() for node in scope.nodes if node.op in CONVOLUTIONS]
    ranks = [scope.info(node.input(1)).rank for scope, node in nodes]
    return {"nodes": model.node_count(), "convolutions": len(ranks), "1D_convolutions": ranks.count(3)}


def read_inputs(run: Run) -> None:
    if run.settings.inputs is not None:
        run.feeds = checked_inputs(run.model, run.settings.inputs)


def survey(run: Run) -> None:
    """Add the model as it is now to the report's columns. It is called before the rewriting, and after."""
    facts = run.facts
    if not facts.counts:
        facts.layers = {
            id_of(node): {"node": node.name, "op": node.op, "geometry": str(scope.convolution(node) or "unknown")}
            for scope in run.model.scopes()
            for node in scope.nodes
            if origins_of(node)
        }
    for key, count in _counts(run.model).items():
        facts.counts.setdefault(key, []).append(count)
    for key, value in (run.judge.placement(run.model) or {}).items():
        facts.sections.setdefault("dla", {}).setdefault(key, []).append(value)


def review(run: Run) -> None:
    """Note what is still wrong with the result."""
    if dla := run.facts.sections.get("dla"):
        placement = {key: values[-1] for key, values in dla.items()}
        run.facts.findings += demands.unmet(run.settings, placement, placement)


def tune(run: Run) -> None:
    from rewriter.tune.tuner import Tuning, tuned

    settings = run.settings
    tuning = Tuning(
        budget=settings.tune_budget,
        cache=settings.tune_cache,
        progress=settings.progress,
        shapes=run.test_shapes,
        static=settings.static,
        inputs=settings.inputs,
        plugins=settings.plugins,
        trtexec=settings.trtexec,
    )
    run.choose, run.facts.sections["tuning"] = tuned(
        run.model, run.passes, settings.context(run.judge), run.judge, tuning
    )


def verify(run: Run) -> None:
    from rewriter.verify.proof import prove

    original, reproducer = reload(run.model), run.settings.reproducer
    verification, run.facts.evidence = prove(original, run.model, run.outcome, run.test_shapes, run.feeds, reproducer)
    run.facts.sections["verification"] = verification.summary().to_dict()


def convert_to_fp16(run: Run) -> None:
    from rewriter.verify.halving import halved

    run.output, note = halved(run.model, run.test_shapes, run.feeds, run.settings.verify)
    run.facts.notes.append(note)


def parse(run: Run) -> None:
    """Ask TensorRT's parser about the input and the output, if it is installed."""
    from rewriter.measure.network import parse_summary
    from rewriter.measure.process import installed_engines

    if not installed_engines():
        return
    models = [reload(run.model), run.output] if run.output.changed else [run.output]
    with tempfile.TemporaryDirectory(prefix="trt-rewriter-") as folder:
        found = parse_summary([on_disk(model, Path(folder, f"{i}.onnx")) for i, model in enumerate(models)])
    if not found:
        return
    before, after = found[0], found[-1]
    run.facts.sections["parser"] = {
        "engine": before.engine,
        "parses": [before.parses, after.parses],
        "reshapes": [before.reshapes, after.reshapes],
        "errors": [before.error, after.error],
    }
    if after.error:
        run.facts.notes.append(f"{after.engine} cannot parse the result: {after.error}")


def benchmark(run: Run) -> None:
    """Time the original against the result. A failure is kept, as the result is good without the figures."""
    from rewriter.measure.bench import bench

    settings = run.settings
    try:
        timed = bench(
            reload(run.model),
            run.output,
            precision=run.facts.precision,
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
