"""What a pass is, and what it yields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rewriter.graph.edit import Edit
from rewriter.graph.model import Graph
from rewriter.graph.node import Node
from rewriter.targets.base import Target


@dataclass(frozen=True)
class Context:
    """The run's target, and the channel multiple if the user fixed one."""

    target: Target
    multiple: int | None = None


@dataclass(frozen=True)
class Candidate:
    """A legal rewrite of `nodes`, which `build` writes into an edit.

    Candidates with the same first node are alternatives for one site: at most one is applied, and `--force` takes the
    first. `params` tells them apart in plans, so it must not depend on the weights' values. `kind` is a finer name
    than the pass's, for targets that trust only some kinds of a rewrite. A `late` candidate is offered only after
    every pass has had one turn, since another pass may serve the site better.
    """

    nodes: Sequence[Node]
    build: Callable[[Edit], None]
    summary: str
    params: Mapping[str, int | str] = field(default_factory=dict)
    kind: str = ""
    late: bool = False


@dataclass(frozen=True)
class Refusal:
    """Why a pass offers nothing for a node. `code` is stable; `message` is for people."""

    node: Node
    code: str
    message: str


class Pass(ABC):
    """Says what is legal; whether it pays is decided elsewhere. Its name is that of its entry point."""

    summary: str = ""
    order: int = 50  # passes run by rising order, then by name

    @abstractmethod
    def propose(self, graph: Graph, context: Context) -> Iterable[Candidate | Refusal]:
        """Read one scope of the model, without changing it. It must not propose to rewrite its own result again."""
