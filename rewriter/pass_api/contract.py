"""What a pass is, and what it yields."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from onnx import FunctionProto

from rewriter.config.choices import TARGETS
from rewriter.graph.node import Node
from rewriter.graph.traits import Traits
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.example import Example
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.target import Target


@dataclass(frozen=True)
class Context:
    """The run's target, and the channel multiple if the user fixed one."""

    target: Target
    multiple: int | None = None


@dataclass(frozen=True)
class Candidate:
    """A legal rewrite of `nodes`, which `build` writes into an edit.

    Candidates with the same first node are alternatives for one site: at most one is applied, and `--force` takes the
    first. `params` tells them apart in plans, so it must not depend on the weights' values. `kind` selects among the
    pass's `traits_by_kind`. A `late` candidate is offered only after every pass has had one turn, since another pass
    may serve the site better. Those of `nodes` that stay are what the rewrite relies on.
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
    """Says what is legal; whether it pays is decided elsewhere.

    A subclass's docstring is its text in `trt-rewriter passes NAME`. It may end in a section "Refusals:", with a line
    "code: meaning" for each code that only this pass gives.

    Attributes:
        name: what a pass that is given as an object is called; by default its class's name, as in "drop-second-relu".
            An installed pass is called as its entry point.
        summary: one line for `trt-rewriter passes`.
        example: what it does to a few nodes.
        phase: the phase at whose end it runs, such as "merges".
        order: for a pass without a phase, its place among the phases and among other such passes.
        targets: the targets that it serves; by default all.
        traits: what holds for its rewrites.
        traits_by_kind: what holds instead for the candidates of a kind.
        references: ONNX functions that say what its custom operators compute. Verification runs them; they are not
            written to the model.
    """

    name: str = ""
    summary: str = ""
    example: Example | None = None
    phase: str = ""
    order: int = 50
    targets: Sequence[str] = TARGETS
    traits: Traits = Traits()
    traits_by_kind: Mapping[str, Traits] = MappingProxyType({})
    references: Sequence[FunctionProto] = ()

    @abstractmethod
    def propose(self, graph: Graph, context: Context) -> Iterable[Candidate | Refusal]:
        """Read one scope of the model, without changing it. It must not propose to rewrite its own result again."""


def traits_of(rewrite: Pass, candidate: Candidate) -> Traits:
    return rewrite.traits_by_kind.get(candidate.kind, rewrite.traits)
