"""Channel spaces: which channel axes must be padded alike, and where the real channels then lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from rewriter.pass_api.internal import Array, round_up


@dataclass(eq=False)
class Space:
    """The channel axis of one or more tensors.

    It is either plain, in `groups` equal groups that are each padded at their end, or made of `parts` laid end to end,
    with each channel of a part standing `repeat` times.
    """

    size: int
    groups: int = 1
    parts: tuple[Space, ...] = ()
    repeat: int = 1
    is_head: bool = False  # of attention
    fixed: bool = False  # cannot be padded
    entered: bool = False  # padding it takes a Pad
    left: bool = False  # padding it takes a Slice
    merged: Space | None = None

    @property
    def root(self) -> Space:
        space = self
        while space.merged is not None:
            space.merged = space.merged.merged or space.merged
            space = space.merged
        return space

    def family(self) -> Iterator[Space]:
        """The space and all that it is made of."""
        seen, pending = set(), [self.root]
        while pending:
            space = pending.pop()
            if space not in seen:
                seen.add(space)
                yield space
                pending += [part.root for part in space.parts]


def unify(first: Space, second: Space) -> bool:
    """Tie two spaces together; False if no layout suits both."""
    a, b = first.root, second.root
    if a is b:
        return True
    a, b = (a, b) if a.parts else (b, a)
    if a.size != b.size or (a.parts and b.groups > 1) or b in a.family() or a in b.family():
        return False
    if b.parts:
        alike = a.repeat == b.repeat and [p.size for p in a.parts] == [p.size for p in b.parts]
        if not alike or not all(map(unify, a.parts, b.parts)):
            return False
    a.groups = math.lcm(a.groups, b.groups)
    a.fixed, a.entered, a.left = a.fixed or b.fixed, a.entered or b.entered, a.left or b.left
    b.merged = a
    return True


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the real channels lie among `size` padded ones."""

    positions: Array
    size: int

    @property
    def padded(self) -> bool:
        return self.size != len(self.positions)

    @property
    def at_end(self) -> bool:
        return bool(self.positions[-1] == len(self.positions) - 1)

    def of_one_group(self, groups: int) -> Layout:
        return self if groups == 1 else Layout(self.positions[: len(self.positions) // groups], self.size // groups)

    def spread(self, array: Array, axis: int, fill: float = 0) -> Array:
        if not self.padded:
            return array
        shape = list(array.shape)
        shape[axis] = self.size
        if not array.itemsize:  # a sketch asks only for the shape
            return np.empty(shape, array.dtype)
        result = np.full(shape, fill, array.dtype)
        real = slice(len(self.positions)) if self.at_end else self.positions
        result.swapaxes(axis, 0)[real] = array.swapaxes(axis, 0)
        return result


class Layouts:
    """The layout of every space for one multiple, with the spaces in `fixed` left as they are."""

    def __init__(self, multiple: int, fixed: set[Space]) -> None:
        self._multiple, self._fixed = multiple, fixed
        self._known: dict[Space, Layout] = {}

    def __call__(self, space: Space) -> Layout:
        root = space if space.merged is None else space.root
        if root not in self._known and not root.parts:
            self._known[root] = self._lay_out(root)
        if root in self._known:
            return self._known[root]
        pending = [root]
        while pending:
            missing = [part.root for part in pending[-1].parts if part.root not in self._known]
            if missing:
                pending += missing
            elif (last := pending.pop()) not in self._known:
                self._known[last] = self._lay_out(last)
        return self._known[root]

    def _lay_out(self, space: Space) -> Layout:
        if space.parts:
            parts = [self._known[part.root] for part in space.parts]
            offsets = list(accumulate((part.size for part in parts), initial=0))
            joined = np.concatenate([part.positions + offset for part, offset in zip(parts, offsets, strict=False)])
            if space.repeat > 1:
                joined = (joined[:, None] * space.repeat + np.arange(space.repeat)).reshape(-1)
            return Layout(joined, offsets[-1] * space.repeat)
        width = space.size // space.groups
        padded = width if space.fixed or space in self._fixed else round_up(width, self._multiple)
        return _in_groups(space.groups, width, padded)


@functools.lru_cache(256)
def _in_groups(groups: int, width: int, padded: int) -> Layout:
    return Layout((np.arange(groups)[:, None] * padded + np.arange(width)).reshape(-1), padded * groups)
