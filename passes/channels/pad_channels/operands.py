"""Elementwise operators and Concat: every operand that has the channels carries the padding."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rewriter.pass_api import Edit, Graph, Node, is_weight
from rewriter.pass_api.internal import is_expanded

from .analysis import Analysis, Port, Step
from .fillers import filler_after, is_finite
from .spaces import Layouts, Space, unify


@dataclass
class _Operands:
    """The ports of tensors by name and of constants by place, and what every operand has in the extra channels."""

    ports: dict[str, Port] = field(default_factory=dict)
    constants: dict[int, Port] = field(default_factory=dict)
    fillers: list[float | None] = field(default_factory=list)


def _size_along(graph: Graph, name: str, axis: int) -> int:
    """Along an axis counted from the end, which broadcasting may add; 0 if it is not fixed."""
    shape = graph.info(name).shape
    if shape is None:
        return 0
    size = shape[axis] if len(shape) >= -axis else 1
    return size if isinstance(size, int) else 0


def _read(analysis: Analysis, node: Node, lead: Port, joins: bool) -> _Operands | None:
    graph, found = analysis.graph, _Operands()
    for place, name in enumerate(node.inputs):
        size = _size_along(graph, name, lead.axis)
        if not size:
            return None
        is_only_channel = lead.space.size == 1 and name in analysis.ports
        if node.op != "Concat" and size == 1 and not is_only_channel:  # it is broadcast over the channels
            value = graph.constant(name)
            if value is not None and not np.all(np.isfinite(value)):
                return None
            found.fillers.append(float(value.reshape(())) if value is not None and value.size == 1 else None)
        elif is_weight(graph, name) and not is_expanded(graph, name):
            fill = 1.0 if place == 1 and node.op in ("Div", "Pow") else 0.0
            if fill and not graph.is_constant(name):
                return None
            found.constants[place] = Port(Space(size) if joins else lead.space, lead.axis, fill)
            found.fillers.append(fill)
        else:
            port = found.ports.get(name) or analysis.take(name, lead.axis, size)
            if port is None:
                return None
            found.ports[name] = port
            found.fillers.append(port.filler)
    return found


def _filler(node: Node, fillers: list[float | None]) -> float | None:
    if node.op != "Concat":
        return filler_after(node.op, fillers)
    return fillers[0] if len(set(fillers)) == 1 else None


def operands_step(analysis: Analysis, node: Node) -> Step | None:
    shape = analysis.graph.info(node.outputs[0]).shape
    tracked = [analysis.ports[name] for name in node.inputs if name in analysis.ports]
    if not shape or not tracked:
        return None
    joins = node.op == "Concat" and node.attribute("axis") % len(shape) == tracked[0].axis + len(shape)
    lead = next((port for port in tracked if joins or port.space.size == shape[port.axis]), None)
    operands = None if lead is None else _read(analysis, node, lead, joins)
    if lead is None or operands is None:
        return None
    ports, constants, filler = operands.ports, operands.constants, _filler(node, operands.fillers)
    if not is_finite(filler):
        return None
    if joins:
        parts = tuple((constants.get(place) or ports[name]).space for place, name in enumerate(node.inputs))
        space = Space(sum(part.size for part in parts), parts=parts)
    elif all(unify(lead.space, port.space) for port in ports.values()):
        space = lead.space
    else:
        return None

    def rewrite(layouts: Layouts, edit: Edit, inputs: list[str]) -> list[str]:
        for place, port in constants.items():
            spread = partial(layouts(port.space).spread, axis=port.axis, fill=port.filler or 0)
            inputs[place] = edit.weight(inputs[place], spread)
        return edit.clone(node, inputs)

    return Step(ports, {node.outputs[0]: Port(space, lead.axis, filler)}, rewrite)
