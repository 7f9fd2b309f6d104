"""Reads shapes as people type them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rewriter.errors import InputError

_SEPARATOR = re.compile(r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*|\s+")
_ANOTHER_SHAPE = re.compile(r":\s*[\[(]?[0-9][0-9x, ]*[\])]?[,; ]\s*[^\s0-9]")


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """NAME:1x3x224x224, NAME:1,3,224,224 or NAME:[1, 3, 224, 224]. The name may contain colons."""
    name, _, sizes = text.rpartition(":")
    sizes = sizes.strip()
    if sizes[:1] + sizes[-1:] in ("[]", "()"):
        sizes = sizes[1:-1].strip().removesuffix(",")
    parts = _SEPARATOR.split(sizes.strip())
    if not name or not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts):
        raise InputError(f"cannot read the shape '{text}': write NAME:1x3x224x224, with sizes above 0")
    if _ANOTHER_SHAPE.search(name):
        raise InputError(f"'{text}' holds several shapes; give one --shape for each input")
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":  # as trtexec wants a name with colons
        name = name[1:-1]
    return name, tuple(map(int, parts))


def parse_shapes(texts: Iterable[str]) -> list[dict[str, tuple[int, ...]]]:
    """One set of shapes for each time that a name is repeated. A name given once is in every set."""
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in map(parse_shape, texts):
        by_name.setdefault(name, []).append(shape)
    count = max(map(len, by_name.values()), default=0)
    for name, shapes in by_name.items():
        if len(shapes) not in (1, count):
            raise InputError(f"input '{name}' has {len(shapes)} shapes where another has {count}; give 1 or {count}")
    return [{name: shapes[i % len(shapes)] for name, shapes in by_name.items()} for i in range(count)]
