"""The candidates that wait to be timed, in the order of what is at stake, and the jobs that time them."""

from __future__ import annotations

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rewriter.graph.cutout import Cutout
from rewriter.graph.node import attributes_of
from rewriter.graph.tensors import FLOATS, Info
from rewriter.measure.bench import TOLERANCES
from rewriter.measure.jobs import Backend, Job, Timing
from rewriter.measure.statistics import ratio
from rewriter.targets.base import Verdict
from rewriter.tune.cache import Cache, Trial

NOT_TIMED = "not-timed"
_PER_JOB = 3  # candidates that share one build of the nodes they replace
_ROUNDS = 9
_UNLIKELY_LOSS = 0.3  # a candidate that is estimated to add this share of time is unlikely to win
_UNLIKELY_WEIGHT = 0.05


def signature(cutout: Cutout, after: bool) -> str:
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


def cache_key(cache: Cache, cutout: Cutout) -> str:
    return cache.key(signature(cutout, after=False), signature(cutout, after=True))


def _trial(before: Timing, after: Timing, precision: str) -> Trial:
    if before.timed_out or after.timed_out:
        return Trial(problem=NOT_TIMED, detail="its build takes longer than the budget")
    if before.error:
        return Trial(problem=NOT_TIMED, detail=f"its region does not build alone: {before.error}")
    if after.error:
        return Trial(problem="build-failed", detail=after.error)
    if (after.mismatch or 0) > TOLERANCES[precision]:
        return Trial(problem="wrong-numbers", detail=f"its engine is off by {after.mismatch:.2g}")
    return Trial(before.median(), after.median(), ratio(before.samples_us[0], after.samples_us[0]).low)


@dataclass(frozen=True)
class Batch:
    """Candidates that replace the same nodes, to be timed against them in one job."""

    priority: float
    cutouts: Mapping[str, Cutout]  # by cache key

    def measure(self, backend: Backend, precision: str, build_seconds: float) -> dict[str, Trial]:
        first = next(iter(self.cutouts.values()))
        protos = [first.model(False, first.samples)]
        protos += [cutout.model(True, cutout.samples) for cutout in self.cutouts.values()]
        shapes = {value.name: first.samples[value.name].static or () for value in protos[0].graph.input}
        with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as folder:
            paths = tuple(Path(folder, f"{number}.onnx") for number in range(len(protos)))
            for path, proto in zip(paths, protos, strict=True):
                path.write_bytes(proto.SerializeToString())
            job = Job(paths, (shapes,), precision, rounds=_ROUNDS, build_seconds=build_seconds)
            before, *afters = backend.run(job)
        return {key: _trial(before, after, precision) for key, after in zip(self.cutouts, afters, strict=True)}


@dataclass
class _Entry:
    key: str
    cutout: Cutout
    verdict: Verdict
    sites: int = 1  # identical sites share one timing

    @property
    def is_unlikely(self) -> bool:
        return -self.verdict.gain_us > _UNLIKELY_LOSS * self.verdict.before_us

    @property
    def priority(self) -> float:
        """The estimated time that its timing decides on, discounted if it will hardly win."""
        at_stake_us = self.verdict.before_us * self.sites
        return at_stake_us * _UNLIKELY_WEIGHT if self.is_unlikely else at_stake_us


class Queue:
    """Collects the untimed candidates of one rewriting of the model."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._counted: set[tuple[Hashable, str]] = set()
        self._groups: dict[Hashable, list[_Entry]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, site: Hashable, key: str, cutout: Cutout, verdict: Verdict) -> None:
        """`site` is the same for a place that is offered again in a later round."""
        if key not in self._entries:
            entry = self._entries[key] = _Entry(key, cutout, verdict)
            # An unlikely candidate does not ride along with a likely one: its build would delay the next site's.
            self._groups[site, signature(cutout, after=False), tuple(cutout.inputs), entry.is_unlikely].append(entry)
        elif (site, key) not in self._counted:
            self._entries[key].sites += 1
        self._counted.add((site, key))

    def batches(self) -> list[Batch]:
        """The costliest layers first, and of each the likeliest candidates."""
        batches = []
        for group in self._groups.values():
            entries = sorted(group, key=lambda entry: entry.verdict.gain_us, reverse=True)
            for number, start in enumerate(range(0, len(entries), _PER_JOB), 1):
                chosen = entries[start : start + _PER_JOB]
                priority = max(entry.priority for entry in chosen) / number
                batches.append(Batch(priority, {entry.key: entry.cutout for entry in chosen}))
        return sorted(batches, key=lambda batch: batch.priority, reverse=True)
