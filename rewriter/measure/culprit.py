"""Finds the node at which a build fails."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence

from rewriter.errors import InputError
from rewriter.graph.model import Model
from rewriter.graph.node import Node, reads_of
from rewriter.graph.outputs import cut_at
from rewriter.graph.tensors import FLOATS

_SEARCH_SECONDS = 300.0
_PARSED = re.compile(r'While parsing node number \d+ \[\w+ -> "(.*)"\]')
_FUSED = re.compile(r"\{?ForeignNode\[.*\]\}?")  # it names the first and the last of many
_SHORTEST_NAME = 4  # characters; a shorter name may be a word of the message


def _named(model: Model, log: str) -> Node | None:
    nodes = [node for scope in model.scopes() for node in scope.nodes]
    for output in _PARSED.findall(log):
        if node := next((node for node in reversed(nodes) if output in node.outputs), None):
            return node
    words = set(re.findall(r"[^\s(),'\"\[\]]+", _FUSED.sub("", log.partition("\n")[0])))
    words |= {word.rstrip(":.").removeprefix("node_of_") for word in words}
    found = [node for node in nodes if node.name in words and len(node.name) >= _SHORTEST_NAME]
    return found[0] if len(found) == 1 else None


def _head(model: Model, nodes: Sequence[Node], count: int) -> Model:
    """The first nodes, with what the others read of them as outputs."""
    read = {*model.graph.outputs, *(name for node in nodes[count:] for name in reads_of(node))}
    made = [name for node in nodes[:count] for name in node.outputs if name in read and model.graph.info(name).dtype]
    return cut_at(model, [name for name in made if model.graph.info(name).dtype in FLOATS] or made or nodes[0].outputs)


def blamed(model: Model, log: str, builds: Callable[[Model], bool]) -> str:
    """Words for the place. If TensorRT's errors name none, ever shorter beginnings of the model are built."""
    if node := _named(model, log):
        return repr(node)
    nodes = [node for node in model.graph.nodes if not all(map(model.graph.is_constant, node.outputs))]
    good, bad, end = 0, len(nodes), time.monotonic() + _SEARCH_SECONDS
    while bad - good > 1 and time.monotonic() < end:
        middle = (good + bad) // 2
        try:
            good, bad = (middle, bad) if builds(_head(model, nodes, middle)) else (good, middle)
        except InputError:
            break
    if not nodes:
        return "its constants"
    return repr(nodes[good]) if bad - good == 1 else f"a node from {nodes[good]!r} to {nodes[bad - 1]!r}"
