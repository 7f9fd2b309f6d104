"""Writes the few nodes that stand in for one in a private copy of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import NodeProto, TensorProto, helper, numpy_helper

from rewriter.graph.model import Scope
from rewriter.graph.node import Node, proto_of
from rewriter.graph.serialize import copy_of

Replacement = Callable[[Scope, Node], Sequence[NodeProto] | None]  # None keeps the node


class Steps:
    """Each method adds a node and returns the name of its result, which begins with `stem`."""

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.nodes: list[NodeProto] = []

    def _fresh(self) -> str:
        return f"{self.stem}:{len(self.nodes)}"

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh()
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: npt.DTypeLike = np.float32) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def cast(self, name: str, dtype: int = TensorProto.FLOAT) -> str:
        return self.op("Cast", name, to=dtype)

    def copy(self, node: Node, data: str) -> str:
        """The node with `data` as its first input."""
        name, copy = self._fresh(), copy_of(proto_of(node))
        copy.input[0], copy.output[0] = data, name
        self.nodes.append(copy)
        return name

    def peak(self, name: str) -> str:
        """The largest magnitude in a tensor, in FP32."""
        return self.op("ReduceMax", self.op("Abs", self.cast(name)), keepdims=0)

    def places(self, shape: str) -> str:
        """The number of each element of a tensor with that shape. Opset 9 has no Range."""
        ones = self.op("ConstantOfShape", self.op("ReduceProd", shape), value=numpy_helper.from_array(np.ones(1, "f")))
        return self.op("Reshape", self.op("NonZero", ones), shape)

    def giving(self, name: str) -> list[NodeProto]:
        """The nodes, with the last one's result renamed."""
        self.nodes[-1].output[0] = name
        return self.nodes
