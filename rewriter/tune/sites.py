"""Times each candidate with its neighbours, and chooses by those times."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rewriter.engine.site import Decision, Site
from rewriter.graph.cutout import Cutout
from rewriter.graph.neighbours import adjoining_layers
from rewriter.graph.node import attributes_of
from rewriter.graph.tensors import FLOATS, Info
from rewriter.measure.bench import TOLERANCES
from rewriter.measure.jobs import Backend, Job
from rewriter.measure.statistics import ratio
from rewriter.targets import gpu_rules
from rewriter.targets.base import Judge
from rewriter.targets.gpu_time import estimate
from rewriter.tune.cache import Cache, Trial

NOISE = 0.01  # a change must win by this share, with 95% confidence
_PER_JOB = 3
_HOPELESS = 0.3  # a site whose candidates are all estimated to add this share waits for the others


def _signature(cutout: Cutout, after: bool) -> str:
    """What decides a region's speed: operators, wiring and shapes, but no name and no weight's value."""

    def describe(info: Info) -> object:
        return (
            info.dtype,
            info.shape,
            info.known.tolist() if info.known is not None and info.dtype not in FLOATS else None,
        )

    labels = {name: describe(info) for name, info in cutout.samples.items()}
    labels |= {name: describe(cutout.storage.info(tensor)) for name, tensor in cutout.constants.items()}
    structure: list[object] = []
    for node in cutout.nodes(after):
        attributes = sorted((k, a.i, list(a.ints), a.s, list(a.t.dims)) for k, a in attributes_of(node).items())
        structure.append((node.op, attributes, [labels.get(name) for name in node.inputs]))
        labels |= {name: (len(structure), i) for i, name in enumerate(node.outputs)}
    return hashlib.sha256(repr((structure, [labels.get(name) for name in cutout.outputs])).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Batch:
    """Candidates that replace the same nodes, to be timed against them in one job."""

    cost: float  # the estimated time of those nodes
    cutouts: Mapping[str, Cutout]  # by cache key

    def measure(self, backend: Backend, folder: Path, precision: str) -> dict[str, Trial]:
        first = next(iter(self.cutouts.values()))
        paths = []
        for key, cutout in (("", first), *self.cutouts.items()):
            proto = cutout.model(bool(key), cutout.samples)
            paths.append(folder / f"{key or 'before-' + next(iter(self.cutouts))}.onnx")
            paths[-1].write_bytes(proto.SerializeToString())
        shapes = {value.name: first.samples[value.name].static or () for value in proto.graph.input}
        before, *timings = backend.run(Job(tuple(paths), (shapes,), precision, rounds=9))
        for path in paths:
            path.unlink()
        trials = {}
        for key, timing in zip(self.cutouts, timings, strict=True):
            if before.error:
                trials[key] = Trial(problem="not-timed", detail=f"its region does not build alone: {before.error}")
            elif timing.error:
                trials[key] = Trial(problem="build-failed", detail=timing.error)
            elif (timing.mismatch or 0) > TOLERANCES[precision]:
                trials[key] = Trial(problem="wrong-numbers", detail=f"its engine is off by {timing.mismatch:.2g}")
            else:
                trials[key] = Trial(
                    before.median(), timing.median(), ratio(before.samples_us[0], timing.samples_us[0]).low
                )
        return trials


class SiteChooser:
    """Chooses by the cache's times. Where it has none, `rules` decides, and the site joins `batches`."""

    def __init__(self, cache: Cache, rules: Judge) -> None:
        self._cache, self._rules = cache, rules
        self._waiting: dict[tuple[object, ...], dict[str, Cutout]] = defaultdict(dict)
        self._queued: set[str] = set()
        self._costs: dict[tuple[object, ...], float] = {}

    def __call__(self, site: Site) -> Decision | None:
        best: tuple[tuple[int, float], Decision] | None = None
        dropped, untimed = [], []
        for candidate, change in site.drafts():
            if change.traits.required:
                verdict = self._rules(change)
                return Decision(verdict.code, verdict.message, candidate, change)
            cutout = Cutout(change, adjoining_layers(site.scope, change.removed))
            before = _signature(cutout, False)
            key = self._cache.key(before, _signature(cutout, True))
            trial, verdict = self._cache.get(key), self._rules(change)
            if trial is None or trial.problem == "not-timed":
                message = f"{trial.detail if trial else 'not timed'}; {verdict.message}"
                rank = (2 * verdict.pays - 1, verdict.gain_us)
                decision = Decision(verdict.code, message, candidate, change if verdict.pays else None)
                if trial is None and all(info.dtype and info.size for info in cutout.samples.values()):
                    group = (id(site.proposer), site.round, site.scope.path, site.id, before)
                    untimed.append((verdict.gain_us, group, key, cutout))
                    time = estimate(
                        site.scope, change.removed, self._rules.target.precision, gpu_rules.ENGINES["tensorrt-rtx"]
                    )
                    cost = time.total if time else 0
                    hopeless = verdict.gain_us < -_HOPELESS * cost
                    self._costs[group] = max(self._costs.get(group, 0), cost / 20 if hopeless else cost)
            elif trial.problem:
                dropped.append(f"dropped {dict(candidate.params)} [{trial.problem}]: {trial.detail}")
                rank, decision = (-2, 0), Decision(trial.problem, "no candidate is usable", candidate)
            else:
                wins, message = (
                    trial.low > 1 + NOISE,
                    f"timed {trial.before_us:.1f} us before and {trial.after_us:.1f} us after",
                )
                rank = (2 * wins, trial.before_us - trial.after_us)
                decision = Decision(
                    "timed-faster" if wins else "timed-no-faster", message, candidate, change if wins else None
                )
            if best is None or rank > best[0]:
                best = rank, decision
        for _, group, key, cutout in sorted(untimed, key=lambda entry: -entry[0]):
            if key not in self._queued:  # identical sites share one timing
                self._queued.add(key)
                self._waiting[group][key] = cutout
        if best is None:
            return None
        return Decision(best[1].code, "; ".join([best[1].message, *dropped]), best[1].candidate, best[1].change)

    def batches(self) -> list[Batch]:
        """The costliest layers first, and of each the likeliest candidates."""

        def cut() -> Iterator[Batch]:
            for group, cutouts in self._waiting.items():
                items = list(cutouts.items())
                for number in range(math.ceil(len(items) / _PER_JOB)):
                    yield Batch(self._costs[group] / (1 + number), dict(items[number * _PER_JOB :][:_PER_JOB]))

        return sorted(cut(), key=lambda batch: -batch.cost)
