"""The groups of operators that real networks have and that passes look for, each with random near misses."""

from __future__ import annotations

import itertools
import math

import numpy as np
from nets import FP32
from random_moves import CHANNELS, Grower


class Patterns(Grower):
    """As for `Grower`, each public method adds to the tensor `x`, or gives None."""

    def _image(self):
        """An input whose sides the usual factors divide."""
        rng = self.rng
        sides = [rng.choice([4, 6, 8, 12]) for _ in range(2)]
        if rng.random() < 0.25:
            sides = [(side, side + 4) for side in sides]
        return self.net.input(rng.choice([1, 1, 2, (1, 2)]), rng.choice([1, 3, 3, 4, 8]), *sides)

    def _is_static(self, x, first=1):
        return all(self._fixed(x, axis) for axis in range(first, len(self.net.shape(x))))

    def _is_image(self, x):
        return len(self.net.shape(x)) == 4 and self._fixed(x, 1)

    def _same(self, x, outputs, kernel=None, **attributes):
        kernel = kernel or self.rng.choice([1, 1, 3])
        return self._layer(x, outputs, kernel, pads=[kernel // 2] * 2 * (len(self.net.shape(x)) - 2), **attributes)

    def _activated(self, x):
        net, kind = self.net, self.rng.choice(["", "", "Relu", "Relu", "LeakyRelu", "Sigmoid", "SiLU", "norm"])
        if kind == "SiLU":
            return net.op("Mul", x, net.op("Sigmoid", x))
        if kind == "norm":
            return net.batch_norm(x) if self._fixed(x, 1) else x
        return net.op(kind, x) if kind else x

    def _read(self, x):
        """A convolution of any kind, mostly."""
        channels = self.net.shape(x)[1]
        kind = self.rng.choice(["plain", "plain", "plain", "depthwise", "any", "none"])
        if kind == "depthwise":
            return self._same(self._same(x, channels, 3, group=channels), self.rng.choice(CHANNELS), 1)
        if kind == "any":
            return self.conv(x)
        return x if kind == "none" else self._same(x, self.rng.choice(CHANNELS))

    def _reshaped(self, x, *dims):
        """`dims` follow the batch."""
        batch = self.net.shape(x)[0] if self._fixed(x, 0) and self.rng.random() < 0.6 else self.rng.choice([0, -1])
        return self.net.op("Reshape", x, self.net.ints([batch, *dims]))

    def _cut(self, x, axis, sizes):
        net = self.net
        if self.rng.random() < 0.5:
            return net.listed("Split", x, {"split": sizes}, outputs=len(sizes), axis=axis)
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [self._sliced(x, [a], [b], [axis]) for a, b in edges]

    def _shuffled(self, x, groups):
        channels, *sides = self.net.shape(x)[1:]
        order = [0, 2, 1, *range(3, 3 + len(sides))]
        grouped = self._reshaped(x, groups, channels // groups, *sides)
        return self._reshaped(self.net.op("Transpose", grouped, perm=order), channels, *sides)

    def channel_shuffle(self, x):
        if not self._is_static(x):
            return None
        groups, each = self.rng.choice([2, 2, 3, 4]), self.rng.choice([2, 3, 4])
        return self._read(self._shuffled(self._activated(self._same(x, groups * each)), groups))

    def shuffle_units(self, x):
        if not self._is_static(x):
            return None
        half = self.rng.choice([2, 3, 4])
        y = self._activated(self._same(x, 2 * half))
        for _ in range(self.rng.choice([1, 2, 3])):
            kept, worked = self._cut(y, 1, [half, half])
            y = self._shuffled(self.net.op("Concat", kept, self._activated(self._same(worked, half)), axis=1), 2)
        return self._read(y)

    def gathered_channels(self, x):
        if not self._fixed(x, 1):
            return None
        rng, count = self.rng, self.rng.choice([4, 6, 8])
        y = self._activated(self._same(x, count))
        picks = rng.choice([rng.sample(range(count), count), rng.choices(range(-count, count), k=rng.randint(1, 9))])
        if rng.random() < 0.2:
            self.pool.append(y)
        return self._read(self.net.op("Gather", y, self._indices(picks), axis=1))

    def split_block(self, x):
        if not self._fixed(x, 1):
            return None
        sizes = [self.rng.choice([1, 2, 4]) for _ in range(self.rng.choice([2, 2, 3]))]
        parts = list(self._cut(self._activated(self._same(x, sum(sizes))), 1, sizes))
        parts.append(self.net.op("Add", parts[-1], self._activated(self._same(parts[-1], sizes[-1], 3))))
        return self._read(self.net.op("Concat", *self.rng.sample(parts, self.rng.randint(2, len(parts))), axis=1))

    def split_after_reshape(self, x):
        if not self._is_static(x):
            return None
        heads, sizes = self.rng.choice([1, 2, 3]), [self.rng.choice([1, 2, 4]) for _ in range(3)]
        y = self._reshaped(self._same(x, heads * sum(sizes)), heads, sum(sizes), math.prod(self.net.shape(x)[2:]))
        *others, last = (self._activated(part) for part in self._cut(y, 2, sizes))
        self.pool += others
        return last

    def _linear_branch(self, x, outputs, stride, group):
        rng, net, rank = self.rng, self.net, len(self.net.shape(x)) - 2
        kind = rng.choice(["conv", "conv", "conv", "dilated", "pool", "two", "itself"])
        if kind == "itself" and stride == 1 and outputs == net.shape(x)[1]:
            return x
        strides = [stride] * rank
        if kind == "pool":
            window = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank, "count_include_pad": rng.choice([0, 1, 1])}
            return net.op("AveragePool", self._same(x, outputs, 1, group=group), strides=strides, **window)
        if kind == "two":
            x = self._same(x, net.shape(x)[1], 1, group=group)
        kernel, dilation = [rng.choice([1, 3, 3, 5]) for _ in strides], 2 if kind == "dilated" else 1
        pads = [k // 2 * dilation for k in kernel] * 2
        return self._layer(x, outputs, kernel, pads=pads, strides=strides, dilations=[dilation] * rank, group=group)

    def parallel_branches(self, x):
        rng, net, channels = self.rng, self.net, self.net.shape(x)[1]
        if not self._fixed(x, 1):
            return None
        outputs, stride = rng.choice([channels, channels, rng.choice(CHANNELS)]), rng.choice([1, 1, 2])
        group = rng.choice([1, 1, math.gcd(channels, outputs)])
        branches = [self._linear_branch(x, outputs, stride, group) for _ in range(rng.choice([2, 3, 4]))]
        total, *others = (net.batch_norm(y) if rng.random() < 0.5 else y for y in branches)
        if rng.random() < 0.2:
            return net.op("Sum", total, *others)
        for other in others:
            total = net.op(rng.choice(["Add", "Add", "Add", "Sub"]), total, other)
        return total

    def siblings(self, x):
        if not self._fixed(x, 1):
            return None
        kernel = self.rng.choice([1, 3, None])
        parts = [self._activated(self._same(x, self.rng.choice(CHANNELS), kernel)) for _ in range(3)]
        return self.net.op("Concat", *parts, axis=1)

    def linear_chain(self, x):
        for _ in range(self.rng.choice([2, 2, 3])):
            if x and self._fixed(x, 1) and min(min(shape) for shape in self.net.shapes[x]) > 0:
                move = self.rng.choice([self.conv, self.same_conv, self.same_conv, self.pooling, self.with_constant])
                x = move(x)
        return x

    def high_pass(self, x):
        """A filter whose taps add up to exactly 0 in FP16 too, so that it removes an offset, and a layer behind it."""
        net, shape = self.net, self.net.shape(x)
        taps = self.rng.choice([[-1, 1], [1, -2, 1], [1, 2, -3], [0.5, 0.25, 0.25, -1]])
        if not self._fixed(x, 1) or self._least(x, -1) <= len(taps):
            return None
        weights = np.tile(taps, (shape[1], *[1] * (len(shape) - 1)))
        y = net.op("Conv", x, net.constant(weights), group=shape[1])
        return self.rng.choice([self.conv, self.conv, self.same_conv, net.batch_norm])(y)

    def layer_after_a_pole(self, x):
        y = self.rng.choice([self.pole, self.pole, self.mask])(x)
        return self.rng.choice([self.conv, self.same_conv, self.dilated_conv, self.padded_layer, self.siblings])(y)

    def cropped_conv(self, x):
        y = self.conv(x)
        if y is None:
            return None
        axes = list(range(2, len(self.net.shape(x))))
        starts, ends = ([self.rng.choice(options) for _ in axes] for options in ([0, 0, 1, 2], [-1, -2, 2**31]))
        return self._sliced(y, starts, ends, axes)

    def padded_layer(self, x):
        return self.rng.choice([self.conv, self.pooling])(self.pad(x))

    def stacked_shifts(self, x):
        net, shifts = self.net, self.rng.sample(range(4), 3)
        if not self._fixed(x, -1) or net.shape(x)[-1] < 5:
            return None
        last, length = len(net.shape(x)) - 1, net.shape(x)[-1] - 3
        parts = [self._sliced(x, [s], [s + length], [last]) for s in shifts]
        return net.op("Concat", *parts, axis=self.rng.choice([1, last]))

    def transposed_operators(self, x):
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        order = rng.choice([[0, *range(2, rank), 1], rng.sample(range(rank), rank)])
        y = net.op("Transpose", x, perm=order)
        moves = [self.unary, self.with_constant, self.clip, self.softmax, self.pad, self.slice, self.concat, self.split]
        for move in rng.choices([*moves, self.reduce, self.binary, self.where, self.repeat], k=rng.randint(1, 3)):
            made = move(y)
            if made and len(net.shape(made)) == rank and min(min(shape) for shape in net.shapes[made]) > 0:
                y = made
        if rng.random() < 0.2:
            self.pool.append(y)
        return net.op("Transpose", y, perm=[order.index(axis) for axis in range(rank)])

    def channels_last_pointwise(self, x):
        rng, net, rank = self.rng, self.net, len(self.net.shape(x))
        if not self._fixed(x, 1):
            return None
        last, first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
        y = net.op("Transpose", self._same(x, rng.choice([4, 8]), 1), perm=last)
        if net.opset >= 17 and rng.random() < 0.6:
            y = net.op("LayerNormalization", y, *(net.weight(net.shape(y)[-1]) for _ in range(2)), epsilon=0.01)
        else:
            y = self.product(y)
        y = self._activated(self._same(net.op("Transpose", y, perm=first), rng.choice(CHANNELS), 1))
        return net.op("Transpose", y, perm=last) if rng.random() < 0.5 else y

    def _divides(self, x, block):
        return self._is_image(x) and all(side % block == 0 for shape in self.net.shapes[x] for side in shape[2:])

    def focus(self, x):
        block = self.rng.choice([2, 2, 2, 3])
        if not self._divides(x, block) or self.net.opset < 10:
            return None
        corners = self.rng.sample(list(itertools.product(range(block), repeat=2)), block * block)

        def sliced(y, starts, axes):
            return self._sliced(y, starts, [2**62] * len(axes), axes, [block] * len(axes))

        if self.rng.random() < 0.5:
            parts = [sliced(x, list(corner), [2, 3]) for corner in corners]
        else:
            parts = [sliced(sliced(x, [row], [2]), [column], [3]) for row, column in corners]
        return self._read(self.net.op("Concat", *parts, axis=1))

    def space_to_depth(self, x):
        rng, net, block = self.rng, self.net, self.rng.choice([2, 2, 3])
        if not self._divides(x, block):
            return None
        x = self._activated(self._same(x, rng.choice([2, 3]))) if rng.random() < 0.4 else x
        if rng.random() < 0.6 or not self._is_static(x):
            return self._read(net.op("SpaceToDepth", x, blocksize=block))
        channels, rows, columns = net.shape(x)[1], net.shape(x)[2] // block, net.shape(x)[3] // block
        y = net.op("Transpose", self._reshaped(x, channels, rows, block, columns, block), perm=[0, 1, 3, 5, 2, 4])
        return self._read(self._reshaped(y, channels * block * block, rows, columns))

    def depth_to_space(self, x):
        if not self._is_image(x):
            return None
        rng, net, block, channels = self.rng, self.net, self.rng.choice([2, 2, 3]), self.rng.choice([1, 2, 3])
        y = self._activated(self._same(x, channels * block * block))
        if rng.random() < 0.7 or not self._is_static(x):
            mode = rng.choice(["DCR", "CRD"]) if net.opset >= 11 else None
            return self._read(net.op("DepthToSpace", y, blocksize=block, mode=mode))
        rows, columns = net.shape(x)[2:]
        y = net.op("Transpose", self._reshaped(y, channels, block, block, rows, columns), perm=[0, 1, 4, 2, 5, 3])
        return self._read(self._reshaped(y, channels, rows * block, columns * block))

    def resize_and_conv(self, x):
        rng, net = self.rng, self.net
        if net.opset < 11 or not self._fixed(x, 1) or rng.random() < 0.2:
            return self.conv(self.resize(x))
        scales = net.constant([1, 1] + [rng.choice([2, 2, 2, 3, 1]) for _ in net.shape(x)[2:]], FP32)
        how = rng.choice(["asymmetric", "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
        nearest = rng.choice(["floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        roi = "" if net.opset >= 13 else net.constant([], FP32)
        return self._read(net.op("Resize", x, roi, scales, coordinate_transformation_mode=how, nearest_mode=nearest))

    def _levels(self, x):
        levels = [x]
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            levels.append(self._activated(self._same(levels[-1], 4, 3, strides=[2, 2])))
        return levels

    def anchor_free_head(self, x):
        """Boxes as distributions over bins, beside scores."""
        if not self._is_image(x) or not self._is_static(x):
            return None
        net, bins, classes = self.net, self.rng.choice([2, 4]), self.rng.choice([1, 3])
        maps = [net.op("Concat", self._same(y, 4 * bins), self._same(y, classes), axis=1) for y in self._levels(x)]
        flat = [self._reshaped(y, 4 * bins + classes, math.prod(net.shape(y)[2:])) for y in maps]
        boxes, scores = self._cut(net.op("Concat", *flat, axis=2), 1, [4 * bins, classes])
        count = net.shape(boxes)[2]
        shares = net.op(
            "Softmax", net.op("Transpose", self._reshaped(boxes, 4, bins, count), perm=[0, 2, 1, 3]), axis=1
        )
        sides = self._reshaped(net.conv(shares, 1, 1, bias=False), 4, count)
        before, after = self._cut(sides, 1, [2, 2])
        anchors = net.weight(1, 2, count)
        low, high = net.op("Sub", anchors, before), net.op("Add", anchors, after)
        centres = net.op("Div", net.op("Add", low, high), net.constant(2))
        decoded = net.op("Concat", centres, net.op("Sub", high, low), axis=1)
        decoded = net.op("Mul", decoded, net.weight(1, count, positive=True))
        return net.op("Concat", decoded, net.op("Sigmoid", scores), axis=1)

    def anchor_head(self, x):
        """Several anchors at each position, decoded in five dimensions."""
        if not self._is_image(x) or not self._is_static(x):
            return None
        net, anchors, width, decoded = self.net, self.rng.choice([1, 3]), self.rng.choice([5, 7]), []
        for level in self._levels(x):
            sides = net.shape(level)[2:]
            y = self._reshaped(self._same(level, anchors * width, 1), anchors, width, *sides)
            y = net.op("Sigmoid", net.op("Transpose", y, perm=[0, 1, 3, 4, 2]))
            centres, sizes, scores = self._cut(y, 4, [2, 2, width - 4])
            centres = net.op("Add", net.op("Mul", centres, net.constant(2)), net.weight(1, anchors, *sides, 2))
            sizes = net.op("Mul", net.op("Pow", sizes, net.constant(2)), net.weight(1, anchors, 1, 1, 2))
            joined = net.op("Concat", net.op("Mul", centres, net.constant(8)), sizes, scores, axis=4)
            decoded.append(self._reshaped(joined, anchors * math.prod(sides), width))
        return net.op("Concat", *decoded, axis=1)

    def _number(self, value):
        """Now and then a little off, or with axes of its own."""
        value *= 1.02 if self.rng.random() < 0.04 else 1
        return self.net.constant(np.full([1] * self.rng.choice([0, 0, 0, 0, 1, 3]), value))

    def _times(self, *factors):
        """A product of tensors and numbers, in any order."""
        tensors = [each for each in factors if isinstance(each, str)]
        result = tensors.pop(self.rng.randrange(len(tensors)))
        rest = [*tensors, *(each for each in factors if not isinstance(each, str))]
        for factor in self.rng.sample(rest, len(rest)):
            if isinstance(factor, str):
                result = self.net.op("Mul", *self.rng.sample([result, factor], 2))
            elif self.rng.random() < 0.4:
                result = self.net.op("Div", result, self._number(1 / factor))
            else:
                result = self.net.op("Mul", *self.rng.sample([result, self._number(factor)], 2))
        return result

    def _plus(self, x, value):
        return self.net.op("Add", *self.rng.sample([x, self._number(value)], 2))

    def spelled_gelu(self, x):
        """Only in FP32: another spelling of a constant that was rounded to a half type rounds otherwise."""
        if self.net.dtype != FP32:
            return None
        net = self.net
        if self.rng.random() < 0.5:
            curve = net.op("Erf", self._times(x, math.sqrt(0.5)))
        else:
            cube = [net.op("Pow", x, net.constant(3))] if self.rng.random() < 0.5 else [x, x, x]
            curve = net.op("Tanh", self._times(net.op("Add", x, self._times(*cube, 0.044715)), math.sqrt(2 / math.pi)))
        return self._times(x, self._plus(curve, 1), 0.5)

    def spelled_silu(self, x):
        net = self.net
        if self.rng.random() < 0.5:
            return self._times(x, net.op("Sigmoid", self._times(x, 1)))
        return net.op("Div", x, self._plus(net.op("Exp", net.op("Neg", x)), 1))

    def spelled_hard_swish(self, x):
        if self.net.dtype != FP32:
            return None
        net, shifted = self.net, self._plus(x, 3)
        if self.rng.random() < 0.3:
            clipped = net.op("Min", net.op("Relu", shifted), self._number(6))
        elif net.opset < 11:
            clipped = net.op("Clip", shifted, min=0.0, max=6.0)
        else:
            clipped = net.op("Clip", shifted, net.constant(0), net.constant(6))
        return self._times(clipped, 1 / 6, *self.rng.choice([[x], [x], [], [net.op("Tanh", x)]]))

    def _normalized(self, x, axes, is_centered):
        net = self.net
        if is_centered:
            x = net.op("Sub", x, net.listed("ReduceMean", x, {"axes": axes}))
        squares = net.op("Pow", x, net.constant(2)) if self.rng.random() < 0.5 else net.op("Mul", x, x)
        root = net.op("Sqrt", self._plus(net.listed("ReduceMean", squares, {"axes": axes}), 0.1))
        if self.rng.random() < 0.4:
            return net.op("Div", x, root)
        return self._times(
            x, net.op("Reciprocal", root) if self.rng.random() < 0.5 else net.op("Div", self._number(1), root)
        )

    def _affine(self, x, *shape):
        for op in self.rng.choice([["Mul", "Add"], ["Mul", "Add"], ["Mul"], ["Add", "Mul"], []]):
            x = self.net.op(op, x, self.net.weight(*shape))
        return x

    def spelled_norm(self, x):
        """A layer norm or an RMS norm."""
        rank = len(self.net.shape(x))
        axes = self.rng.choice([[rank - 1], [rank - 1], [1], list(range(2, rank))])
        result = self._normalized(x, axes, self.rng.random() < 0.6)
        return self._affine(result, self.net.shape(x)[-1]) if self._fixed(x, -1) else result

    def spelled_group_norm(self, x):
        if not self._fixed(x, 1):
            return None
        net, (_, channels, *lengths) = self.net, self.net.shape(x)
        groups = self.rng.choice([count for count in (1, 2, 3, channels) if channels % count == 0])
        grouped = net.op("Reshape", x, net.ints([0, groups, -1]))
        if self.rng.random() < 0.6:
            units = net.constant(np.ones(groups)), net.constant(np.zeros(groups))
            result = net.op("InstanceNormalization", grouped, *units, epsilon=0.1)
        else:
            result = self._normalized(grouped, [2], is_centered=True)
        result = net.op("Reshape", result, net.op("Shape", x), shapes=net.shapes[x])
        return self._affine(result, channels, *[1] * len(lengths))

    def image_mean(self, x):
        net, kind = self.net, self.rng.choice(["mean", "in turn", "pool", "strided"])
        if len(net.shape(x)) != 4:
            return None
        keepdims = int(self.rng.random() < 0.7)
        if kind == "in turn":
            rows = net.listed("ReduceMean", x, {"axes": [self.rng.choice([2, 3])]}, keepdims=keepdims)
            return net.listed("ReduceMean", rows, {"axes": [self.rng.choice([2, 2 + keepdims])]}, keepdims=keepdims)
        if kind == "mean" or not self._is_static(x, 0):
            return net.listed("ReduceMean", x, {"axes": [3, 2]}, keepdims=keepdims)
        if kind == "pool":
            return net.op("AveragePool", x, kernel_shape=net.shape(x)[2:])
        mean = net.listed("ReduceMean", x, {"axes": [2, 3]})
        places = np.arange(math.prod(net.shape(mean))).reshape(net.shape(mean), order=self.rng.choice("CCF"))
        return net.op("Gather", net.op("Reshape", mean, net.ints([-1])), net.ints(places))

    def guarded_attention(self, x):
        """Its mask may leave nothing of a row."""
        if not self._is_static(x, -2):
            return None
        net, (*_, rows, width) = self.net, self.net.shape(x)
        scores, masked = net.op("MatMul", x, net.weight(width, rows)), self.rng.choice([-np.inf, -np.inf, -100])
        kind = self.rng.choice(["none", "constant", "constant", "run time"])
        if kind == "constant":
            is_open = np.tri(rows, k=self.rng.choice([0, 0, -1]), dtype=bool)
            scores = net.op("Add", scores, net.constant(np.where(is_open, 0, masked)))
        elif kind == "run time":
            scores = net.op("Where", net.op("Less", scores, net.constant(1)), net.constant(masked), scores)
        weights = net.op("Softmax", scores, axis=len(net.shape(x)) - 1)
        return net.op("MatMul", net.op("Where", net.op("IsNaN", weights), net.constant(0), weights), x)
