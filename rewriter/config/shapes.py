"""Reads shapes as people type them, for this tool or for trtexec."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from rewriter.errors import InputError

ShapeSet = dict[str, tuple[int, ...]]

_SEPARATOR = r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*|\s+"
_SIZES = rf"\[[^\]:]*\]|\([^):]*\)|scalar|[0-9]+(?:(?:{_SEPARATOR})[0-9]+)*"
# A name and its sizes, where another name follows.
_LEADING_SHAPE = re.compile(rf"""((?:'[^']+'|"[^"]+"|.+?):\s*(?:{_SIZES}))(?:\s*[,;]\s*|\s+)(?=.+:)""")


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """NAME:1x3x224x224, NAME:1,3,224,224, NAME:[1, 3, 224, 224] or NAME:scalar. The name may contain colons."""
    name, _, sizes = text.rpartition(":")
    sizes = sizes.strip().removesuffix(",")
    if sizes[:1] + sizes[-1:] in ("[]", "()"):
        sizes = sizes[1:-1].strip().removesuffix(",")
    parts = [] if sizes == "scalar" else re.split(_SEPARATOR, sizes.strip())
    if not name or not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts):
        raise InputError(f"cannot read the shape '{text}': write NAME:1x3x224x224, with sizes above 0")
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":  # as trtexec wants a name with colons
        name = name[1:-1]
    return name, tuple(map(int, parts))


def _separated(text: str) -> Iterator[str]:
    """The shapes in "a:1x3,b:1x4"."""
    while match := _LEADING_SHAPE.match(text):
        yield match[1]
        text = text[match.end() :]
    yield text


def parse_shapes(texts: Iterable[str]) -> list[ShapeSet]:
    """One set of shapes for each time that a name is repeated. A name given once is in every set."""
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in (parse_shape(part) for text in texts for part in _separated(text)):
        by_name.setdefault(name, []).append(shape)
    count = max(map(len, by_name.values()), default=0)
    for name, shapes in by_name.items():
        if len(shapes) not in (1, count):
            raise InputError(f"input '{name}' has {len(shapes)} shapes where another has {count}; give 1 or {count}")
    return [{name: shapes[i % len(shapes)] for name, shapes in by_name.items()} for i in range(count)]


def typed(name: str, shape: Sequence[int]) -> str:
    """A shape as `parse_shapes` reads it."""
    return f"{name}:{'x'.join(map(str, shape)) or 'scalar'}"


def _require_order(smaller: ShapeSet, larger: ShapeSet) -> None:
    for name in smaller.keys() & larger.keys():
        if any(low > high for low, high in zip(smaller[name], larger[name], strict=False)):
            pair = f"{typed(name, smaller[name])} exceeds {typed(name, larger[name])}"
            raise InputError(f"the shapes must grow from min to opt to max, but {pair}")


def with_profile(
    shapes: Sequence[ShapeSet], least: Sequence[ShapeSet], best: Sequence[ShapeSet], most: Sequence[ShapeSet]
) -> list[ShapeSet]:
    """The sets of shapes with those of an optimization profile. The one to optimize for comes first."""
    if max(len(least), len(best), len(most)) > 1:
        raise InputError("--min-shapes, --opt-shapes and --max-shapes each take one shape for each input")
    if not best and not shapes:
        raise InputError("--min-shapes and --max-shapes need --opt-shapes, the size to optimize for")
    usual = {**(shapes[0] if shapes else {}), **(best[0] if best else {})}
    for bound in least:
        _require_order(bound, usual)
    for bound in most:
        _require_order(usual, bound)
    sets = [usual]
    for each in (*shapes, *least, *most):
        if (whole := usual | each) not in sets:
            sets.append(whole)
    return sets
