"""Tells a rewrite that only moves data and weights from one that can round otherwise than the original."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from rewriter.graph import operators
from rewriter.graph.cutout import Cutout
from rewriter.graph.model import literal
from rewriter.graph.node import Node, attributes_of, reads_of
from rewriter.graph.operators import MAXIMA, MEANS, MOVES
from rewriter.graph.tensors import Array

# These make no value that their input lacks, or only a mean of some, which can neither overflow nor cancel.
_BENIGN = MOVES | MAXIMA | MEANS | operators.QUANTIZERS | {"Cast", "Concat", "Max", "Min", "Pad", "Relu", "Where"}
_OF_SIZES = ("Constant", "ConstantOfShape", "Range", "Shape", "Size")
_MIXERS = np.array([0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53], np.uint64)  # those of MurmurHash3
_CHUNK = 2**14  # elements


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


def _stored(cutout: Cutout, names: Collection[str]) -> Iterator[Array]:
    arrays = (cutout.storage.array(cutout.constants[name]) for name in names if name in cutout.constants)
    return (array for array in arrays if array.dtype.kind in "fV")


def _magnitudes(array: Array) -> Array:
    return np.abs(array.astype(np.float32, copy=False).reshape(-1))


def _digests(array: Array) -> Array:
    """For each filter, a hash of its magnitudes other than zero, in whatever order. Their sum is that of the whole."""
    filters = _filters(array)
    digests, step = np.empty(len(filters), np.uint64), max(_CHUNK // max(filters.shape[1], 1), 1)
    for start in range(0, len(filters), step):
        part = filters[start : start + step]
        bits = _magnitudes(part).view(np.uint32).astype(np.uint64)
        for factor in _MIXERS:
            bits *= factor
            bits ^= bits >> np.uint64(32)
        digests[start : start + step] = bits.reshape(part.shape).sum(1)
    return digests


def _filters(array: Array) -> Array:
    """A row for each. A vector or a scalar counts as one."""
    return array.reshape(len(array) if array.ndim > 1 and array.size else 1, -1)


def _unmatched(cutout: Cutout, old: Collection[str]) -> Iterator[Array]:
    """The computed weights, but for the arrays and the filters that hold just what an old one does."""
    known = {0}
    for digests in map(_digests, _stored(cutout, old)):
        known.update(digests.tolist(), [int(digests.sum())])
    for array in _stored(cutout, cutout.computed):
        digests = _digests(array)
        if int(digests.sum()) not in known:
            yield _filters(array)[[digest not in known for digest in digests.tolist()]]


def _sizes(array: Array) -> Array:
    """The magnitudes other than zero, sorted, and each once."""
    values = _magnitudes(array)
    sizes = np.sort(values[values != 0])
    return sizes[np.append(True, sizes[1:] != sizes[:-1])] if sizes.size else sizes


def _has_a_new_peak(cutout: Cutout, old: Collection[str]) -> bool:
    """Whether no old weight has the size of the largest computed one. That mostly settles it, without any sorting."""
    peak = max(_magnitudes(each).max(initial=0) for each in _stored(cutout, cutout.computed))
    return peak not in (0, 1) and not any(peak in _magnitudes(each) for each in _stored(cutout, old))


def _has_new_values(cutout: Cutout) -> bool:
    """A region can be the whole model, so the old weights are read one at a time."""
    if next(_stored(cutout, cutout.computed), None) is None:
        return False
    old = {name for node in cutout.nodes(after=False) for name in reads_of(node)}
    if _has_a_new_peak(cutout, old):
        return True
    changed = map(_sizes, _unmatched(cutout, old))  # weights that are only moved or padded need no sorting
    values = _sizes(np.concatenate([[1], *changed], dtype=np.float32))
    is_old = values == 1
    for array in _stored(cutout, old):
        if is_old.all():
            break
        sizes = _sizes(array)
        places = np.searchsorted(values, sizes).clip(max=values.size - 1)
        is_old[places[values[places] == sizes]] = True
    return not is_old.all()


def rounds_otherwise(cutout: Cutout) -> bool:
    """Whether it computes new weights, or makes one operator read the result of another that it did not read."""
    data = [name for name, info in cutout.inputs.items() if info.value is None]
    if cutout.traits.partial_sums or not _links(cutout.nodes(True), data) <= _links(cutout.nodes(False), data):
        return True
    return _has_new_values(cutout)


def _number(array: Array) -> object:
    """A single number counts by its value, and any other constant by its shape."""
    return array.dtype, array.shape, array.tobytes() if array.size == 1 else None


def _operand(cutout: Cutout, name: str) -> object:
    if name in cutout.constants:
        return _number(cutout.storage.array(cutout.constants[name]))
    info = cutout.inputs.get(name)
    return info and (list(cutout.inputs).index(name), info.dtype, info.rank)


def formula(cutout: Cutout) -> object | None:
    """Equal for two rewrites that differ only in names, sizes, gains and biases. None for one that has a layer."""
    steps: list[object] = []
    for side in (cutout.nodes(after=False), cutout.nodes(after=True)):
        made: dict[str, object] = {}
        for node in side:
            if node.op in operators.WEIGHTED:
                return None
            if node.op == "Constant" and (stored := literal(node)) is not None:
                made[node.outputs[0]] = _number(cutout.storage.array(stored))
                continue
            attributes = tuple(each.SerializeToString() for each in attributes_of(node).values())
            steps.append((node.op, attributes, *(made.get(name) or _operand(cutout, name) for name in node.inputs)))
            made.update({name: (len(steps), place) for place, name in enumerate(node.outputs)})
    return tuple(steps)
