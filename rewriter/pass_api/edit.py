"""The editor that passes write with: operators in the form that the model's opset defines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from rewriter.graph import arguments, folding, quantized
from rewriter.graph.dims import symbol
from rewriter.graph.draft import Draft, Refused
from rewriter.graph.geometry import Convolution
from rewriter.graph.inline import inlined
from rewriter.graph.node import Node
from rewriter.graph.tensors import SMALL, Array, Info, Shape, info_of_array, numpy_type
from rewriter.pass_api.extent import Extent, Size, dim_of, sample_of, tensor_of
from rewriter.pass_api.graph import Graph

_OUTLINED = 2**10  # elements; smaller constants, other than kernels, are computed even for a sketch
_SIZELESS = np.dtype([])


@functools.lru_cache(256)
def _zeros(shape: Shape, dtype: int) -> tuple[Array, Info]:
    """Read-only, and without memory of their own."""
    return np.broadcast_to(np.zeros((), numpy_type(dtype)), shape), Info(dtype, shape)


class Edit:
    """Reads like the graph with the changes made, and takes and returns tensor names.

    Nothing reaches the graph unless the candidate is chosen.
    """

    __slots__ = ("_draft", "graph", "opset")

    def __init__(self, graph: Graph, draft: Draft) -> None:
        self.graph, self.opset, self._draft = graph, graph.opset, draft

    def info(self, name: str) -> Info:
        return self._draft.info(name)

    def sample(self, name: str) -> Shape | None:
        return self._draft.sample(name)

    def is_constant(self, name: str) -> bool:
        return self._draft.is_constant(name)

    def constant(self, name: str) -> Array | None:
        return self._draft.constant(name)

    def producer(self, name: str) -> Node | None:
        return self._draft.producer(name)

    def definition(self, name: str) -> Node | None:
        return self._draft.definition(name)

    def convolution(self, node: Node) -> Convolution | None:
        return self._draft.convolution(node)

    def store(self, array: Array, like: str = "") -> str:
        """Add a constant, named after the tensor `like`. Equal constants from one source are stored once."""
        name = self._draft.store(array, like)
        self._draft.computed.add(name)
        return name

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add an operator with one output. An attribute that is None is left out."""
        return self._draft.node(op, inputs, 1, attributes)[0]

    def node(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: int = 1,
        attributes: Mapping[str, Any] | None = None,
        version: int = 1,
    ) -> list[str]:
        """Add an operator with any number of outputs.

        One of a custom domain is written "domain::Type". If the model lacks that domain, it is imported at `version`.
        """
        return self._draft.node(op, inputs, outputs, attributes or {}, version)

    def clone(self, node: Node, inputs: Sequence[str], op: str = "", **attributes: Any) -> list[str]:
        """Add a copy of a node with other inputs, and return its outputs. An attribute that is None is removed.

        The first copy keeps the node's name and metadata, if the original goes.
        """
        return self._draft.clone(node, inputs, op, attributes)

    def restated(self, node: Node, inputs: Sequence[str], **values: Any) -> list[str]:
        """Like `clone`, with new values for arguments such as `axes`, each as the attribute or input that it is.

        A value is a list, a number for an attribute, or the name of a tensor for an input.
        """
        operands, attributes = list(inputs), {}
        for name, value in values.items():
            index = arguments.place(node.op, self.opset, name)
            if arguments.listed(self, node, name) == (value if isinstance(value, list) else [value]):
                continue
            if index is None:
                attributes[name] = value
                continue
            operands += [""] * (index + 1 - len(operands))
            operands[index] = value if isinstance(value, str) else self._argument(node, name, value)
        return self.clone(node, operands, **attributes)

    def _argument(self, node: Node, name: str, value: Sequence[Any]) -> str:
        if node.op == "Slice":  # ONNX wants all its lists in one type
            return self.literal(
                value, next((each for each in node.inputs[1:] if self.info(each).dtype), node.inputs[1])
            )
        return self.store(np.array(value, np.float32)) if name == "scales" else self.ints(value)

    def inline(self, node: Node, attribute: str) -> list[str]:
        """Add the nodes of a subgraph without inputs, such as an If's "then_branch", and return its outputs."""
        return inlined(self._draft, node, attribute)

    def replace(self, old: str, new: str) -> None:
        """Let `new` take over the name and the readers of `old`. Whatever only served `old` is removed."""
        self._draft.replace(old, new)

    def remove(self, nodes: Iterable[Node]) -> None:
        """Remove nodes. Any output of theirs that is still read must be replaced."""
        self._draft.remove(nodes)

    def drop(self, names: Iterable[str]) -> None:
        """Remove initializers that nothing reads. Those that only served removed nodes go by themselves."""
        self._draft.drop(names)

    def fold(self, nodes: Sequence[Node]) -> None:
        """Store the results of constant nodes, given in the graph's order, under their names and in their place."""
        gone, values = folding.folded(self._draft.scope, nodes)
        if not gone:
            raise Refused("not-computable", f"the result of {nodes[-1]!r} cannot be computed without a runtime")
        for name, value in values.items():
            self._draft.settle(name, value)
        self.remove(gone)

    def weight(self, name: str, rearrange: Callable[[Array], Array]) -> str:
        """A new constant whose elements `rearrange` takes from the constant `name`, with zeros anywhere between.

        Quantized weights stay quantized, and their scales and zero points follow.
        """
        if self._draft.sketch and (outline := self._outlined(name, rearrange)):
            return outline
        array = self.constant(name)
        if array is None:
            return quantized.rearranged(self._draft, name, rearrange)
        result = rearrange(array)
        unchanged = result is array or (result.shape == array.shape and result.tobytes() == array.tobytes())
        return name if unchanged else self._draft.store(result, name)

    def computed(self, like: str, shape: Sequence[int], compute: Callable[[], Array]) -> str:
        """Like `store`, for large weights of this shape and of the type of `like`. Judging does not call `compute`."""
        if self._draft.sketch:
            return self._outline(like, tuple(shape))
        return self.store(compute(), like)

    def _outlined(self, name: str, rearrange: Callable[[Array], Array]) -> str | None:
        """A stand-in with the shape that large weights will have, found on elements that take no memory."""
        info = self._draft.info(name)
        if info.static is None or not self._draft.is_constant(name):
            return None
        if (info.size or 0) < (_OUTLINED if len(info.static) < 3 else SMALL + 1):
            return None
        try:
            shape = rearrange(np.empty(info.static, _SIZELESS)).shape
        except (TypeError, ValueError):
            return None
        return self._outline(name, shape)

    def _outline(self, name: str, shape: Shape) -> str:
        draft = self._draft
        outline = draft.fresh(f"{name}/{draft.tag}")
        draft.constants[outline], info = _zeros(shape, draft.info(name).dtype)
        draft.infos[outline] = draft.samples[outline] = info
        draft.has_outlines = True
        return outline

    def beneath_quantizers(self, name: str, move: Callable[[str], str]) -> str:
        """Apply `move`, which only moves or zero-pads data. If a Q/DQ pair makes `name`, one makes the result too."""
        return quantized.moved(self._draft, name, move)

    def requantized(self, name: str, twin: str) -> str:
        """`twin` has the values of the graph's tensor `name`. If a layer read those from a Q/DQ pair, add that pair."""
        return quantized.requantized(self._draft, name, twin)

    def literal(self, value: float | Sequence[float] | Array, like: str) -> str:
        """A constant of the same type as the tensor `like`."""
        if not self.info(like).dtype:
            raise Refused("unknown-shape", f"the type of '{like}' is not known")
        array = np.asarray(value)
        if self._draft.sketch and array.size >= _OUTLINED:
            return self._outline(like, array.shape)
        return self.store(array.astype(numpy_type(self.info(like).dtype)))

    def sizes(self, name: str, rank: int | None = None) -> list[Size]:
        """A tensor's dimensions. `rank` stands in where inference found none."""
        info = self.info(name)
        if info.static is not None:
            return list(info.static)
        shape = info.shape
        if shape is None:
            if rank is None:
                raise Refused("unknown-shape", f"the rank of '{name}' is not known")
            shape = tuple(symbol(f"{name}[{axis}]") for axis in range(rank))

        def reader(axis: int) -> Callable[[], str]:
            return lambda: self.op("Gather", self.op("Shape", name), self.ints([axis]))

        sample = dict(enumerate(self.sample(name) or ()))
        return [d if isinstance(d, int) else Extent(self, d, reader(i), sample.get(i)) for i, d in enumerate(shape)]

    def declare(self, name: str, sizes: Sequence[Size], dtype: int = 0) -> None:
        """State the shape of a new tensor where inference cannot find it, and its ONNX type if that is unknown too."""
        draft, sampled = self._draft, [sample_of(size) for size in sizes]
        dtype = dtype or draft.infos[name].dtype
        draft.infos[name] = Info(dtype, tuple(map(dim_of, sizes)))
        if draft.samples[name].shape is None and None not in sampled:
            draft.samples[name] = Info(dtype, tuple(size or 0 for size in sampled))

    def ints(self, sizes: Sequence[Size]) -> str:
        """A vector of int64."""
        if all(isinstance(size, int) for size in sizes):
            return self.store(np.array(sizes, np.int64))
        if self._draft.sketch and None not in (samples := [sample_of(size) for size in sizes]):
            outline = self._draft.fresh(
                f"{self._draft.anchor.name}/{self._draft.tag}/sizes"
            )  # the arithmetic has no cost to judge
            self._draft.infos[outline] = Info(TensorProto.INT64, (len(sizes),), np.array([*map(dim_of, sizes)], object))
            self._draft.samples[outline] = info_of_array(np.array(samples, np.int64))
            self._draft.has_outlines = True
            return outline
        parts = [self.ints([size]) if isinstance(size, int) else tensor_of(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def reshape(self, name: str, sizes: Sequence[Size]) -> str:
        """Reshape, by a constant shape wherever 0 and -1 can express it."""
        current = self.info(name).shape or ()
        if current and list(current) == [dim_of(size) for size in sizes]:
            return name
        spelled = [
            0 if not isinstance(size, int) and current[axis : axis + 1] == (dim_of(size),) else size
            for axis, size in enumerate(sizes)
        ]
        if sum(not isinstance(size, int) for size in spelled) == 1 and -1 not in spelled:
            spelled = [size if isinstance(size, int) else -1 for size in spelled]
        result = self.op("Reshape", name, self.ints(spelled))
        if -1 not in sizes:
            self.declare(result, sizes)
        return result

    def transpose(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.op("Transpose", name, perm=list(order))

    def with_axes(self, op: str, name: str, axes: Sequence[int], **attributes: int) -> str:
        """Squeeze, Unsqueeze or a reduction, whose axes are an attribute or an input by opset."""
        if arguments.place(op, self.opset, "axes") is None:
            return self.op(op, name, axes=list(axes), **attributes)
        return self.op(op, name, self.ints(axes), **attributes)

    def slice(self, name: str, cuts: Mapping[int, tuple[Size, Size]], step: int = 1) -> str:
        """Keep `start <= index < end` along each axis of `cuts`. The bounds must lie within the tensor."""
        before = self.info(name)
        shape = list(before.shape or ())
        cuts = {a: (s, e) for a, (s, e) in cuts.items() if step > 1 or s != 0 or shape[a : a + 1] != [dim_of(e)]}
        if not cuts:
            return name
        axes, starts, ends = list(cuts), [s for s, _ in cuts.values()], [e for _, e in cuts.values()]
        for i, axis in enumerate(axes):  # count from the far end where that makes a bound constant
            gap = dim_of(ends[i]) - shape[axis] if shape and not isinstance(ends[i], int) else None
            ends[i] = (gap or np.iinfo(np.int64).max) if isinstance(gap, int) else ends[i]
        if self.opset >= 10:
            steps = [self.ints([step] * len(axes))] if step > 1 else []
            result = self.op("Slice", name, self.ints(starts), self.ints(ends), self.ints(axes), *steps)
        elif step == 1 and all(isinstance(bound, int) for bound in (*starts, *ends)):
            result = self.op("Slice", name, starts=starts, ends=ends, axes=axes)
        else:
            raise Refused("opset-too-old", "a Slice with a step or a dynamic bound needs opset 10")
        if shape and self.info(result).value is None:
            for axis, (start, end) in cuts.items():
                shape[axis] = (dim_of(end) - dim_of(start) + step - 1) // step
            self._draft.infos[result] = Info(before.dtype, tuple(shape))
        return result

    def clip(self, name: str, low: float, high: float) -> str:
        if arguments.place("Clip", self.opset, "min") is None:
            return self.op("Clip", name, min=float(low), max=float(high))
        return self.op("Clip", name, self.literal(low, name), self.literal(high, name))

    def cast(self, name: str, dtype: int) -> str:
        return name if self.info(name).dtype == dtype else self.op("Cast", name, to=dtype)

    def pad(self, name: str, amounts: Mapping[int, tuple[Size, Size]], rank: int | None = None) -> str:
        """Add zeros before and after along each axis of `amounts`."""
        rank = len(self.sizes(name, rank))
        pads = [amounts.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
        if all(amount == 0 for amount in pads):
            return name
        if self.opset >= 11:
            return self.op("Pad", name, self.ints(pads))
        if not all(isinstance(amount, int) for amount in pads):
            raise Refused("opset-too-old", "padding by a dynamic amount needs opset 11")
        return self.op("Pad", name, pads=pads)


def fresh_name(edit: Edit, stem: str) -> str:
    """For a tensor of a new subgraph."""
    return edit._draft.fresh(f"{edit._draft.anchor.name}/{edit._draft.tag}/{stem}")


def sizes_in(edit: Edit, name: str) -> list[Size]:
    """The entries of a vector of sizes, which may be computed at run time."""
    info, sample = edit.info(name), edit._draft.sample_info(name).known
    if info.size is None:
        raise Refused("unknown-shape", f"the length of '{name}' is not known")
    dims = [symbol(f"{name}({i})") for i in range(info.size)] if info.value is None else info.value.ravel().tolist()

    def entry(index: int) -> Size:
        def read() -> str:
            return edit.op("Gather", edit.cast(edit.reshape(name, [-1]), TensorProto.INT64), edit.ints([index]))

        return Extent(edit, dims[index], read, None if sample is None else int(sample.flat[index]))

    return [dim if isinstance(dim, int) else entry(index) for index, dim in enumerate(dims)]
