"""How floating-point values flow through a whole model, into subgraphs and out of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import TensorProto, numpy_helper

from rewriter.convert.signatures import CASTS, Signature, signature
from rewriter.graph import operators
from rewriter.graph.model import Model, Scope
from rewriter.graph.node import Node, bodies_of
from rewriter.graph.tensors import FLOATS, Array, Info, Stored

JOIN = "Join"  # stands for the passage of one value into or out of the subgraphs of an If, Loop or Scan
# Each element of their output is one that they were given.
MOVES = operators.MOVES | CASTS | {JOIN, "Concat", "ConstantOfShape", "Dropout", "Pad", "Trilu", "Where"}
SUMS = frozenset({"CumSum", "ReduceL1", "ReduceSum"})
LINEAR = MOVES | SUMS | operators.MEANS | {"Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean"}
CLAMPS = frozenset({"Clip", "Max", "Min"})
ARITHMETIC = LINEAR | CLAMPS | {"Abs", "Pow", "Reciprocal", "ReduceMax", "ReduceMin", "Relu", "Sqrt"}
BOUNDED = operators.where(lambda operator: operator.stays_small or operator.within_one)
SHAPE_READERS = frozenset({"Shape", "Size"})
_LAYERS = operators.WEIGHTED | operators.RECURRENT | {"Attention", "DeformConv", "DFT", "Einsum", "STFT"}
_SHAPED_BY_OTHERS = operators.RESHAPES | {"CastLike", "Expand", "Slice", "Tile"}
Slot = tuple[Node | Scope, int]  # where a tensor is read: an input of a node, or an output of a subgraph


@dataclass(eq=False)
class Tensor:
    """A fixed tensor's values depend on no input, though its shape may."""

    scope: Scope
    name: str
    dtype: int
    is_fixed: bool
    maker: Step | None = None
    readers: list[Step] = field(default_factory=list)

    @property
    def info(self) -> Info:
        return self.scope.info(self.name)

    @property
    def stored(self) -> Stored | None:
        return self.scope.stored(self.name)

    @cached_property
    def peak(self) -> float | None:
        """The largest finite magnitude, if the values are stored or were found by shape inference."""
        values = self.info.known
        if self.stored is not None:
            values = self.scope.model.storage.array(self.stored)
        elif self.maker and self.maker.op == "ConstantOfShape" and (fill := self.maker.node.attribute("value")):
            values = numpy_helper.to_array(fill)
        if values is None or values.dtype.kind not in "fiu":
            return None
        return float(
            np.max(np.abs(values, dtype=np.result_type(values, np.float32)), where=np.isfinite(values), initial=0)
        )

    def origin(self) -> Tensor:
        """The tensor that this one is a copy of."""
        tensor = self
        while tensor.maker and tensor.maker.op in CASTS | {"Identity"} and tensor.maker.data:
            tensor = tensor.maker.data[0]
        return tensor

    def constant(self) -> Array | None:
        origin = self.origin()
        return origin.scope.constant(origin.name)


@dataclass(eq=False)
class Step:
    """A node, or a join. `tied` has the places of the FP32 inputs that become narrow with it, and its `results` do too.

    `data` is the floating-point inputs whose values it reads. `op` is empty if nothing is known of the operator.
    """

    node: Node
    op: str
    slots: Sequence[Slot]
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    data: Sequence[Tensor] = ()
    tied: Sequence[int] = ()
    results: Sequence[Tensor] = ()

    def input(self, place: int) -> Tensor | None:
        return self.inputs[place] if place < len(self.inputs) else None

    @property
    def can_narrow(self) -> bool:
        return bool(self.tied or self.results)

    @property
    def variables(self) -> list[Tensor]:
        return [tensor for tensor in self.data if not tensor.is_fixed]

    @cached_property
    def is_layer(self) -> bool:
        """Whether it sums products, as an outer product does not, or looks up an embedding."""
        shapes = [tensor.info.shape or () for tensor in self.data]
        if self.op == "Gather" and self.data:
            return self.data[0].is_fixed and len(shapes[0]) > 1 and not self.outputs[0].is_fixed
        if self.op == "MatMul" and len(shapes) == 2:
            return (1,) not in (shapes[0][-1:], shapes[1][-2:-1])
        if self.op == "Einsum":
            operands, _, result = self.node.attribute("equation", "").partition("->")
            return any(letter.isalpha() and letter not in result for letter in operands)
        return self.op in _LAYERS


Steps = dict[Step, None]  # an ordered set


def outputs_of(steps: Iterable[Step]) -> list[Tensor]:
    return [tensor for step in steps for tensor in step.outputs]


def data_of(steps: Iterable[Step]) -> list[Tensor]:
    return [tensor for step in steps for tensor in step.data]


def downstream(
    tensors: Iterable[Tensor],
    enters: Callable[[Step], bool],
    ends: Callable[[Step, Tensor], bool] = lambda step, tensor: False,
) -> Steps:
    """The steps that these tensors' values reach. `ends` says that a value goes into a step, but not beyond it."""
    found: Steps = {}
    pending, passed = list(tensors), set()
    for tensor in pending:
        for step in tensor.readers:
            if step not in passed and tensor in step.data and enters(step):
                found[step] = None
                if not ends(step, tensor):
                    passed.add(step)
                    pending += step.outputs
    return found


def upstream(tensors: Iterable[Tensor], enters: Callable[[Step], bool]) -> Steps:
    """The steps whose values reach these tensors."""
    found: Steps = {}
    pending = list(tensors)
    for tensor in pending:
        step = tensor.maker
        if step is not None and step not in found and enters(step):
            found[step] = None
            pending += step.data
    return found


