"""What the user asked of a verification."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.config.tolerances import Tolerances
from rewriter.files import PathLike
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes


@dataclass(frozen=True)
class Request:
    """`precision` is that of the engine, and `to_fp16` says that a conversion follows the rewrites."""

    shapes: Shapes | None = None
    feeds: Sequence[Feed] = ()
    tolerances: Tolerances = field(default_factory=Tolerances)
    precision: str = "fp16"
    to_fp16: bool = False
    reproducer: PathLike | None = None
    progress: bool = False
