"""Which trials to run: the user's data and shapes, and then made-up ones that reach every case within bounded work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from onnx import TensorProto

from rewriter.errors import InputError
from rewriter.graph.dims import Dim
from rewriter.graph.feeds import Feed
from rewriter.graph.inference import infer_samples
from rewriter.graph.inputs import real_inputs, show
from rewriter.graph.limits import MAX_VERIFIED_ELEMENTS
from rewriter.graph.tensors import numpy_type
from rewriter.verify import cases
from rewriter.verify.data import Indices, generate, with_gaps
from rewriter.verify.sizes import Size, Sized, Sizer, Tensors, is_long_enough, least_length, work
from rewriter.verify.trials import Trials

_GAPS = " with gaps"
# The kinds of data that follow the signed data of a size's first trial.
_THOROUGH, _BRIEF, _FRUGAL = ("signed" + _GAPS, "wide", "zero"), ("wide",), ("wide" + _GAPS,)
# In the estimated seconds of `work`:
_COSTLY = 0.25  # a run that takes longer gets few trials
_HEAVY = 1.0  # a run that takes longer is tried at shorter lengths
_FURTHER_SIZES = 0.1
_SEARCH = 30.0
_SWEEP = 0.25
_FEW_NODES = 200  # for which it is cheap to look for the shortest length of each axis


def describe(shapes: Sized) -> str:
    return " ".join(f"--shape {name}:{show(shape)}" for name, shape in shapes.items())


def _shortened(size: Size, dim: Dim, takes: Callable[[Size], bool]) -> Size:
    """The size with one dimension as short as the model allows."""

    def at(length: int) -> Size:
        return replace(size, fixed=(*size.fixed, (dim, length)))

    return at(least_length(lambda length: takes(at(length)), size.length))


class Schedule:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.terms, self.model = trials, trials.terms, trials.pair.a
        self.inputs, self.sizer = real_inputs(self.model), Sizer(self.model)
        self.accepted: list[Feed] = []  # one for each ordinary size at which the reference ran
        self.shortest: Feed | None = None
        self.skipped: list[str] = []  # what the user gave and could not be run
        self.done: list[Sized] = []
        self._seeds = itertools.count()
        self._tensors: dict[object, Tensors | None] = {}
        self._indices: dict[tuple[str, int], Indices] = {}
        self._uses_indices = True

    def run(self, given: Sequence[Sized], feeds: Sequence[Feed]) -> None:
        trials = self.trials
        for number, feed in enumerate(feeds, 1):
            if trials.trial(feed):
                self.accepted.append(feed)
            else:
                self.skipped.append(f"feed {number} of --inputs could not be run: {trials.failure}")
        own = [{name: value.shape for name, value in feed.items()} for feed in feeds[:1]]
        for name, info in self.inputs.items():
            if info.dtype in (0, TensorProto.STRING) or not all(name in each for each in given):
                trials.failure = f"no data can be made up for input '{name}'"
                self.skipped += [f"{describe(shapes)} could not be run: {trials.failure}" for shapes in given]
                return
        if feeds and not trials.passed:
            return
        for shapes in given:
            if not self._at(shapes):
                self.skipped.append(f"{describe(shapes)} could not be run: {trials.failure}")
        for shapes in own:
            self._at(shapes)
        if unranked := self.inputs.keys() - self.sizer.inputs.keys():
            trials.failure = trials.failure or f"no data can be made up for input '{min(unranked)}'"
        else:
            self._made_up_sizes()
        if self.done:
            cheapest = min(self.done[:2], key=self._work)
            self._switches(cheapest)
            self._sweep(cheapest)

    def _made_up_sizes(self) -> None:
        sizer = self.sizer
        is_heavy = self._work(sizer.shapes(next(sizer.round_sizes()))) > _HEAVY
        taken = self._first(sizer.round_sizes(is_heavy))
        if taken is None or all(info.static is not None for info in self.inputs.values()):
            return
        self._first(size for size in sizer.odd_sizes(taken) if sizer.shapes(size) != sizer.shapes(taken))
        if self.terms.lossy is not None or not self.trials.passed:
            return
        spent = 0.0
        for size in sizer.further_sizes(taken):
            spent += self._work(sizer.shapes(taken)) * size.batch * (1 + len(_BRIEF))
            if spent > _FURTHER_SIZES or self._work(sizer.shapes(size)) > _FURTHER_SIZES:
                break
            self._at(sizer.shapes(size), usual=sizer.shapes(taken))
        if sizer.lengths(taken):
            self._at_shortest(taken)

    def _first(self, sizes: Iterable[Size]) -> Size | None:
        """The first size that the reference takes, within a bound on the work for those that it refuses."""
        wasted = 0.0
        for size in sizes:
            shapes = self.sizer.shapes(size)
            if wasted and wasted + self._work(shapes) > _SEARCH:
                continue
            if self._at(shapes):
                return size
            wasted += min(self._work(shapes), _SEARCH / 10)
        return None

    def _at_shortest(self, taken: Size) -> None:
        sizer, usual = self.sizer, self.sizer.shapes(taken)

        def takes(size: Size) -> bool:
            shapes = sizer.shapes(size)
            return self._is_valid(shapes, usual) and self.trials.reference(self._feed(shapes, "zero")) is not None

        size = replace(taken, length=least_length(lambda length: takes(replace(taken, length=length)), taken.length))
        if len(sizer.lengths(size)) > 1 and self.model.node_count() <= _FEW_NODES:
            for dim in sizer.lengths(size):
                size = _shortened(size, dim, takes)
        count = len(self.accepted)
        self._at(sizer.shapes(size))
        if len(self.accepted) > count:
            self.shortest = self.accepted.pop()

    def _tensors_at(self, shapes: Sized) -> Tensors | None:
        key = tuple(shapes.items())
        if key not in self._tensors:
            try:
                self._tensors[key] = infer_samples(self.model, shapes)
            except InputError:
                self._tensors[key] = None
        return self._tensors[key]

    def _work(self, shapes: Sized) -> float:
        return work(self._tensors_at(shapes) or {})

    def _is_valid(self, shapes: Sized, usual: Sized) -> bool:
        tensors = self._tensors_at(shapes)
        return tensors is not None and is_long_enough(tensors, self._tensors_at(usual) or {})

    def _indices_at(self, shapes: Sized) -> dict[str, Indices]:
        if not self._uses_indices:
            return {}
        ranges = cases.index_ranges(self.model, self._tensors_at(shapes) or {})
        for name, length in ranges.items():
            if (name, length) not in self._indices:
                self._indices[name, length] = Indices(length, cases.changed_rows(self.model, self.trials.pair.b, name))
        return {name: self._indices[name, length] for name, length in ranges.items()}

    def _feed(self, shapes: Sized, kind: str) -> Feed:
        seed = next(self._seeds)
        feed = generate(self.inputs, shapes, kind.removesuffix(_GAPS), seed, self._indices_at(shapes))
        return with_gaps(feed, seed) if kind.endswith(_GAPS) else feed

    def _further_kinds(self, shapes: Sized) -> Sequence[str]:
        """One size that is quick to run gets all kinds of data, and a costly first size as many as fit in one feed."""
        if self._is_costly(shapes):
            return () if self.terms.brief or self.done else _FRUGAL
        return _THOROUGH if not self.terms.brief and all(map(self._is_costly, self.done)) else _BRIEF

    def _is_costly(self, shapes: Sized) -> bool:
        return self.terms.lossy is None and self._work(shapes) > _COSTLY

    def _opening(self, shapes: Sized) -> Feed | None:
        """The first trial at a size; returns its feed if the reference ran."""
        dealt = {indices: indices.dealt for indices in self._indices_at(shapes).values()}
        if self.trials.trial(feed := self._feed(shapes, "signed")):
            return feed
        for indices, count in dealt.items():
            indices.dealt = count
        if dealt and not self.done:  # an index may also be used in a way that allows less
            feed = generate(self.inputs, shapes, "signed", next(self._seeds), {})
            if self.trials.trial(feed):
                self._uses_indices = False
                return feed
        return None

    def _at(self, shapes: Sized, usual: Sized | None = None) -> bool:
        """All trials at one size; returns whether the reference takes it."""
        trials = self.trials
        if shapes in self.done:
            return True
        if usual is not None and not self._is_valid(shapes, usual):
            return False
        tensors = self._tensors_at(shapes) or {}
        largest = max((info.size or 0 for infos in tensors.values() for info in infos.values()), default=0)
        if largest > MAX_VERIFIED_ELEMENTS:
            trials.failure = f"a tensor would have {largest} elements, above the limit of {MAX_VERIFIED_ELEMENTS}"
            return False
        before, trials.saw_nan = trials.passed, False
        feed = self._opening(shapes)
        if feed is None:
            return False
        kinds = self._further_kinds(shapes)
        self.accepted.append(feed)
        self.done.append(shapes)
        for kind in kinds:
            trials.trial(self._feed(shapes, kind), counts=kind != "zero")
        if trials.passed == before or trials.saw_nan or trials.unproven():
            for kind in ("positive", "positive", "positive" + _GAPS):
                trials.trial(self._feed(shapes, kind))
        return True

    def _with_switches(self, shapes: Sized, setting: cases.Switches) -> Feed:
        fitted = {name: value.astype(numpy_type(self.inputs[name].dtype)) for name, value in setting.items()}
        return self._feed(shapes, "signed") | fitted

    def _switches(self, shapes: Sized) -> None:
        """A branch may take other sizes than the one that ran so far, so those are looked for too."""
        others = [self.sizer.shapes(size) for size in itertools.islice(self.sizer.round_sizes(), 14)]
        for setting in cases.switch_settings(self.model, shapes):
            fitting = [each for each in others if all(each.get(name) == v.shape for name, v in setting.items())]
            for each in (shapes, *fitting):
                is_affordable = each is shapes or (each.keys() == shapes.keys() and self._work(each) < _HEAVY)
                if is_affordable and self.trials.trial(self._with_switches(each, setting)):
                    self.trials.trial(self._with_switches(each, setting))
                    break

    def _sweep(self, shapes: Sized) -> None:
        """Go on through the rows of each table, as far as the work allows, and try negative indices once."""
        tables = self._indices_at(shapes).values()
        if not tables or self.terms.brief:
            return
        for _ in range(int(_SWEEP / self._work(shapes))):
            if all(table.dealt >= table.length for table in tables):
                break
            self.trials.trial(self._feed(shapes, "signed"))
        if self.model.graph.opset >= 11:
            self.trials.trial(self._feed(shapes, "backward"))
