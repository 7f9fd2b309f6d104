"""What a Resize does to the height and the width of a map, and whether the DLA takes it as it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rewriter.pass_api import Graph, Node, Refused, arguments

from ..common.tensors import is_float


@dataclass(frozen=True)
class Stretch:
    """The lengths of an axis. `scale` places the samples, and need not be their ratio if the Resize states it."""

    before: int
    after: int
    scale: float


def described(node: Node, height: Stretch, width: Stretch) -> str:
    return f"{node.op} from {height.before}x{width.before} to {height.after}x{width.after}"


def is_map(graph: Graph, name: str) -> bool:
    return graph.info(name).rank == 4 and is_float(graph, name) and not graph.is_constant(name)


def is_native(graph: Graph, node: Node, limits: Mapping[str, int]) -> bool:
    resizing = arguments.resizing(graph, node)
    mode, scales = resizing.mode, resizing.scales or []
    if not resizing.has_dla_grid:
        return False
    is_whole = all(scale.is_integer() and 1 <= scale <= limits[f"resize_{mode}"] for scale in map(float, scales))
    return scales[:2] == [1, 1] and is_whole and len(node.attribute("axes", scales)) == 4


def stretches(graph: Graph, node: Node, scales: list[float] | None = None) -> list[Stretch]:
    """For H and W, of a node that makes a map of another size from its first input."""
    before, after = graph.info(node.inputs[0]).static, graph.info(node.outputs[0]).static
    if before is None or after is None:
        raise Refused("dynamic-shape", "its shapes are not fixed; use --static")
    if len(after) != 4 or before[:2] != after[:2] or 0 in before + after or (scales and scales[:2] != [1, 1]):
        raise Refused("not-spatial", "it does not resize the height and the width alone")
    return [Stretch(before[i], after[i], scales[i] if scales else after[i] / before[i]) for i in (2, 3)]


def plain_resizing(graph: Graph, node: Node) -> arguments.Resizing:
    resizing = arguments.resizing(graph, node)
    if not resizing.is_plain or node.attribute("antialias"):
        raise Refused("unsupported-resize", "it crops, antialiases or keeps the aspect ratio")
    if resizing.by == "scales" and resizing.scales is None:
        raise Refused("dynamic-shape", "its scales are computed at run time")
    return resizing
