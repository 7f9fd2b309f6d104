"""Everything that decides a run, as one typed value."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from rewriter.config import borders
from rewriter.config.choices import is_dla, share
from rewriter.config.tolerances import Tolerance
from rewriter.engine.discovery import Selection
from rewriter.engine.plan import Plan
from rewriter.errors import InputError
from rewriter.files import PathLike
from rewriter.graph.inputs import Shapes, given_sets
from rewriter.pass_api.contract import REVISION, Context
from rewriter.targets.base import Judge
from rewriter.targets.catalog import judge_for

_MAX_MULTIPLE = 1024


@dataclass(frozen=True)
class Settings:
    """The keywords of `optimize` and `check`, which are also the flags of their commands.

    Two have no flag:
        progress: show progress on standard error, as the commands do in a terminal.
        reproducer: a folder for a small pair of models and inputs that show the fault, if verification fails.
    """

    target: str = "tensorrt"
    precision: str | None = None  # until the model decides it
    tensorrt_version: str | None = None
    dla_limits: Mapping[str, int] | None = None

    passes: Selection | None = None
    skip: Selection = ()
    multiple: int | None = None
    shapes: Shapes | None = None
    static: bool = False
    outputs: Sequence[str] | None = None
    constant_weights: bool = False
    fit_int8: bool = False
    min_dla_share: float | str | None = None
    max_dla_subgraphs: int | None = None

    output: PathLike | None = None
    report: PathLike | None = None
    save_plan: PathLike | None = None
    calibration_cache: PathLike | None = None
    save_engine: PathLike | None = None

    force: bool = False
    plan: Plan | PathLike | None = None
    revision: int = REVISION  # only a plan sets it
    opset: int | None = None  # to raise the model to, as a repair or a plan asks
    tune: bool = False
    tune_budget: float = 180
    tune_cache: PathLike | None = None

    verify: bool = True
    inputs: Any = None
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    reproducer: PathLike | None = None
    to_fp16: bool = False
    to_bf16: bool = False
    keep_fp32: Sequence[str] = ()

    input_type: Mapping[str, str] = field(default_factory=dict)
    output_type: Mapping[str, str] = field(default_factory=dict)
    input_layout: Mapping[str, str] = field(default_factory=dict)
    bgr: Sequence[str] = ()
    mean: Mapping[str, Sequence[float]] = field(default_factory=dict)
    std: Mapping[str, Sequence[float]] = field(default_factory=dict)

    bench: bool = False
    plugins: Sequence[str] = ()
    trtexec: Sequence[str] | None = None
    progress: bool = False

    ignore: Sequence[str] = ()
    errors: Sequence[str] = ()
    trtexec_log: PathLike | None = None
    parse: bool = False
    fix: bool = False

    def __post_init__(self) -> None:
        if sum((self.force, self.tune, self.plan is not None)) > 1:
            raise InputError("--force, --tune and --plan each decide what is applied; give only one")
        if self.tune and not (isinstance(self.tune_budget, int | float) and 0 < self.tune_budget < math.inf):
            raise InputError(f"--tune-budget must be a positive number of seconds, not {self.tune_budget!r}")
        if self.tune and is_dla(self.target) and self.trtexec is None:
            raise InputError('--tune would time the GPU; for a DLA, give --trtexec "trtexec --useDLACore=0 ..."')
        if not isinstance(self.tune_cache, str | os.PathLike | None):
            raise InputError(f"'tune_cache' must be the path of a file, not {self.tune_cache!r}")
        if self.to_fp16 and self.to_bf16:
            raise InputError("--to-fp16 and --to-bf16 each give the model a type; give only one")
        if self.keep_fp32 and not self.narrowing and self.plan is None:
            raise InputError("--keep-fp32 spares nodes from a conversion; give --to-fp16 or --to-bf16 too")
        multiple = self.multiple
        if multiple is not None and not (isinstance(multiple, int) and 1 <= multiple <= _MAX_MULTIPLE):
            raise InputError(f"the channel multiple must be a whole number from 1 to {_MAX_MULTIPLE}, not {multiple!r}")
        for key in ("output", "report", "save_plan", "calibration_cache", "save_engine"):
            if not isinstance(getattr(self, key), str | os.PathLike | None):
                raise InputError(f"'{key}' must be the path of a file to write, not {getattr(self, key)!r}")
        if not all(isinstance(name, str) for name in self.outputs or ()):
            raise InputError(f"'outputs' must be names of tensors, not {self.outputs!r}")
        if self.min_dla_share is not None:
            share(self.min_dla_share)
        most = self.max_dla_subgraphs
        if most is not None and not (isinstance(most, int) and most >= 1):
            raise InputError(f"the greatest number of DLA subgraphs must be a whole number above 0, not {most!r}")

    @staticmethod
    def of(values: Mapping[str, Any]) -> Settings:
        """From those of the values that are settings."""
        given = {each.name: values[each.name] for each in fields(Settings) if each.name in values}
        given |= {key: borders.read(key, given.get(key) or ()) for key in borders.KEYS}
        given["keep_fp32"] = borders.texts("keep_fp32", given.get("keep_fp32") or ())
        if isinstance(given.get("shapes"), str):
            given["shapes"] = given_sets(given["shapes"])
        if isinstance(given.get("outputs"), str):
            given["outputs"] = [name.strip() for name in given["outputs"].split(",")]
        if type(given.get("tensorrt_version")) is int:
            given["tensorrt_version"] = str(given["tensorrt_version"])
        return Settings(**given)

    @property
    def narrowing(self) -> str | None:
        """The type that the model is converted to."""
        return "fp16" if self.to_fp16 else "bf16" if self.to_bf16 else None

    def judge(self, usual_precision: str = "fp16") -> Judge:
        if not is_dla(self.target) and (self.min_dla_share, self.max_dla_subgraphs) != (None, None):
            raise InputError("--min-dla-share and --max-dla-subgraphs need --target orin-dla or xavier-dla")
        has_quantizers = usual_precision == "int8" and self.calibration_cache is None
        precision = self.precision or usual_precision
        return judge_for(self.target, precision, self.tensorrt_version, self.dla_limits, has_quantizers)

    def context(self, judge: Judge) -> Context:
        return Context(judge.target, self.multiple, self.revision)
