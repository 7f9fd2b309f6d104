"""The records that text, JSON and HTML all show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Remark:
    """What a pass did to a place ("applied"), could have done ("missed") or could not do ("refused"), and why."""

    kind: str
    pass_name: str
    code: str
    message: str
    node: str
    layers: tuple[str, ...] = ()  # the ids of the convolutions it concerns

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "pass": self.pass_name,
            "code": self.code,
            "message": self.message,
            "node": self.node,
        }


@dataclass(frozen=True)
class Step:
    """One applied rewrite."""

    pass_name: str
    round: int
    site: str
    node: str
    params: dict[str, int | str]
    summary: str

    def to_dict(self) -> dict[str, Any]:
        place = {"pass": self.pass_name, "round": self.round, "site": self.site, "node": self.node}
        return {**place, "params": self.params, "summary": self.summary}


@dataclass(frozen=True)
class Finding:
    """`severity` is "error" or "note". `fixable` says that `optimize` with the same settings removes it, also in place.

    A DLA rule has a `source`, and a `basis`: "documented" or "inferred".
    """

    code: str
    severity: str
    node: str
    message: str
    fix: str = ""
    fixable: bool = False
    source: str = ""
    basis: str = ""


@dataclass(frozen=True)
class Advice:
    """A command to run next, quoted for a POSIX shell, and what it is for."""

    why: str
    command: str