class Flow:
    """The steps of the main graph and its subgraphs, in order. `narrow` is the type that the model is to get."""

    def __init__(self, model: Model, narrow: int) -> None:
        self.model, self.narrow = model, narrow
        self.steps: list[Step] = []
        self.of_node: dict[Node, list[Step]] = {}
        self.tensors: dict[tuple[Scope, str], Tensor] = {}
        self.results = self._all(model.graph, model.graph.outputs)  # those that must keep their type
        self._read(model.graph)
        self.inputs = [tensor for tensor in self._all(model.graph, model.graph.inputs) if not tensor.is_fixed]

    def tensor(self, scope: Scope, name: str) -> Tensor:
        owner = scope.owner(name)
        if (owner, name) not in self.tensors:
            is_fixed = name in owner.initializers or owner.is_constant(name)
            self.tensors[owner, name] = Tensor(owner, name, owner.info(name).dtype, is_fixed)
        return self.tensors[owner, name]

    def _all(self, scope: Scope, names: Iterable[str]) -> list[Tensor]:
        return [self.tensor(scope, name) for name in names if name]

    def _read(self, scope: Scope) -> None:
        for node in scope.nodes:
            if node.op in ("If", "Loop", "Scan") and bodies_of(node):
                self._control_flow(scope, node)
            elif node.op != "Constant":
                for body in bodies_of(node):
                    self._read(body)
                    self.results += self._all(body, body.outputs)
                self._add(scope, node)

    def _control_flow(self, scope: Scope, node: Node) -> None:
        def results(place: int) -> list[Tensor]:
            return self._all(scope, node.outputs[place : place + 1])

        if node.op == "If":
            for branch in bodies_of(node):
                self._read(branch)
            for place in range(len(node.outputs)):
                self._join(scope, node, [(branch, place) for branch in bodies_of(node)], results(place))
            return
        # A Loop's first two inputs, and the first output of its body, are for its count and its condition.
        first_input, first_output = (2, 1) if node.op == "Loop" else (0, 0)
        body = bodies_of(node)[0]
        carried = len(node.inputs) - first_input - node.attribute("num_scan_inputs", 0)
        for place, inner in enumerate(self._all(body, body.inputs[first_input:])):
            given: Slot = node, first_input + place
            if place < carried:
                self._join(scope, node, [given, (body, first_output + place)], [inner, *results(place)])
            else:
                self._join(scope, node, [given], [inner])
        self._read(body)
        for place in range(carried, len(body.outputs) - first_output):
            self._join(scope, node, [(body, first_output + place)], results(place))

    def _join(self, scope: Scope, node: Node, slots: list[Slot], outputs: list[Tensor]) -> None:
        inputs = [self._at(scope, slot) for slot in slots]
        types = Signature(["T"] * len(inputs), ["T"] * len(outputs), frozenset("T"))
        self._connect(Step(node, JOIN, slots, inputs, outputs), types)

    def _at(self, scope: Scope, slot: Slot) -> Tensor | None:
        holder, place = slot
        if isinstance(holder, Node):
            return self.tensor(scope, holder.input(place)) if holder.input(place) else None
        return self.tensor(holder, holder.outputs[place]) if place < len(holder.outputs) else None

    def _add(self, scope: Scope, node: Node) -> None:
        slots: list[Slot] = [(node, place) for place in range(len(node.inputs))]
        types, inputs = signature(node, scope.opset, self.narrow), [self._at(scope, slot) for slot in slots]
        step = Step(node, node.op if types else "", slots, inputs, self._all(scope, node.outputs))
        self._connect(step, types)
        deciding = step.inputs[:1] if node.op in _SHAPED_BY_OTHERS else step.inputs
        is_fixed = node.op == "ConstantOfShape" or all(tensor.is_fixed for tensor in deciding if tensor)
        if is_fixed and types is not None and node.op not in operators.RANDOM:
            for tensor in step.outputs:
                tensor.is_fixed = True

    def _connect(self, step: Step, types: Signature | None) -> None:
        self.steps.append(step)
        self.of_node.setdefault(step.node, []).append(step)
        for tensor in step.outputs:
            tensor.maker = step
        for tensor in dict.fromkeys(filter(None, step.inputs)):
            tensor.readers.append(step)
        if types is not None:
            _tie(step, types)
        read = () if step.op in SHAPE_READERS else step.inputs[:1] if step.op in CASTS else step.inputs
        step.data = [tensor for tensor in read if tensor and tensor.dtype in FLOATS]


def _tie(step: Step, types: Signature) -> None:
    """Complete the types of the step's tensors from one another, and find those that can become narrow."""
    inputs = [(tensor, variable) for tensor, variable in zip(step.inputs, types.inputs, strict=True) if tensor]
    outputs = list(zip(step.outputs, types.outputs, strict=True))
    known = {variable: tensor.dtype for tensor, variable in (*outputs, *inputs) if tensor.dtype}
    for tensor, variable in (*inputs, *outputs):
        tensor.dtype = tensor.dtype or known.get(variable, 0)
    results = [(tensor, variable) for tensor, variable in outputs if tensor.dtype in (0, TensorProto.FLOAT)]
    if any(not tensor.dtype or variable not in types.narrowable for tensor, variable in results):
        return
    if step.op in SHAPE_READERS or (step.op in CASTS and not results):  # they take whichever type arrives
        return
    step.results = [tensor for tensor, _ in results]
    step.tied = [
        place
        for place, tensor in enumerate(step.inputs)
        if tensor and tensor.dtype == TensorProto.FLOAT and types.inputs[place] in types.narrowable
    ]
