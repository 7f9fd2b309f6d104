"""Lines up the layers of two engines, which TensorRT names and fuses differently, by the convolutions in them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

COPIES, OTHERS = "Reformats and copies", "Layers without a convolution"


@dataclass
class Row:
    """Convolutions that share a layer in either engine; without any, `label` says what the row sums up."""

    label: str
    convolutions: list[str] = field(default_factory=list)
    us: list[float] = field(default_factory=lambda: [0.0, 0.0])


def _origin(name: str, convolutions: Collection[str], passes: Collection[str]) -> str | None:
    """The convolution that a node is, or was made from: new nodes are named ORIGINAL/PASS/..."""
    parts = name.split("/")
    stems = ("/".join(parts[:i]) for i, part in enumerate(parts) if part.partition("_")[0] in passes)
    return next((stem for stem in (name, *stems) if stem in convolutions), None)


def rows(report: Mapping[str, Any], profiles: Sequence[Mapping[str, Any]]) -> list[Row]:
    """The slowest first. Every layer is counted exactly once."""
    from networkx.utils import UnionFind

    convolutions = {convolution["node"] for convolution in report["convolutions"]}
    passes = {rewrite["pass"] for rewrite in report["rewrites"]}
    leaders = UnionFind()
    timed = []
    for side, profile in enumerate(profiles):
        for layer in profile["layers"]:
            nodes = () if layer["reformat"] else layer["nodes"]
            names = [name for node in nodes if (name := _origin(node, convolutions, passes)) is not None]
            leaders.union(*names)
            timed.append((side, layer, names))
    found: dict[tuple[bool, str], Row] = {}
    for side, layer, names in timed:
        label = leaders[names[0]] if names else COPIES if layer["reformat"] else OTHERS
        row = found.setdefault((bool(names), label), Row(label))
        row.convolutions += [name for name in dict.fromkeys(names) if name not in row.convolutions]
        row.us[side] += layer["us"]
    return sorted(found.values(), key=lambda row: -max(row.us))
