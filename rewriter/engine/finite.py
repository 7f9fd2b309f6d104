"""Refuses a change that would spoil finite outputs: its zeros multiply an Inf or a NaN, or it lets one through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rewriter.graph import operators
from rewriter.graph.change import Change
from rewriter.graph.draft import Refused
from rewriter.graph.finiteness import range_of, ranges_after
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.ranges import Lookup, Range
from rewriter.graph.view import View

CODE = "not-finite"
_PRODUCTS = operators.WEIGHTED | {"Einsum", "Mul"}


@dataclass(frozen=True)
class _Product:
    """`data` times a factor of `size` elements, of which `zeros` are or can be zero."""

    data: str
    factor: str
    zeros: int
    size: int


def _products(view: View, nodes: Iterable[Node]) -> Iterator[_Product]:
    for node in nodes:
        if node.op not in _PRODUCTS or len(set(node.inputs[:2])) < 2:
            continue
        for data, factor in (node.inputs[:2], node.inputs[1::-1]):
            if is_weight(view, data):
                continue
            if (values := view.constant(factor)) is not None:
                yield _Product(data, factor, values.size - int(np.count_nonzero(values)), values.size)
            else:
                size = (view.info(factor).size if is_weight(view, factor) else None) or 1
                yield _Product(data, factor, size, size)


def _at_risk(products: Iterable[_Product], get: Lookup) -> list[_Product]:
    return [each for each in products if not get(each.data).is_finite and get(each.factor).has_zero]


def _has_more_zeros(before: list[_Product], after: list[_Product]) -> bool:
    """Weights that were pruned before may be moved about, but not spread over more products."""
    zeros = sum(each.zeros for each in after)
    has_grown = sum(each.size for each in after if each.zeros) > sum(each.size for each in before if each.zeros)
    return zeros > sum(each.zeros for each in before) or has_grown


def _require_finite_products(change: Change) -> None:
    scope, after = change.scope, [each for each in _products(change, change.added) if each.zeros]
    if not after:
        return
    get = ranges_after(change)
    if not (after := _at_risk(after, get)):
        return
    before = _at_risk(_products(scope, change.removed), lambda name: range_of(scope, name))
    if _has_more_zeros(before, after):
        cause = get(after[0].data).cause
        raise Refused(CODE, f"its new zero weights would spread an Inf or a NaN that can come from {cause}")


def _is_worse(before: Range, after: Range) -> bool:
    return (after.has_inf and not before.has_inf) or (after.has_nan and not before.has_nan)


def _require_same_guards(change: Change) -> None:
    """An operator that goes, such as a Clip, may be what made an Inf finite."""
    if operators.ELEMENTWISE.isdisjoint({node.op for node in change.removed} - {node.op for node in change.added}):
        return
    scope, made = change.scope, {name for node in change.removed for name in node.outputs}
    sources = (range_of(scope, name) for node in change.removed for name in node.inputs if name and name not in made)
    if (source := next((each for each in sources if each.has_inf or each.has_nan), None)) is None:
        return
    get = ranges_after(change, anew=True)
    if any(_is_worse(range_of(scope, name), get(name)) for name in change.replaced):
        raise Refused(CODE, f"it would let through an Inf or a NaN that can come from {source.cause}")


def require_finite(change: Change) -> None:
    _require_finite_products(change)
    _require_same_guards(change)
