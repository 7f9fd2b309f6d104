"""Small faults to put into a model. Each function changes it in place, and returns whether it found a place."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

Fault = Callable[[random.Random, GraphProto, int], bool]  # the last argument is the opset
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def _attribute(node: NodeProto, name: str) -> list[int]:
    return next((list(a.ints) or [a.i] for a in node.attribute if a.name == name), [])


def _set(node: NodeProto, name: str, value: object) -> None:
    kept = [a for a in node.attribute if a.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _weights(graph: GraphProto, least_rank: int) -> list[TensorProto]:
    stored = [*graph.initializer, *(a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute)]
    return [t for t in stored if t.data_type in _FLOATS and len(t.dims) >= least_rank and np.prod(t.dims) > 4]


def _store(tensor: TensorProto, values: np.typing.NDArray[np.generic]) -> bool:
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(values), tensor.name))
    return True


def weight(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """One value moves by a tenth to twice the RMS of its tensor."""
    if not (tensors := _weights(graph, 1)):
        return False
    values = numpy_helper.to_array(tensor := rng.choice(tensors)).copy()
    size = np.sqrt(np.mean(np.square(values, dtype=np.float64)))
    values.reshape(-1)[rng.randrange(values.size)] += rng.choice([-1, 1]) * rng.choice([0.1, 0.5, 2]) * size
    return _store(tensor, values)


def channel(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """One channel of a tensor is dropped, scaled, or swapped with its neighbour."""
    if not (tensors := _weights(graph, 1)):
        return False
    values = numpy_helper.to_array(tensor := rng.choice(tensors)).copy()
    rows = np.moveaxis(values, rng.randrange(min(values.ndim, 2)), 0)
    place, how = rng.randrange(len(rows)), rng.choice(["drop", "scale", "swap"])
    if how == "swap":
        rows[[place, place - 1]] = rows[[place - 1, place]]
    else:
        rows[place] *= 0 if how == "drop" else 1.25
    return _store(tensor, values)


def pad(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """One pixel of padding moves to the other end, or an average counts the padding otherwise."""
    if not (nodes := [node for node in graph.node if any(_attribute(node, "pads"))]):
        return False
    pads = _attribute(node := rng.choice(nodes), "pads")
    if node.op_type == "AveragePool" and rng.random() < 0.5:
        _set(node, "count_include_pad", int(not any(_attribute(node, "count_include_pad"))))
        return True
    place = rng.choice([i for i, size in enumerate(pads) if size])
    pads[place] -= 1
    pads[place - len(pads) // 2] += 1
    _set(node, "pads", pads)
    return True


def axis(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """A Softmax or a Transpose takes another axis, a Concat another order, or a kernel is mirrored along one."""
    nodes = [node for node in graph.node if node.op_type in ("Softmax", "LogSoftmax", "Transpose", "Concat")]
    kernels = [tensor for tensor in _weights(graph, 3) if max(tensor.dims[2:]) > 1]
    if kernels and (not nodes or rng.random() < 0.4):
        values = numpy_helper.to_array(tensor := rng.choice(kernels))
        return _store(tensor, np.flip(values, rng.randrange(2, values.ndim)))
    if not nodes:
        return False
    node = rng.choice(nodes)
    if node.op_type == "Concat":
        node.input[:] = [*node.input[1:], node.input[0]]
    elif node.op_type == "Transpose":
        order = _attribute(node, "perm")
        if len(order) < 2:
            return False
        _set(node, "perm", [*order[:-2], order[-1], order[-2]])
    else:
        _set(node, "axis", 2 if _attribute(node, "axis") == [1] else 1)
    return True


def border(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """The first or last column of a convolution's result repeats its neighbour."""
    places = [place for place, node in enumerate(graph.node) if node.op_type in ("Conv", "ConvTranspose")]
    if not places or opset < 10:
        return False
    place = rng.choice(places)
    name = graph.node[place].output[0]
    graph.node[place].output[0] = f"{name}/whole"
    nodes, parts = [], []
    for part, (start, end) in enumerate(rng.choice([[(0, -1), (-2, -1)], [(1, 2), (1, 2**31)]])):
        lists = {f"{name}/{part}/{key}": value for key, value in (("start", start), ("end", end), ("axis", -1))}
        for key, value in lists.items():
            nodes.append(helper.make_node("Constant", [], [key], value=numpy_helper.from_array(np.array([value]))))
        parts.append(f"{name}/{part}")
        nodes.append(helper.make_node("Slice", [f"{name}/whole", *lists], parts[-1:]))
    nodes.append(helper.make_node("Concat", parts, [name], axis=-1))
    for number, node in enumerate(nodes, place + 1):
        graph.node.insert(number, node)
    return True


def _branches(graph: GraphProto) -> Iterator[GraphProto]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from _branches(attribute.g)


def branch(rng: random.Random, graph: GraphProto, opset: int) -> bool:
    """One side of an If gets another of these faults; without an If, a sum loses one of its two branches."""
    if bodies := list(_branches(graph)):
        return rng.choice([weight, channel, pad, border])(rng, rng.choice(bodies), opset)
    if not (sums := [node for node in graph.node if node.op_type == "Add"]):
        return False
    node = rng.choice(sums)
    node.op_type = "Identity"
    del node.input[rng.randrange(2)]
    return True


FAULTS: dict[str, Fault] = {fault.__name__: fault for fault in (weight, channel, pad, axis, border, branch)}


def mutated(model: ModelProto, kind: str, rng: random.Random) -> ModelProto | None:
    copy = ModelProto()
    copy.CopyFrom(model)
    opset = next(entry.version for entry in copy.opset_import if entry.domain in ("", "ai.onnx"))
    return copy if FAULTS[kind](rng, copy.graph, opset) and copy != model else None
