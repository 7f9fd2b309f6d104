"""Passes that repair one node at a time, by the rows of the table of releases that it falls under."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rewriter.pass_api import Candidate, Context, Edit, Graph, Node, Pass, Refused, Target
from rewriter.pass_api.internal import Array, refused_forms

from ..common.releases import REQUIRED
from ..common.tensors import is_read
from .terms import Term

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


@dataclass(frozen=True)
class Place:
    """The node to repair. Indexing gives its inputs."""

    edit: Edit
    node: Node
    target: Target

    def __getitem__(self, index: int) -> Term:
        return Term(self.edit, self.node.inputs[index])

    def optional(self, index: int) -> Term | None:
        return self[index] if self.node.input(index) else None

    def inputs(self) -> list[Term | None]:
        return [self.optional(index) for index in range(len(self.node.inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attribute(name, default)

    def attributes(self, *names: str) -> dict[str, Any]:
        return {name: self.node.attribute(name) for name in names}

    def value(self, index: int, what: str) -> Array:
        """An input that must be constant."""
        value = self[index].value
        if value is None:
            raise Refused("not-constant", f"its {what} is computed at run time")
        return value

    def gives(self, index: int) -> bool:
        """Whether an output is read."""
        return any(name and is_read(self.edit.graph, name) for name in self.node.outputs[index : index + 1])

    def copy(self, *inputs: Term | None, **attributes: Any) -> list[Term]:
        """The results of the node on other inputs. An attribute that is None is removed."""
        names = [each.name if each else "" for each in inputs]
        while names and not names[-1]:
            names.pop()
        return [Term(self.edit, name) for name in self.edit.clone(self.node, names, **attributes)]

    def restated(self, **attributes: Any) -> list[Term]:
        return self.copy(*self.inputs(), **attributes)


Results = Term | Sequence[Term | None]  # in the order of the node's outputs
Writer = Callable[[Place], Results]


def unsupported(what: str) -> Refused:
    return Refused("unsupported-operator", f"{what} is not covered")


class Repair(Pass):
    """`writers` has what stands in for a node, by the key of a row or, where one row has many, by the operator.

    `how` completes the sentence for a rewrite. `ops` is the operators that the keys do not name.
    """

    traits = REQUIRED
    writers: ClassVar[Mapping[str, Writer]]
    ops: ClassVar[frozenset[str]] = frozenset()
    how: ClassVar[str]

    def writer(self, graph: Graph, node: Node, key: str) -> Writer | None:
        return self.writers.get(key) or (self.writers.get(node.op) if key == "onnxruntime/operator" else None)

    def scans(self, graph: Graph) -> Iterator[Node]:
        ops = self.ops | {key.partition("/")[0] for key in self.writers}
        return (node for node in graph.nodes if node.op in ops)

    def propose(self, graph: Graph, context: Context) -> Iterator[Candidate]:
        for node in self.scans(graph):
            writers = (self.writer(graph, node, key) for key in refused_forms(graph, node, context.target))
            write = next(filter(None, writers), None)
            if write is not None and any(name and is_read(graph, name) for name in node.outputs):
                summary = f"{node.op.rpartition('::')[2]} {self.how}"
                yield Candidate([node], partial(_build, write, node, context.target), summary)


def _build(write: Writer, node: Node, target: Target, edit: Edit) -> None:
    """A writer that gives no result has replaced tensors itself."""
    place = Place(edit, node, target)
    written = write(place)
    results = [written] if isinstance(written, Term) else list(written)
    for index, name in enumerate(node.outputs if results else ()):
        result = results[index] if index < len(results) else None
        if place.gives(index):
            if result is None:
                raise unsupported(f"its output '{name}'")
            edit.replace(name, result.name)
