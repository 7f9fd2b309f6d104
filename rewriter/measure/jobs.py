"""What can be asked of a timing backend, and what it answers."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rewriter.graph.tensors import Array, Shape

FIRST_WITH_LEVELS = (8, 6)  # the release of classic TensorRT whose builder has optimization levels


@dataclass(frozen=True)
class Job:
    """Models to time against each other. With several sets of shapes, one engine for each model serves them all."""

    models: tuple[Path, ...]
    shapes: tuple[dict[str, Shape], ...]
    precision: str = "fp16"
    inputs: Path | None = None
    profile: bool = False
    rounds: int = 15
    plugins: tuple[str, ...] = ()
    round_us: float = 1500.0  # a round repeats a model for about this long
    build_seconds: float | None = None  # the limit for one build, if it is not the backend's own
    progress: bool = False  # whether to show the builds on the terminal
    ranked: tuple[str, ...] = ()  # outputs that are not compared, as rounding can reorder them
    level: int | None = None  # classic TensorRT's builder optimization level, where it can be set
    timing_cache: Path | None = None  # a file for these builds alone, in place of the one that all builds share
    in_fp16: tuple[str, ...] = ()  # convolutions, inputs and outputs, for the installed builder if it has a choice
    keeps_engines: bool = False  # whether an engine is stored beside its model, for later jobs with that file
    deadline: float | None = None  # on the clock of `time.monotonic`; what is unfinished then has timed out
    returns_data: bool = False  # whether a timing has what its engine was given and gave

    def seconds_left(self, most: float) -> float:
        return most if self.deadline is None else max(min(most, self.deadline - time.monotonic()), 0)

    def kept_engine(self, model: Path, suffix: str = ".engine") -> Path | None:
        return model.with_suffix(suffix) if self.keeps_engines else None


@dataclass(frozen=True)
class LayerTime:
    """One layer of an engine; `info` is the engine inspector's record of it, and empty if there is none."""

    name: str
    microseconds: float
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Card:
    """A GPU's limits: its memory bandwidth, and the most that it computes without Tensor Cores."""

    bytes_per_s: float
    fp32_flops_per_s: float
    fp16_flops_per_s: float


@dataclass(frozen=True)
class Timing:
    """The result for one model of a job."""

    samples_us: tuple[tuple[float, ...], ...] = ()  # for each set of shapes, one figure a round
    error: str | None = None  # why there are no samples
    mismatch: float | None = None  # relative L2 error against the job's first model; None if nothing was compared
    layers: tuple[LayerTime, ...] = ()  # at the first set of shapes
    card: Card | None = None
    notes: tuple[str, ...] = ()
    timed_out: bool = False  # whether the error is only that the time was up
    is_halved: bool = False  # whether FP32 in the model was converted to FP16 for a strongly typed engine
    inputs: Mapping[str, Array] = field(default_factory=dict)  # at the first set of shapes, if the job asked for them
    outputs: Mapping[str, Array] = field(default_factory=dict)

    def median(self, shape_index: int = 0) -> float:
        return statistics.median(self.samples_us[shape_index])


class Backend(Protocol):
    """Something that times jobs. `identity` has the keys gpu, engine, version and driver."""

    identity: dict[str, str]
    workers: int

    def run(self, job: Job) -> list[Timing]:
        """One timing for each model. Blocks; up to `workers` calls from different threads proceed at once."""

    def __enter__(self) -> Backend:
        return self

    def __exit__(self, *exception: object) -> None:
        """End whatever outlives a job."""
        return None
