"""The steps that many candidates' builds share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from rewriter.pass_api import Edit, Node
from rewriter.pass_api.internal import Array

P = ParamSpec("P")


def replacing(
    node: Node, write: Callable[Concatenate[Edit, Node, P], str], /, *args: P.args, **kwargs: P.kwargs
) -> Callable[[Edit], None]:
    """The build that replaces a node's result by that of `write(edit, node, *args, **kwargs)`."""
    return lambda edit: edit.replace(node.outputs[0], write(edit, node, *args, **kwargs))


def copy_on(edit: Edit, node: Node, /, data: str, **attributes: Any) -> str:
    """The result of a copy of a node, which reads `data` as its first input."""
    return edit.clone(node, [data, *node.inputs[1:]], **attributes)[0]


def taking(indices: Sequence[int] | Array, axis: int = 0) -> Callable[[Array], Array]:
    """The rearrangement that keeps these slices of a constant."""
    return lambda array: array.take(indices, axis)
