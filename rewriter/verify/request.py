"""What the user asked of a verification."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.config.tolerances import Tolerances
from rewriter.files import PathLike
from rewriter.graph.feeds import Feed
from rewriter.graph.inputs import Shapes
from rewriter.verify.original import Original


@dataclass(frozen=True)
class Request:
    """`precision` is that of the engine, and `is_converted` says that a conversion to 16 bits follows the rewrites.

    `original` is the user's model, if the one that was rewritten has another interface or opset.
    """

    shapes: Shapes | None = None
    feeds: Sequence[Feed] = ()
    tolerances: Tolerances = field(default_factory=Tolerances)
    precision: str = "fp16"
    is_converted: bool = False
    reproducer: PathLike | None = None
    progress: bool = False
    original: Original | None = None
