"""Replaces an If whose condition is constant by the branch that it takes."""

from __future__ import annotations

from functools import partial

from rewriter.pass_api import Candidate, Context, Edit, Example, Graph, Node
from rewriter.pass_api.internal import NodePass, Offers, refused_forms

from ..common.releases import PARSED, REQUIRED, UNLESS_PARSED
from ..common.tensors import is_read

_BRANCHES = ("then_branch", "else_branch")


class InlineIf(NodePass):
    """TensorRT refuses an If whose branches differ in rank or, before 10.11, in shape. PyTorch writes one for
    `squeeze()` of a dynamic axis; `--static` makes its condition constant.

    Refusals:
        unsupported-subgraph: The branch has inputs or sparse initializers.
        name-clash: A nested subgraph reads a tensor whose name another tensor has too.
    """

    summary = "Replace an If whose condition is constant by the branch that it takes"
    traits = REQUIRED
    traits_by_kind = UNLESS_PARSED
    ops = ("If",)
    example = Example(
        "float[1,8] x => float[8] y",
        before="""y = If<then_branch = t () => (float[8] a) { a = Squeeze(x, [0]) },
                         else_branch = e () => (float[1,8] b) { b = Identity(x) }>(bool{1})""",
        after="y = Squeeze(x, [0])",
    )

    def offers(self, graph: Graph, node: Node, context: Context) -> Offers:
        condition = graph.constant(node.input(0)) if all(node.attribute(name) for name in _BRANCHES) else None
        if condition is not None and condition.size == 1 and any(is_read(graph, name) for name in node.outputs):
            branch = "then_branch" if condition.item() else "else_branch"
            kind = "" if refused_forms(graph, node, context.target) else PARSED
            summary = f"the condition of the If is constant: keep only its {branch}"
            yield Candidate([node], partial(_build, node, branch), summary, kind=kind)


def _build(node: Node, branch: str, edit: Edit) -> None:
    for old, new in zip(node.outputs, edit.inline(node, branch), strict=True):
        if is_read(edit.graph, old):
            edit.replace(old, new)
