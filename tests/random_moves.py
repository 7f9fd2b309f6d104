"""The single operators that random graphs are grown from."""

from __future__ import annotations

import math

import numpy as np
from nets import BF16, FP16, FP32, NEWEST_OPSET, Net
from onnx import TensorProto, helper, numpy_helper

_UNARY = "Relu Relu LeakyRelu Sigmoid Tanh Elu Selu Abs Neg Softplus Softsign HardSigmoid Erf Sin Cos Identity Atan"
_UNARY += " Gelu HardSwish Mish Celu Floor Sign Shrink ThresholdedRelu"
CHANNELS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16)


def random_net(rng, opsets=range(9, NEWEST_OPSET + 1)):
    opset = rng.choice(opsets)
    dtype = rng.choice([FP32, FP32, FP32, FP16, BF16 if opset >= 22 else FP32])
    return Net(opset, dtype, rng.choice(["initializer", "initializer", "constant", "subgraph"]), rng.getrandbits(32))


def random_input(rng, net, channels, least):
    """Each spatial axis has at least the length in `least`."""
    dynamic, spread = rng.random() < 0.5, (12, 6, 3)[len(least) - 1]
    lengths = [tuple(rng.sample(range(n, n + spread), 2)) for n in least]
    batch = rng.choice([(2, 3), (1, 2), 2]) if dynamic else rng.choice([1, 2])
    return net.input(batch, channels, *(pair if dynamic and rng.random() < 0.7 else pair[0] for pair in lengths))


