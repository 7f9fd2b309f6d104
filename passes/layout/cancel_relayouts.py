"""Removes runs of reshapes and transposes that together leave every element where it was."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node, Refused, arguments, operators
from rewriter.pass_api.internal import Dim, NodePass, Offers, product, quotient

_RELAYOUTS = operators.RESHAPES | {"Transpose"}
_LONGEST = 12
# A factor of an axis: its size, and its stride in the run's first tensor. Both may be symbolic.
_Factor = tuple[Dim, Dim]


class CancelRelayouts(NodePass):
    """TensorRT runs each Transpose as a copy. A run of reshapes and Transposes that leaves every element where it was
    needs at most a Reshape. Such runs arise where one rewrite's last shuffle meets another's first.
    """

    summary = "Remove transposes that undo each other, such as a pixel shuffle followed by a fold"
    ops = ("Transpose",)
    example = Example(
        "float[1,8,64] x",
        before="a = Transpose<perm=[0,2,1]>(x); b = Reshape(a, [1,16,4,8]); y = Transpose<perm=[0,3,1,2]>(b)",
        after="y = Reshape(x, [1,8,16,4])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        if run := _cancelling_run(graph, node):
            yield Candidate(run[::-1], partial(_build, run), f"cancel {len(run)} reshapes and transposes")


def _cancelling_run(graph: Graph, last: Node) -> list[Node] | None:
    """The shortest run from another Transpose to `last` that leaves every element where it was."""
    run = [last]
    while len(run) < _LONGEST:
        source = graph.producer(run[0].inputs[0])
        if source is None or source.op not in _RELAYOUTS:
            break
        run.insert(0, source)
        if source.op == "Transpose" and _keeps_order(graph, run):
            return run
    return None


def _regrouped(factors: list[_Factor], shape: Sequence[Dim]) -> list[list[_Factor]] | None:
    """The factors of each axis of `shape`; None if an axis cuts across a factor unevenly."""
    pending, axes = factors[::-1], list[list[_Factor]]()
    for wanted in shape:
        axes.append([])
        while wanted != 1:
            size, stride = pending.pop() if pending else (0, 0)
            if size != 0 and (rest := quotient(wanted, size)) is not None:
                axes[-1].append((size, stride))
                wanted = rest
            elif size != 0 and (inner := quotient(size, wanted)) is not None:
                axes[-1].append((wanted, stride * inner))
                pending.append((inner, stride))
                wanted = 1
            else:
                return None
    return axes


def _joined(factors: Sequence[_Factor]) -> list[_Factor]:
    """With neighbours that are contiguous in memory made one."""
    result: list[_Factor] = []
    for size, stride in factors:
        if result and result[-1][1] == size * stride:
            size = size * result.pop()[0]
        result.append((size, stride))
    return result


def _keeps_order(graph: Graph, run: Sequence[Node]) -> bool:
    shapes = [graph.info(node.inputs[0]).shape for node in run]
    factors: list[_Factor] = [(product(shapes[0] or ()), 1)]
    for node, shape in zip(run, shapes, strict=True):
        if node.op == "Transpose":
            axes = None if shape is None or 0 in shape else _regrouped(factors, shape)
            if axes is None:
                return False
            factors = _joined([factor for i in arguments.permutation(graph, node) for factor in axes[i]])
    return len(factors) == 1


def _build(run: Sequence[Node], edit: Edit) -> None:
    source, result = run[0].inputs[0], run[-1].outputs[0]
    own = edit.sizes(source)
    before, after = edit.info(source).shape or (), edit.info(result).shape or ()
    known = {dim: own[before.index(dim)] for dim in before}
    sizes = [dim if isinstance(dim, int) else known.get(dim, -1) for dim in after]
    if sizes.count(-1) > 1:
        raise Refused("unknown-shape", f"the shape of '{result}' cannot be told from that of '{source}'")
    edit.replace(result, edit.reshape(source, sizes))
