"""What `check` finds in one model."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from rewriter.report.findings_text import as_text
from rewriter.report.records import Advice, Finding

FORMAT, VERSION = "trt-rewriter-check", 1


@dataclass(frozen=True)
class Findings:
    """The result of `check`, which is true if the model passed.

    `dla` is the predicted placement on a DLA, `estimate` the time on a GPU, and `next` the commands to run next.
    `int8` has the predicted precision of each layer, for a Q/DQ model on a GPU.
    """

    model: str
    target: str
    precision: str
    findings: list[Finding]
    dla: dict[str, Any] | None = None
    estimate: dict[str, Any] | None = None
    next: list[Advice] = field(default_factory=list)
    int8: dict[str, Any] | None = None

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """The versioned form; the command's JSON lists one for each model."""
        return {"format": FORMAT, "version": VERSION, **asdict(self), "passed": self.passed}

    def __str__(self) -> str:
        return as_text(self.to_dict())
