"""Everything that decides a run, as one typed value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from rewriter.engine.discovery import Selection
from rewriter.engine.plan import Plan
from rewriter.errors import InputError
from rewriter.files import PathLike
from rewriter.graph.inputs import Shapes
from rewriter.pass_api.contract import Context
from rewriter.targets.base import Judge
from rewriter.targets.catalog import judge_for

_MAX_MULTIPLE = 1024


@dataclass(frozen=True)
class Settings:
    """The keywords of `optimize` and `check`, which are also the flags of their commands."""

    target: str = "tensorrt"
    precision: str = "fp16"
    tensorrt_version: str | None = None
    dla_limits: Mapping[str, int] | None = None

    passes: Selection | None = None
    skip: Selection = ()
    multiple: int | None = None
    shapes: Shapes | None = None
    static: bool = False

    force: bool = False
    plan: Plan | PathLike | None = None
    tune: bool = False
    tune_budget: float = 180
    tune_cache: PathLike | None = None

    verify: bool = True
    inputs: Any = None
    reproducer: PathLike | None = None
    to_fp16: bool = False

    bench: bool = False
    plugins: Sequence[str] = ()
    trtexec: Sequence[str] | None = None
    progress: bool = False

    ignore: Sequence[str] = ()
    errors: Sequence[str] = ()
    trtexec_log: PathLike | None = None

    def __post_init__(self) -> None:
        if sum((self.force, self.tune, self.plan is not None)) > 1:
            raise InputError("--force, --tune and --plan each decide what is applied; give only one")
        multiple = self.multiple
        if multiple is not None and not (isinstance(multiple, int) and 1 <= multiple <= _MAX_MULTIPLE):
            raise InputError(f"the channel multiple must be a whole number from 1 to {_MAX_MULTIPLE}, not {multiple!r}")

    @staticmethod
    def of(values: Mapping[str, Any]) -> Settings:
        """From those of the values that are settings."""
        return Settings(**{field.name: values[field.name] for field in fields(Settings) if field.name in values})

    def judge(self) -> Judge:
        return judge_for(self.target, self.precision, self.tensorrt_version, self.dla_limits)

    def context(self, judge: Judge) -> Context:
        return Context(judge.target, self.multiple)
