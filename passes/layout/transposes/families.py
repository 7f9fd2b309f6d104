"""Groups the tensors that hold the same data with their axes in another order, or with other axes of size 1."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache

from rewriter.pass_api import Graph, Node, arguments, is_weight, operators

from ..moves import Layout

# For each axis of a tensor, the axis of its family's root that it is; None for an axis of size 1.
View = tuple[int | None, ...]

_REMEMBERED = 1024  # results of each function of views; a model has few distinct ones
_DYNAMIC = 32  # stands for a dynamic dimension in sizes, so that the candidates are the same for any --shape


@dataclass(eq=False)
class Family:
    """A tensor, and all that Transposes and reshapes around axes of size 1 make of it."""

    root: str
    size: int  # a family of size 0 stays as it is, as a Reshape cannot spell that
    views: dict[str, View]
    relayouts: list[Node] = field(default_factory=list)
    transposes: int = 0  # those of the relayouts that move data
    uses: list[tuple[Node | None, str]] = field(default_factory=list)  # each reader and its tensor; None for an output
    shapes: list[Node] = field(default_factory=list)  # the Shape nodes, which any member can serve


@lru_cache(_REMEMBERED)
def order_of(view: View) -> View:
    """Two views with the same order differ only by a reshape."""
    return tuple(axis for axis in view if axis is not None)


@lru_cache(_REMEMBERED)
def arranged(view: View, layout: Layout) -> View:
    return tuple(None if axis is None else view[axis] for axis in layout)


@lru_cache(_REMEMBERED)
def layout_between(view: View, wanted: View) -> Layout:
    """The layout that makes `wanted` of `view`. It drops no axis: surplus ones of size 1 keep their places."""
    units = [axis for axis, source in enumerate(view) if source is None]
    layout: list[int | None] = []
    for source in wanted:
        if source is not None:
            layout.append(view.index(source))
        else:
            layout.append(units.pop(0) if units else None)
    for axis in units:
        layout.insert(axis, axis)
    return tuple(layout)


def _squeezed(graph: Graph, node: Node, view: View) -> View | None:
    """Read from the node's axes, for a result whose dynamic sizes go by other names than its input's."""
    dropped = arguments.axes(graph, node)
    if not dropped or any(view[axis] is not None for axis in dropped):
        return None
    return tuple(source for axis, source in enumerate(view) if axis not in dropped)


class Families:
    """The families of one scope. `several` has those with more than one member."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._of: dict[str, Family] = {}
        self._relayouts: set[Node] = set()
        self._complete: set[Family] = set()
        self.several = list(dict.fromkeys(filter(None, map(self._join, graph.nodes))))
        for family in self.several:
            self.of(family.root)

    def of(self, name: str) -> Family:
        """The family of a tensor whose rank is known."""
        family = self._found(name)
        if family not in self._complete:
            self._complete.add(family)
            self._note_readers(family)
        return family

    def _found(self, name: str) -> Family:
        if name not in self._of:
            shape = self.graph.info(name).shape or ()
            size = math.prod(dim if isinstance(dim, int) else _DYNAMIC for dim in shape)
            view = tuple(None if dim == 1 else axis for axis, dim in enumerate(shape))
            self._of[name] = Family(name, size, {name: view})
        return self._of[name]

    def _note_readers(self, family: Family) -> None:
        for name in family.views:
            if self.graph.is_output(name):
                family.uses.append((None, name))
            for reader in self.graph.consumers(name):
                if reader.op == "Shape":
                    family.shapes.append(reader)
                elif reader not in self._relayouts or reader.inputs[0] != name:
                    family.uses.append((reader, name))

    def _join(self, node: Node) -> Family | None:
        """If the node is a relayout, add its output to the family of its input."""
        if node.op != "Transpose" and node.op not in operators.RESHAPES:
            return None
        graph, source, result = self.graph, node.inputs[0], node.outputs[0]
        before, after = graph.info(source).shape or (), graph.info(result).shape or ()
        if min(len(before), len(after)) < 2 or 0 in before or is_weight(graph, source):
            return None
        family = self._found(source)
        view, root = family.views[source], graph.info(family.root).shape or ()
        axes = [axis for axis in view if axis is not None]
        if node.op == "Transpose":
            made = arranged(view, tuple(arguments.permutation(graph, node)))
        elif axes and [root[axis] for axis in axes] == [dim for dim in after if dim != 1]:
            made = tuple(None if dim == 1 else axes.pop(0) for dim in after)
        elif axes and node.op == "Squeeze" and (squeezed := _squeezed(graph, node, view)):
            made = squeezed
        else:
            return None
        family.views[result] = made
        family.relayouts.append(node)
        family.transposes += order_of(made) != order_of(view)
        self._of[result] = family
        self._relayouts.add(node)
        return family