def random_window(rng, rank, transposed=False, strides=(1, 1, 2, 3), kernels=(1, 2, 3, 3, 4, 5)):
    """A kernel, its attributes, and the least length that each axis of the input needs."""
    kernel = [rng.choice(kernels if rank < 3 else kernels[:4]) for _ in range(rank)]
    stride, dilation = [rng.choice(strides) for _ in kernel], [rng.choice([1, 1, 1, 2, 3]) for _ in kernel]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    attributes = {"strides": stride, "dilations": dilation, "kernel_shape": kernel}
    attributes = {name: value for name, value in attributes.items() if max(value) > 1 or rng.random() < 0.5}
    mode = rng.choice(["pads"] * 4 + ["", "VALID", "SAME_UPPER", "SAME_LOWER"])
    pads = [rng.randrange(span + (rng.random() < 0.05)) for span in spans * 2]
    if mode != "pads":
        pads = [0] * len(pads)
    if mode.startswith("SAME") and any(s > span + (not transposed) for s, span in zip(stride, spans, strict=True)):
        mode = ""  # the padding would be negative, on which runtimes disagree
    if mode:
        attributes |= {"pads": pads} if mode == "pads" else {"auto_pad": mode}
    if transposed and not mode.startswith("SAME") and rng.random() < 0.4:
        attributes["output_padding"] = [rng.randrange(s) for s in stride]
    gaps = [(pads[i] + pads[i + rank] - span) for i, span in enumerate(spans)]
    least = [-(-(gap + 1) // s) + 1 if transposed else -gap for gap, s in zip(gaps, stride, strict=True)]
    return kernel, attributes, [1 if mode.startswith("SAME") else max(n, 1) for n in least]


class Grower:
    """Each public method tries to add an operator to the tensor `x`, and gives None where that does not fit."""

    def __init__(self, rng, net, quantized):
        self.rng, self.net, self.quantized, self.pool = rng, net, quantized, []

    def _axis(self, x, first=0):
        rank = len(self.net.shape(x))
        return self.rng.randrange(first, rank) - rank * (self.net.opset >= 11 and self.rng.random() < 0.4)

    def _fixed(self, x, axis):
        return len({shape[axis] for shape in self.net.shapes[x]}) == 1

    def _least(self, x, axis):
        return min(shape[axis] for shape in self.net.shapes[x])

    def _partner(self, x, fits):
        pairs = {y: zip(self.net.shapes[x], self.net.shapes[y], strict=True) for y in self.pool}
        found = [y for y, both in pairs.items() if all(len(a) == len(b) and fits(a, b) for a, b in both)]
        return self.rng.choice([y for y in found if y != x] or [x])

    def _indices(self, values, dtype=None):
        dtype = dtype or self.rng.choice([TensorProto.INT64, TensorProto.INT32])
        return self.net.constant(np.minimum(values, 2**31 - 1) if dtype == TensorProto.INT32 else values, dtype)

    def _sliced(self, x, starts, ends, axes, steps=None):
        """With bounds of either type, and with the optional inputs given, empty or left off."""
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        lists = {"starts": starts, "ends": ends, "axes": axes, "steps": steps or [1] * len(axes)}
        if rng.random() < 0.3:
            listed = {axis % rank: place for place, axis in enumerate(axes)}
            count = rank if rng.random() < 0.8 else max(listed) + 1
            for key, whole in (("starts", 0), ("ends", 2**31 - 1), ("steps", 1)):
                lists[key] = [lists[key][listed[axis]] if axis in listed else whole for axis in range(count)]
            lists["axes"] = None
        if set(lists["steps"]) == {1} and (net.opset < 10 or rng.random() < 0.7):
            lists["steps"] = None
        if net.opset < 10:
            return net.op("Slice", x, **lists)
        dtype = rng.choice([TensorProto.INT64, TensorProto.INT64, TensorProto.INT32])
        inputs = ["" if values is None else self._indices(values, dtype) for values in lists.values()]
        while not inputs[-1] and rng.random() < 0.8:
            inputs.pop()
        return net.op("Slice", x, *inputs)

    def _layer(self, x, outputs, kernel, transposed=False, **attributes):
        rng, net, group = self.rng, self.net, attributes.get("group", 1)
        if not self.quantized or rng.random() < 0.2:
            y = net.conv(x, outputs, kernel, rng.random() < 0.7, transposed, **attributes)
            if len(net.nodes[-1].input) == 2 and rng.random() < 0.15:
                net.nodes[-1].input.append("")
            return y
        axis = rng.choice([None, int(transposed)]) if net.opset >= 13 else None
        shape = net.conv_weights(x, outputs, kernel, group, transposed)
        weights = net.quantized_weight(shape, axis, rng.choice([0, 0, 0, 6]), rng.random() < 0.6)
        bias = rng.choice([[], [net.weight(outputs)], [net.quantized_weight((outputs,))]])
        return net.op("ConvTranspose" if transposed else "Conv", self.quantize(x), weights, *bias, **attributes)

    def conv(self, x):
        rng, shape = self.rng, self.net.shape(x)
        transposed = rng.random() < 0.2
        kernel, attributes, least = random_window(rng, len(shape) - 2, transposed)
        if not self._fixed(x, 1) or any(self._least(x, i) < n for i, n in enumerate(least, 2)):
            return None
        group = rng.choice([1, rng.choice([g for g in range(1, shape[1] + 1) if shape[1] % g == 0])])
        outputs = rng.choice(CHANNELS) if group == 1 else group * rng.choice([1, 1, 2, 3])
        return self._layer(x, outputs, kernel, transposed, group=group, **attributes)

    def same_conv(self, x):
        shape, kernel = self.net.shape(x), self.rng.choice([1, 3])
        outputs, pads = self.rng.choice([shape[1], self.rng.choice(CHANNELS)]), [kernel // 2] * 2 * (len(shape) - 2)
        return self._layer(x, outputs, kernel, pads=pads) if self._fixed(x, 1) else None

    def dilated_conv(self, x):
        rng, shape = self.rng, self.net.shape(x)
        dilation, before = rng.choice([16, 18, 20]), rng.choice([0, 1, 1, 2])
        pads = [before * dilation, (2 - before) * dilation + rng.choice([0, 0, 2])]
        fits = len(shape) == 3 and self._fixed(x, 1)
        return self._layer(x, rng.choice(CHANNELS), 3, dilations=[dilation], pads=pads) if fits else None

    def add_zeros(self, x):
        net = self.net
        fill = np.array([self.rng.choice([0, 0, 0, 1])], helper.tensor_dtype_to_np_dtype(net.types[x]))
        zeros = net.op("ConstantOfShape", net.op("Shape", x), value=numpy_helper.from_array(fill), shapes=net.shapes[x])
        return net.op("Add", *self.rng.sample([x, zeros], 2))

    def idle(self, x):
        """An operator that changes nothing, or one that only nearly does."""
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        moves = [
            lambda: net.op(rng.choice(["Dropout", "Identity", "Sum"]), x),
            lambda: net.op("Concat", x, axis=self._axis(x)),
            lambda: net.op("Transpose", x, perm=list(range(rank))),
            lambda: net.op("Expand", x, net.ints([1] * rng.randint(1, rank))),
            lambda: net.op("Tile", x, net.ints([1] * rank)),
            lambda: net.op("Reshape", x, net.op("Shape", x), shapes=net.shapes[x]),
            lambda: net.listed("Pad", x, {"pads": [0] * 2 * rank}),
            lambda: net.listed("Squeeze", net.listed("Unsqueeze", x, {"axes": [1]}), {"axes": [1]}),
            lambda: self._sliced(x, [0], [rng.choice([2**31 - 1, net.shape(x)[-1]])], [rank - 1]),
            lambda: net.op(rng.choice(["Add", "Sub"]), x, net.constant(rng.choice([0, 0, 0.01]))),
            lambda: net.op(rng.choice(["Mul", "Div"]), x, net.constant(np.ones([1] * rng.randint(0, rank)))),
        ]
        return rng.choice(moves)()

    def doubled(self, x):
        """The node that makes `x` once more, perhaps with its operands swapped."""
        net = self.net
        node = next((each for each in net.nodes if list(each.output) == [x]), None)
        if node is None or any(attribute.HasField("g") for attribute in node.attribute):
            return None
        inputs = node.input[:: self.rng.choice([1, -1])] if node.op_type in ("Add", "Sub") else node.input
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        return net.op("Add", x, net.op(node.op_type, *inputs, shapes=net.shapes[x], **attributes))

    def computed_reshape(self, x):
        """Joins two axes, with every other size read from the tensor at run time."""
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        sizes = [net.op("Gather", net.op("Shape", x), net.ints([axis])) for axis in range(rank)]
        axis = rng.randrange(1, rank - 1)
        sizes[axis : axis + 2] = [net.ints([-1]) if rng.random() < 0.4 else net.op("Mul", *sizes[axis : axis + 2])]
        shapes = [[*s[:axis], s[axis] * s[axis + 1], *s[axis + 2 :]] for s in net.shapes[x]]
        options = {"allowzero": 1} if net.opset >= 14 and rng.random() < 0.5 else {}
        return net.op("Reshape", x, net.op("Concat", *sizes, axis=0), shapes=shapes, **options)

    def shared_weights(self, x):
        earlier = [node for node in self.net.nodes if node.op_type == "Conv"]
        node = self.rng.choice(earlier) if earlier else None
        if node is None or self.net.shapes[node.input[0]] != self.net.shapes[x]:
            return None
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        return self.net.op("Conv", x, *node.input[1:], **attributes)

    def quantize(self, x):
        rng, net = self.rng, self.net
        if not self.quantized:
            return None
        axis = self._axis(x)
        if net.opset >= 13 and rng.random() < 0.15 and self._fixed(x, axis):
            size = net.shape(x)[axis]
            both = net.constant(net.random.uniform(0.02, 0.05, size)), net.constant([0] * size, TensorProto.INT8)
            return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *both, axis=axis), *both, axis=axis)
        zero, dtype = rng.choice([(0, TensorProto.INT8)] * 3 + [(120, TensorProto.UINT8)])
        return net.qdq(x, rng.uniform(0.02, 0.05), zero, dtype)

    def unary(self, x):
        return self.net.op(self.rng.choice(_UNARY.split()), x)

    def partial_function(self, x):
        """Finite on the real data, and not on zeros or on negative values."""
        net, op = self.net, self.rng.choice(["Log", "Sqrt", "Reciprocal", "Exp", "Pow", "Div"])
        if not self._fixed(x, 1):
            return None
        shift = net.weight(net.shape(x)[1], *[1] * (len(net.shape(x)) - 2), positive=True)
        positive = net.op("Add", net.op("Abs", net.op("Tanh", x)), shift)
        operands = {"Pow": [positive, net.constant(self.rng.choice([-0.5, 2, 1.5]))], "Div": [x, positive]}
        return net.op(op, *operands.get(op, [positive]))

    def pole(self, x):
        """A Log, a root or a division that is not finite on silence, or that is guarded against it."""
        rng, net = self.rng, self.net
        size = net.op("Mul", x, x) if rng.random() < 0.5 else net.op("Abs", x)
        guard = rng.choice(["", "", "", "Add", "Max", "Where"])
        safe = net.op(guard, size, net.constant(0.01)) if guard in ("Add", "Max") else size
        op = rng.choice(["Log", "Log", "Div", "Reciprocal"])
        y = net.op("Div", x, net.op("Sqrt", safe)) if op == "Div" else net.op(op, safe)
        if guard == "Where":
            return net.op("Where", net.op("Greater", size, net.constant(0.01)), y, net.constant(0))
        return y

    def mask(self, x):
        """A few elements become -Inf: the least ones, or those at fixed places."""
        net, shape = self.net, self.net.shape(x)
        if self.rng.random() < 0.5 or not self._fixed(x, -1):
            return net.op("Where", net.op("Less", x, net.constant(-2.2)), net.constant(-np.inf), x)
        return net.op("Add", x, net.constant(np.where(np.arange(shape[-1]) == shape[-1] // 2, -np.inf, 0)))

    def clip(self, x):
        low = self.rng.choice([-1.0, 0.0, 0.25])
        if self.net.opset < 11:
            return self.net.op("Clip", x, min=low, max=2.0)
        low, high = self.net.constant(low), self.net.constant(2)
        return self.net.op("Clip", x, *self.rng.choice([[low, high], [low, high], ["", high], [low, ""], [low]]))

    def cast(self, x):
        return self.net.op("Cast", self.net.op("Cast", x, to=FP32), to=self.net.dtype)

    def with_constant(self, x):
        rng, shape = self.rng, self.net.shape(x)
        dims = [n if self._fixed(x, i) and rng.random() < (0.8 if i == 1 else 0.15) else 1 for i, n in enumerate(shape)]
        op = rng.choice(["Add", "Mul", "Sub", "Div", "PRelu", "Max", "Min"])
        operands = [x, self.net.weight(*dims[rng.choice([0, 1, 1, 2, len(dims)]) :], positive=op == "Div")]
        return self.net.op(op, *operands[:: 1 if op in ("Div", "PRelu") else rng.choice([1, -1])])

    def binary(self, x):
        other = self._partner(x, lambda a, b: all(n in (m, 1) for m, n in zip(a, b, strict=True)))
        op = self.rng.choice(["Add", "Add", "Mul", "Sub", "Max", "Sum"])
        return self.net.op(op, *[x, other][:: self.rng.choice([1, -1])])

    def residual(self, x):
        shape = self.net.shape(x)
        if not self._fixed(x, 1):
            return None
        return self.net.op("Add", x, self.net.op("Relu", self._layer(x, shape[1], 3, pads=[1] * 2 * (len(shape) - 2))))

    def second_input(self, x):
        dims = [a if a == b else (a, b) for a, b in zip(*self.net.shapes[x], strict=True)]
        dims = [1 if self.rng.random() < 0.3 else d for d in dims][self.rng.choice([0, 0, 1, 2]) :]
        return None if self.net.prefix else self.net.op(self.rng.choice(["Add", "Mul"]), x, self.net.input(*dims))

    def where(self, x):
        net = self.net
        return net.op("Where", net.op("Greater", x, net.constant(0.3)), x, net.op("Sigmoid", x))

    def gate(self, x):
        net = self.net
        if not self._fixed(x, 1):
            return None
        squeezed = net.op("Relu", net.conv(net.op("GlobalAveragePool", x), self.rng.choice(CHANNELS), 1))
        return net.op("Mul", x, net.op("Sigmoid", net.conv(squeezed, net.shape(x)[1], 1)))

    def concat(self, x):
        axis = self.rng.choice([1, self._axis(x)])
        other = self._partner(x, lambda a, b: list(np.delete(a, axis)) == list(np.delete(b, axis)))
        if self.rng.random() < 0.2 and len(set(self.net.shapes[x])) == 1:
            other = self.net.weight(*self.net.shape(x))
        return self.net.op("Concat", x, other, axis=axis)

    def split(self, x):
        axis = self.rng.choice([1, self._axis(x)])
        size = self.net.shape(x)[axis]
        if size < 2 or not self._fixed(x, axis):
            return None
        if size % 2 == 0 and self.rng.random() < 0.5:
            parts = self.net.op("Split", x, outputs=2, axis=axis, num_outputs=2 if self.net.opset >= 18 else None)
        else:
            first = self.rng.randrange(1, size)
            parts = self.net.listed("Split", x, {"split": [first, size - first]}, outputs=2, axis=axis)
        self.pool.append(parts[0])
        return parts[1]

    def slice(self, x):
        start, end, step = self.rng.choice(
            [(1, 2**40, 1), (0, -1, 1), (1, 4, 1), (-3, 99, 1), (0, 99, 2), (-1, -99, -1)]
        )
        return self._sliced(x, [start], [end], [self._axis(x, 1)], [step])

    def gather(self, x):
        axis = self._axis(x, 1)
        picks = self.rng.choices(range(self._least(x, axis)), k=self.rng.randint(1, 5))
        return self.net.op("Gather", x, self._indices(picks), axis=axis)

    def pad(self, x):
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        mode = rng.choice(["constant", "constant", "edge", "reflect"])
        first = 1 if mode == "constant" and rng.random() < 0.3 else 2
        pads = [rng.randrange(min(3, self._least(x, i))) * (i >= first) for i in list(range(rank)) * 2]
        value = rng.choice([0.0, -1.5])
        if net.opset < 11:
            return net.op("Pad", x, pads=pads, mode=mode, value=value)
        if net.opset >= 18 and rng.random() < 0.4:
            return net.op("Pad", x, net.ints([pads[rank - 1], pads[-1]]), "", self._indices([-1]), mode=mode)
        fill = [net.constant(value)] if value else []
        return net.op("Pad", x, net.ints(pads), *fill, mode=mode)

    def pooling(self, x):
        rng, rank = self.rng, len(self.net.shape(x)) - 2
        op = rng.choice(["MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool"])
        if op.startswith("Global"):
            return self.net.op(op, x)
        kernel = [min(rng.choice([1, 2, 2, 3, 3, 4, 9]), self._least(x, i + 2)) for i in range(rank)]
        attributes = {"kernel_shape": kernel, "strides": [rng.choice([1, 2, k, rng.randint(1, k)]) for k in kernel]}
        mode = rng.choice(["pads", "pads", "pads", "", "", "VALID", "SAME_UPPER", "SAME_LOWER"])
        if mode == "pads":
            attributes["pads"] = [rng.randrange(k) for k in kernel * 2]
        elif mode == "VALID" or (mode and all(s <= k for s, k in zip(attributes["strides"], kernel, strict=True))):
            attributes["auto_pad"] = mode
        if self.net.opset >= {"LpPool": 18}.get(op, 10):
            attributes["ceil_mode"] = rng.choice([None, 0, 1, 1])
        if op == "AveragePool":
            attributes["count_include_pad"] = rng.choice([None, 0, 1])
        may_dilate = self.net.opset >= {"MaxPool": 10, "LpPool": 18, "AveragePool": 19}[op] and not mode
        if may_dilate and rng.random() < 0.2:
            attributes["dilations"] = [2 if 2 * k <= self._least(x, i) else 1 for i, k in enumerate(kernel, 2)]
        return self.net.op(op, x, **attributes)

    def norm(self, x):
        net, shape = self.net, self.net.shape(x)
        kind = self.rng.choice(["batch", "batch", "instance", "group", "layer"])
        if not self._fixed(x, 1) or (kind != "batch" and min(math.prod(s[2:]) for s in net.shapes[x]) < 4):
            return None
        if kind == "batch":
            return net.batch_norm(x)
        if kind == "layer":
            fits = net.opset >= 17 and self._fixed(x, -1) and shape[-1] > 3
            return net.op("LayerNormalization", x, net.weight(shape[-1]), net.weight(shape[-1])) if fits else None
        operands = x, net.weight(shape[1]), net.weight(shape[1])
        if kind == "instance" or net.opset < 21:
            return net.op("InstanceNormalization", *operands, epsilon=0.01)
        return net.op("GroupNormalization", *operands, num_groups=2 - shape[1] % 2, epsilon=0.01, shapes=net.shapes[x])

    def softmax(self, x):
        return self.net.op(self.rng.choice(["Softmax", "LogSoftmax"]), x, axis=self.rng.choice([None, self._axis(x)]))

    def reduce(self, x):
        op = self.rng.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
        return self.net.listed(op, x, {"axes": [self._axis(x)]}, keepdims=int(self.rng.random() < 0.7))

    def resize(self, x):
        rng, net = self.rng, self.net
        scales = [1, 1] + [rng.choice([1, 2, 2, 1.5]) for _ in net.shape(x)[2:]]
        mode = rng.choice(["nearest", "linear"]) if len(scales) < 5 else "nearest"
        if net.opset < 11:
            return net.op("Resize" if net.opset == 10 else "Upsample", x, net.constant(scales, FP32), mode=mode)
        roi = "" if net.opset >= 13 else net.constant([], FP32)
        how = rng.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        attributes = {"mode": mode, "coordinate_transformation_mode": how}
        if net.opset >= 18 and rng.random() < 0.3:
            return net.op("Resize", x, roi, net.constant(scales[-1:], FP32), axes=[len(scales) - 1], **attributes)
        like = self._partner(x, lambda a, b: a[:2] == b[:2])
        if like != x:
            return net.op("Resize", x, roi, roi, net.op("Shape", like), shapes=net.shapes[like], **attributes)
        if self._fixed(x, 0) and self._fixed(x, 1) and rng.random() < 0.4:
            sizes = [int(n * s) for n, s in zip(net.shape(x), scales, strict=True)]
            return net.op("Resize", x, roi, roi, net.ints(sizes), **attributes)
        return net.op("Resize", x, roi, net.constant(scales, FP32), **attributes)

    def transpose(self, x):
        rank = len(self.net.shape(x))
        order = [0, *self.rng.sample(range(1, rank), rank - 1)]
        return self.net.op("Transpose", x, perm=self.rng.choice([order, order, order, None]))

    def reshape(self, x):
        rng, net, shape = self.rng, self.net, self.net.shape(x)
        kind = rng.choice(["flat", "unsqueeze", "squeeze", "flatten", "groups", "same"])
        if kind == "unsqueeze":
            axis = rng.randrange(len(shape) + 1) - (len(shape) + 1) * (net.opset >= 11 and rng.random() < 0.4)
            return net.listed("Unsqueeze", x, {"axes": [axis]}) if len(shape) < 5 else None
        if kind == "squeeze":
            ones = [i for i in range(len(shape)) if all(s[i] == 1 for s in net.shapes[x])]
            return net.listed("Squeeze", x, {"axes": [rng.choice(ones)]}) if ones else None
        if kind == "flatten":
            return net.op("Flatten", x, axis=self._axis(x))
        if kind == "flat":
            return net.op("Reshape", x, net.ints([0, 0, -1]))
        inner = net.op("Tanh", net.op("Reshape", x, net.ints([0, 1 if kind == "same" else 2 - shape[1] % 2, -1])))
        return net.op("Reshape", inner, net.op("Shape", x), shapes=net.shapes[x])

    def filled(self, x):
        net = self.net
        value = helper.make_tensor("", net.dtype, [1], [0.5])
        fill = net.op("ConstantOfShape", net.op("Shape", x), value=value, shapes=net.shapes[x])
        return net.op("Add", x, fill)

    def repeat(self, x):
        shape = self.net.shape(x)
        if self.rng.random() < 0.5:
            return self.net.op("Tile", x, self.net.ints([self.rng.choice([1, 1, 2]) for _ in shape]))
        ones = [all(s[i] == 1 for s in self.net.shapes[x]) for i in range(len(shape))]
        return self.net.op("Expand", x, self.net.ints([3 if one else 1 for one in ones]))

    def product(self, x):
        rng, net, size = self.rng, self.net, self.net.shape(x)[-1]
        if not self._fixed(x, -1):
            return None
        outputs, scale = rng.choice(CHANNELS), size**-0.5
        if len(net.shape(x)) != 2:
            return net.op("MatMul", x, net.weight(size, outputs, scale=scale))
        flipped, bias = rng.randrange(2), net.weight(*rng.choice([(outputs,), (1, outputs), (1,), ()]))
        weights = net.weight(*(size, outputs)[:: 1 - 2 * flipped], scale=scale)
        return net.op("Gemm", x, weights, bias, transB=flipped, alpha=rng.choice([1.0, 0.5]))

    def branch(self, x):
        net = self.net
        if net.prefix or not self._fixed(x, 1) or net.opset < 11:
            return None
        condition, branches = net.input(dtype=TensorProto.BOOL), {}
        for side in ("then", "else"):
            inner = net.body(f"{condition}{side}/")
            grower = Grower(self.rng, inner, self.quantized)
            branches[f"{side}_branch"] = inner.graph(grower.residual(x) if self.rng.random() < 0.7 else grower.clip(x))
        return net.op("If", condition, shapes=net.shapes[x], **branches)
