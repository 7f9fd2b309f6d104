"""What every target can answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from rewriter.graph.edit import Edit
    from rewriter.graph.geometry import Convolution
    from rewriter.graph.model import Model
    from rewriter.graph.tensors import Shape

# The channel multiples worth trying; Tensor Cores need the first (TensorRT's developer guide).
_MULTIPLES = {"fp16": (8, 16, 32, 64), "tf32": (8, 16, 32, 64), "int8": (32, 64)}


@dataclass(frozen=True)
class Verdict:
    """A cost model's opinion of an edit. `gain` only ranks the alternatives of one site."""

    pays: bool
    gain: float
    code: str
    message: str


@dataclass(frozen=True)
class Target(ABC):
    """Where, and in which precision, the engine will run."""

    name: str
    precision: str
    _judges_locally: ClassVar[bool] = False  # whether a verdict depends only on the edit and its neighbours

    @property
    def multiples(self) -> tuple[int, ...]:
        return _MULTIPLES[self.precision]

    @property
    def dla_limits(self) -> Mapping[str, int]:
        """A DLA's limits, under the names that `--dla-limit` takes. Empty for any other target."""
        return {}

    def buffer_fits(self, conv: Convolution, shape: Shape | None) -> bool:
        """Whether a convolution on an input of this shape fits the target's convolution buffer, if it has one."""
        return True

    @abstractmethod
    def _judge(self, edit: Edit, pass_name: str, kind: str) -> Verdict:
        """Compare the nodes that a finished edit removes with those that it adds."""

    def _placement(self, model: Model) -> dict[str, Any] | None:
        """For a DLA: the predicted `flops_share` and number of `subgraphs`."""
        return None

    def _notes(self, model: Model, applied: set[str]) -> list[str]:
        """Advice for the report, given the rewritten model and the passes that changed it."""
        return []
