"""The state of the walk that follows channel axes forward from the layers that have weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from rewriter.pass_api import Edit, Graph, Node

from .spaces import Layouts, Space


@dataclass(frozen=True)
class Port:
    """A tensor's channel axis, counted from the end, and what its extra channels hold.

    `filler` is their one value, or None if they are only known to be finite. Zero weights cancel both. An operator
    that could make them infinite or NaN gets no port, and so becomes a border.
    """

    space: Space
    axis: int
    filler: float | None = 0.0


Rewrite = Callable[[Layouts, Edit, list[str]], Sequence[str]]  # see `Carrier.step`


@dataclass(frozen=True)
class Step:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    rewrite: Rewrite

    @cached_property
    def spaces(self) -> list[Space]:
        """Ask only once the walk is over, as spaces are merged until then."""
        return [port.space.root for port in (*self.inputs.values(), *self.outputs.values())]


def copying(node: Node, inputs: dict[str, Port], result: Port, constants: Mapping[int, Port]) -> Step:
    """The step of a node that stays as it is, but for the `constants`, by place, which get their fillers."""

    def rewrite(layouts: Layouts, edit: Edit, operands: list[str]) -> list[str]:
        for place, port in constants.items():
            spread = partial(layouts(port.space).spread, axis=port.axis, fill=port.filler or 0)
            operands[place] = edit.weight(operands[place], spread)
        return edit.clone(node, operands)

    return Step(inputs, {node.outputs[0]: result}, rewrite)


@dataclass
class Analysis:
    graph: Graph
    pads_heads: bool
    ports: dict[str, Port] = field(default_factory=dict)
    steps: dict[Node, Step] = field(default_factory=dict)

    def take(self, name: str, axis: int, size: int) -> Port | None:
        """The port through which a node reads a tensor; None if the tensor is padded along another axis."""
        port = self.ports.get(name) or Port(Space(size, entered=True), axis)
        return port if port.axis == axis and port.space.size == size else None

    def add(self, node: Node, step: Step) -> None:
        self.steps[node] = step
        self.ports |= step.inputs | step.outputs

    def mark_exits(self) -> None:
        outputs = set(self.graph.outputs)
        for step in self.steps.values():
            for name, port in step.outputs.items():
                readers = [self.steps.get(reader) for reader in self.graph.consumers(name)]
                if name in outputs or not all(reader and name in reader.inputs for reader in readers):
                    port.space.root.left = True
