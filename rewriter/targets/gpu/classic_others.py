"""The time that classic TensorRT takes for the nodes without weights."""

from __future__ import annotations

import math

from rewriter.graph import arguments, operators
from rewriter.graph.int8 import clips_integers
from rewriter.graph.node import Node
from rewriter.graph.operators import POINTWISE
from rewriter.targets.gpu.classic_fusion import Fusions
from rewriter.targets.gpu.classic_int8 import Int8Flow
from rewriter.targets.gpu.classic_kernels import FIXED_US, INT8_VECTOR, KERNELS, VECTOR
from rewriter.targets.gpu.classic_layout import Layouts
from rewriter.targets.gpu.costs import RATES, TRIFLE_US, Work, reorders, sampled

_RATE: dict[str, float] = RATES["tensorrt"]["per_million"]
_MYELIN_RATE: dict[str, float] = _RATE | RATES["tensorrt"]["myelin"]
_READ_IN_PLACE = POINTWISE | operators.WEIGHTED | {"Concat"}
_SHORT_ACTIVATIONS = operators.UNARY - {"Erf", "Gelu"}
_STREAM, _COPY = KERNELS["stream"], KERNELS["copy"]


class Others:
    """`scale` is how many times longer an element takes than one of FP16 on the measured card.

    `int8` is given for a model whose Q/DQ nodes decide the type of each tensor.
    """

    def __init__(self, layouts: Layouts, scale: float, int8: Int8Flow | None) -> None:
        self._layouts, self._side, self._scale, self._int8 = layouts, layouts.side, scale, int8
        self._fusions = int8.fusions if int8 else Fusions(layouts)

    def _is_int8(self, name: str) -> bool:
        return self._int8 is not None and self._int8.is_int8(name)

    def _elements(self, name: str, packed: bool = False) -> float:
        return self._layouts.elements(name, packed) * self._scale / (2 if self._is_int8(name) else 1)

    def _size(self, node: Node, *names: str) -> float:
        """In millions of elements, in the node's layout."""
        packed = self._layouts.writes_packed(node)
        return sum(self._elements(name, packed) for name in names)

    def _is_aligned(self, node: Node) -> bool:
        return self._layouts.is_aligned_on_channels(node, INT8_VECTOR if self._is_int8(node.outputs[0]) else VECTOR)

    def _realigning_us(self, node: Node) -> float:
        """In INT8, channels are joined or parted inside a vector only in a narrower layout, between reformats."""
        if not self._is_int8(node.outputs[0]):
            return 0
        is_on_channels = self._layouts.is_aligned_on_channels(node, 1)
        if not is_on_channels or self._is_aligned(node):
            return 0
        return sum(KERNELS["reformat"].us(self._layouts.elements(name) * self._scale) for name in node.outputs)

    def _quantizer(self, int8: Int8Flow, node: Node) -> tuple[Work, float]:
        is_first = node.op == "QuantizeLinear"
        if converted := int8.converted(node):
            return Work.QUANTIZERS, KERNELS["quantize" if is_first else "dequantize"].us(converted * self._scale)
        readers, head = self._layouts.readers(node.outputs[0]), self._fusions.head(node)
        is_inner = not is_first and all(self._fusions.head(reader) is head for reader in readers)
        if is_inner and head.op in POINTWISE and head.op not in operators.QUANTIZERS:
            return Work.QUANTIZERS, self._layouts.elements(node.outputs[0]) * self._scale * _RATE["inner_pair"]
        return Work.QUANTIZERS, TRIFLE_US

    def cost(self, node: Node) -> tuple[Work, float]:
        """It is a trifle if the node is fused or only renames memory."""
        if node.op in operators.RESHAPES or node.op == "Dropout" or self._layouts.is_fused_pad(node):
            return Work.COPIES, TRIFLE_US
        if self._int8 and node.op in operators.QUANTIZERS:
            return self._quantizer(self._int8, node)
        if self._int8 and clips_integers(self._side, node):
            return Work.OTHER, _STREAM.us(self._layouts.elements(node.outputs[0]) * self._scale)
        if node.op in POINTWISE and node.op != "Where":
            return Work.OTHER, self._pointwise_us(node)
        if node.op in operators.MOVES or node.op in ("Concat", "Pad", "Where"):
            return Work.COPIES, self._copy_us(node)
        read, written = self._size(node, *self._layouts.operands(node)), self._size(node, *node.outputs)
        if node.op in operators.GLOBAL_POOLS or node.op in operators.REDUCTIONS:
            return Work.OTHER, self._reduction_us(node, read)
        if node.op in operators.SOFTMAXES:
            return Work.OTHER, self._softmax_us(node, written)
        if node.op in operators.NORMS:
            extra = self._unit_axis_us(node, written) if node.op in operators.TRAILING_NORMS else 0
            return Work.OTHER, _STREAM.launch + max(read, written) * _RATE["norm"] + extra
        return Work.OTHER, _STREAM.us(read + written)

    def _pointwise_us(self, node: Node) -> float:
        is_myelin, extra = node in self._layouts.myelin, 0.0
        if node.op in ("Erf", "Gelu") and self._fusions.head(node).op in operators.WEIGHTED:
            extra = self._size(node, *node.outputs) * (_MYELIN_RATE if is_myelin else _RATE)["erf"]
        operands = self._layouts.operands(node)
        if len(operands) > 1 and not is_myelin and len(set(map(self._side.sample, operands))) > 1:
            extra = self._size(node, *node.outputs) * _RATE["broadcast"]
        if self._fusions.is_fused(node):
            loaded = self._fusions.further_reads(node)
            return TRIFLE_US + extra + (self._size(node, *loaded) * _STREAM.rate if loaded else 0)
        if node.op == "BatchNormalization":
            return KERNELS["scale"].us(self._size(node, *node.outputs))
        is_short = node.op in _SHORT_ACTIVATIONS and self._layouts.flow.has_one_use(node.inputs[0])
        kernel = KERNELS["activation"] if is_short and not is_myelin else _STREAM
        return extra + kernel.us(self._size(node, *operands, *node.outputs))

    def _softmax_us(self, node: Node, written: float) -> float:
        if node in self._layouts.myelin:
            time = written * _MYELIN_RATE["softmax"]
        else:
            time = KERNELS["softmax"].us(written) + (written * _RATE["inner_softmax"] if self._is_inner(node) else 0)
        return max(time, self._walked(node) * FIXED_US["softmax_step"])

    def _is_inner(self, node: Node) -> bool:
        """Whether it works along other axes than the last that has a length."""
        shape = self._side.sample(node.inputs[0]) or ()
        last = len(shape) - 1
        if node.op in operators.REDUCTIONS:
            last = max((axis for axis, size in enumerate(shape) if size > 1), default=last)
        return last not in (arguments.axes(sampled(self._side), node) or [last])

    def _walked(self, node: Node) -> int:
        """The steps along a node's axes that have a kept axis behind them. A small batch does not shorten these."""
        shape, axes = self._side.sample(node.inputs[0]) or (), arguments.axes(sampled(self._side), node) or []
        kept = [axis for axis, size in enumerate(shape) if size > 1 and axis not in axes]
        return sum(shape[axis] for axis in axes if kept and axis < kept[-1])

    def _reduction_us(self, node: Node, read: float) -> float:
        if not self._layouts.writes_packed(node):
            is_slow = node in self._layouts.myelin and self._is_inner(node)
            time = KERNELS["reduce"].us(read) + (read * _MYELIN_RATE["inner_reduction"] if is_slow else 0)
            return max(time, self._walked(node) * FIXED_US["reduction_step"])
        walked = math.prod((self._side.sample(node.inputs[0]) or ())[2:])
        walk = min(walked * FIXED_US["position"], FIXED_US["longest_walk"])
        return KERNELS["reduce"].launch + max(read * _RATE["packed_pool"], walk)

    def _copy_us(self, node: Node) -> float:
        if node.op == "Concat":
            return self._concat_us(node) + self._realigning_us(node)
        written = self._size(node, *node.outputs)
        if node.op == "Where":
            return FIXED_US["mask"] + written * _COPY.rate
        if node.op in ("Slice", "Split"):
            return self._slice_us(node, written) + self._realigning_us(node)
        if node.op in ("Pad", "Expand", "Tile"):
            return KERNELS["pad"].us(written)
        if node.op == "Gather" and node in self._layouts.myelin:
            return written * _MYELIN_RATE["gather"]
        if node.op == "Transpose":
            return self._transpose_us(node, written)
        return self._shuffle_us(node, written)

    def _shuffle_us(self, node: Node, written: float) -> float:
        return KERNELS["shuffle"].us(written) + self._unit_axis_us(node, written)

    def _unit_axis_us(self, node: Node, written: float) -> float:
        data, result = self._side.sample(node.inputs[0]) or (), self._side.sample(node.outputs[0]) or ()
        return written * _RATE["unit_axis"] if data[-1:] == result[-1:] == (1,) else 0

    def _concat_us(self, node: Node) -> float:
        """A kernel whose result nothing else reads writes it straight into a Concat of whole vectors."""
        layouts, time = self._layouts, TRIFLE_US
        packed = layouts.writes_packed(node)
        on_channels = node.attribute("axis", 1) % len(self._side.sample(node.outputs[0]) or (0,)) == 1
        if packed:
            on_channels = self._is_aligned(node)
        for place, name in enumerate(node.inputs):
            if not layouts.flow.is_data(name):
                continue
            source = self._side.producer(name)
            is_computed = source is not None and (source.op in operators.WEIGHTED or source.op in POINTWISE)
            is_own = layouts.flow.has_one_use(name) and name not in node.inputs[:place]
            if not (on_channels and is_computed and is_own and layouts.is_packed(name) == packed):
                time += _COPY.us(self._elements(name))
        return time

    def _slice_us(self, node: Node, written: float) -> float:
        """A run of channels is read in place by a layer or an activation."""
        layouts, side = self._layouts, self._side
        if layouts.is_cut_by_its_copy(node):
            return TRIFLE_US
        readers = [reader for name in node.outputs for reader in layouts.readers(name)]
        in_place = all(reader.op in _READ_IN_PLACE for reader in readers)
        is_whole = node in layouts.myelin or self._is_aligned(node)
        if in_place and is_whole and not any(map(side.is_output, node.outputs)):
            return TRIFLE_US
        is_strided = any(step != 1 for step in arguments.listed(sampled(side), node, "steps") or ())
        line = KERNELS["pad"] if is_strided else _COPY
        return line.launch * len(node.outputs) + written * line.rate

    def _transpose_us(self, node: Node, written: float) -> float:
        if not reorders(self._side, node) or self._follows_a_transpose(node):
            return TRIFLE_US
        layouts = self._layouts
        if node not in layouts.myelin:
            return self._shuffle_us(node, written)
        # Not even a trifle: to move such a Transpose gains nothing, and was seen to lose.
        if layouts.reads_packed(node):
            return 0
        if layouts.writes_packed(node):  # Myelin stores the tensor twice if it is also read as it is
            return 0 if layouts.flow.has_one_use(node.inputs[0]) else _COPY.us(written)
        if self._is_beside_a_product(node):
            return TRIFLE_US
        is_scattered = layouts.myelin.is_linear(node) and self._makes_a_map(node)
        return KERNELS["shuffle" if is_scattered else "reformat"].us(written)

    def _makes_a_map(self, transpose: Node) -> bool:
        """Whether a convolution reads it, perhaps through a reshape."""
        return any(node.op in operators.CONVOLUTIONS for node in self._readers_through(transpose, "Reshape"))

    def _readers_through(self, node: Node, op: str) -> list[Node]:
        """The readers of a node, and those of any of them that has this operator."""
        readers = self._layouts.readers(node.outputs[0])
        later = [each for reader in readers if reader.op == op for each in self._layouts.readers(reader.outputs[0])]
        return readers + later

    def _follows_a_transpose(self, node: Node) -> bool:
        """Transposes with only reshapes between them run as one."""
        side, flow = self._side, self._layouts.flow
        source = side.producer(node.inputs[0])
        while source is not None and source.op in operators.RESHAPES and flow.has_one_use(source.outputs[0]):
            source = side.producer(source.inputs[0])
        if source is None or source.op != "Transpose":
            return False
        return reorders(side, source) and flow.has_one_use(source.outputs[0])

    def _is_beside_a_product(self, node: Node) -> bool:
        """Attention's products read and write their heads by strides."""
        nearby = (self._side.producer(node.inputs[0]), *self._readers_through(node, "Mul"))
        return any(each and each.op == "MatMul" and len(self._layouts.operands(each)) > 1 for each in nearby)
