"""Tells a rewrite that only moves data and weights from one that can round otherwise than the original."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from rewriter.graph import operators
from rewriter.graph.cutout import Cutout
from rewriter.graph.node import Node, reads_of
from rewriter.graph.ranges import MAXIMA, MEANS, MOVES
from rewriter.graph.tensors import Array

# These make no value that their input lacks, or only a mean of some, which can neither overflow nor cancel.
_BENIGN = MOVES | MAXIMA | MEANS | operators.QUANTIZERS | {"Cast", "Concat", "Max", "Min", "Pad", "Relu", "Where"}
_OF_SIZES = ("Constant", "ConstantOfShape", "Range", "Shape", "Size")


def _links(nodes: Sequence[Node], data: Collection[str]) -> set[tuple[str, ...]]:
    """For each node that computes on the data: its operator, and those whose results reach it."""
    sources: dict[str, set[str]] = {name: {"input"} for name in data}
    found: set[tuple[str, ...]] = set()
    for node in nodes:
        reaching = [sources[name] for name in node.inputs if name in sources]
        if not reaching or node.op in _OF_SIZES:
            continue
        kinds = set().union(*reaching)
        if node.op not in _BENIGN:
            kind = "layer" if node.op in operators.WEIGHTED else node.op
            found.update((kind, source, str(len(reaching))) for source in kinds)
            kinds = {kind}
        sources.update(dict.fromkeys(node.outputs, kinds))
    return found


def _stored(cutout: Cutout, names: Collection[str]) -> list[Array]:
    arrays = (cutout.storage.array(cutout.constants[name]) for name in names if name in cutout.constants)
    return [array for array in arrays if array.dtype.kind in "fV"]


def _has_new_values(cutout: Cutout) -> bool:
    if not (computed := _stored(cutout, cutout.computed)):
        return False
    old = _stored(cutout, {name for node in cutout.nodes(after=False) for name in reads_of(node)})
    known = np.unique(np.concatenate([[0, 1], *(np.abs(each.astype(np.float32)).ravel() for each in old)], dtype="f"))
    values = (np.unique(np.abs(each.astype(np.float32))) for each in computed)
    return not all(np.isin(each, known, assume_unique=True).all() for each in values)


def rounds_otherwise(cutout: Cutout) -> bool:
    """Whether it computes new weights, or makes one operator read the result of another that it did not read."""
    data = [name for name, info in cutout.inputs.items() if info.value is None]
    if cutout.traits.partial_sums or not _links(cutout.nodes(True), data) <= _links(cutout.nodes(False), data):
        return True
    return _has_new_values(cutout)
