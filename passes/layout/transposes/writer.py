"""Writes a region in its new layout, with the relayouts that its families still need."""

from __future__ import annotations

from rewriter.pass_api import Edit, Node, Refused

from .families import Family, View, arranged, layout_between, order_of
from .search import Region


def write(region: Region, edit: Edit) -> None:
    _Writer(region, edit).write()


def layout_name(region: Region) -> str:
    """For params: the layout of the region's first node, as in "0,3,1,2". A further axis of size 1 is a dash."""
    for move in region.moves.values():
        return ",".join("-" if axis is None else str(axis) for axis in next(iter(move.ports.values())))
    return ""


class _Writer:
    def __init__(self, region: Region, edit: Edit) -> None:
        self.region, self.edit = region, edit
        self.families = {name: family for family in region.families for name in family.views}
        self.made: dict[Family, dict[View, str]] = {}
        going = {name for node in region.moves for name in node.outputs}
        going.update(node.outputs[0] for family in region.families for node in family.relayouts)
        ports = {(node, name) for node, move in region.moves.items() for name in move.ports}
        others = [name for family in region.families for reader, name in family.uses if (reader, name) not in ports]
        self.wanted = dict.fromkeys(name for name in others if name in going)  # still read in their own layout
        shapes = [node for family in region.families for node in family.shapes]
        self.shapes = {n.outputs[0]: n for n in shapes if n.inputs[0] in going and n.inputs[0] not in self.wanted}

    def write(self) -> None:
        edit = self.edit
        if not self.wanted and not self.shapes:
            raise Refused("unused", "nothing reads its results")
        for node, move in self.region.moves.items():
            inputs = [self._twin(n, move.ports[n]) if n in move.ports else self._plain(n) for n in node.inputs]
            for name, twin in zip(node.outputs, move.write(edit, inputs), strict=True):
                family, sizes = self.families[name], edit.sizes(name)
                edit.declare(twin, [1 if axis is None else sizes[axis] for axis in move.ports[name]])
                self.made[family] = {arranged(family.views[name], move.ports[name]): twin}
        for name in (*self.wanted, *self.shapes):
            edit.replace(name, self._plain(name))
        edit.remove(self.region.moves)
        edit.remove(node for family in self.region.families for node in family.relayouts)

    def _twin(self, name: str, layout: View) -> str:
        family = self.families[name]
        return self._viewed(family, arranged(family.views[name], layout))

    def _plain(self, name: str) -> str:
        """What stands for a tensor in its own layout."""
        if name in self.shapes:
            return self._shape(self.shapes[name])
        family = self.families.get(name)
        return name if family is None else self._viewed(family, family.views[name])

    def _members(self, family: Family) -> dict[View, str]:
        """The views that exist so far; the first is the one that is computed."""
        if family not in self.made:
            root = self._plain(family.root) if family.root in self.shapes else family.root
            self.made[family] = {family.views[family.root]: root}
        return self.made[family]

    def _shape(self, node: Node) -> str:
        family = self.families[node.inputs[0]]
        view, source = next(iter(self._members(family).items()))
        sizes = self.edit.sizes(source)
        own = [1 if axis is None else sizes[view.index(axis)] for axis in family.views[node.inputs[0]]]
        return self.edit.ints(own[node.attribute("start", 0) : node.attribute("end")])

    def _viewed(self, family: Family, wanted: View) -> str:
        members = self._members(family)
        if wanted not in members:
            view = next((each for each in members if order_of(each) == order_of(wanted)), next(iter(members)))
            if order_of(view) != order_of(wanted) and len(view) != len(wanted):
                axes = iter(order_of(wanted))
                view = tuple(None if axis is None else next(axes) for axis in view)
                self._viewed(family, view)
            members[wanted] = self._converted(members[view], view, wanted)
        return members[wanted]

    def _converted(self, name: str, view: View, wanted: View) -> str:
        edit, sizes = self.edit, self.edit.sizes(name)
        # With two dynamic sizes, a Reshape's constant shape is ambiguous for an empty tensor.
        if order_of(view) == order_of(wanted) and sum(not isinstance(size, int) for size in sizes) < 2:
            return edit.reshape(name, [1 if axis is None else sizes[view.index(axis)] for axis in wanted])
        if len(view) == len(wanted):
            return edit.transpose(name, [axis for axis in layout_between(view, wanted) if axis is not None])
        for op, axes in (("Squeeze", _surplus(view, wanted)), ("Unsqueeze", _surplus(wanted, view))):
            if axes:
                name = edit.with_axes(op, name, axes)
        return name


def _surplus(view: View, other: View) -> list[int]:
    """The axes of size 1 that `view` has, and that `other`, which has the same order, lacks at that place."""
    axes, pending = [], list(other)
    for axis, source in enumerate(view):
        if source is not None:
            del pending[: pending.index(source) + 1]
        elif pending and pending[0] is None:
            del pending[0]
        else:
            axes.append(axis)
    return axes
