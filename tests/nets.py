"""Builds small ONNX models, and follows each tensor's shape at two input sizes with ONNX's own inference."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FP32, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
NEWEST_OPSET = onnx.defs.onnx_opset_version()
# The opset from which a list of integers is an input, and no longer an attribute.
_INPUT_SINCE = {"Slice": 10, "Pad": 11, "Split": 13, "Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


class Net:
    """`storage` says how weights are held: "initializer", "constant" or "subgraph"."""

    def __init__(self, opset=17, dtype=FP32, storage="initializer", seed=0, prefix=""):
        self.opset, self.dtype, self.storage, self.prefix = opset, dtype, storage, prefix
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []
        self.shapes, self.types, self.values = {}, {}, {}
        self.dynamic = False

    def _name(self, stem):
        return f"{self.prefix}{stem}{len(self.shapes)}"

    def declare(self, name, shapes, dtype=None):
        self.shapes[name], self.types[name] = tuple(map(tuple, shapes)), dtype or self.dtype
        return name

    def input(self, *dims, name=None, dtype=None):
        """A dimension given as a pair is dynamic, and is tried at those two sizes."""
        name, pairs = name or self._name("x"), [d if isinstance(d, tuple) else (d, d) for d in dims]
        declared = [f"d{d[0]}_{d[1]}" if isinstance(d, tuple) else d for d in dims]
        self.dynamic |= any(isinstance(d, tuple) for d in dims)
        self.inputs.append(helper.make_tensor_value_info(name, dtype or self.dtype, declared))
        return self.declare(name, [[pair[i] for pair in pairs] for i in (0, 1)], dtype)

    def shape(self, name):
        return self.shapes[name][0]

    def constant(self, value, dtype=None, name=None):
        array = np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(dtype or self.dtype))
        name = name or self._name("c")
        tensor = self.values[name] = numpy_helper.from_array(array, name)
        if self.storage == "constant":
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self.initializers.append(tensor)
        return self.declare(name, [array.shape] * 2, dtype)

    def ints(self, values):
        return self.constant(values, TensorProto.INT64)

    def weight(self, *shape, scale=1.0, positive=False):
        values = self.random.uniform(0.5, 1.5, shape) if positive else self.random.standard_normal(shape) * scale
        if self.storage == "subgraph" and shape:
            return self.op("Neg", self.op("Transpose", self.constant(-values.T)))
        return self.constant(values)

    def op(self, op, *inputs, outputs=1, shapes=None, dtype=None, **attributes):
        """Add a node. `shapes` and `dtype` describe its first output where ONNX cannot infer it."""
        names = [f"{self._name(op.lower())}{'_' * i}" for i in range(outputs)]
        node = helper.make_node(op, inputs, names, **attributes)
        if shapes is None:
            found = [self._infer(node, size) for size in (0, 1)]
            for name in names:
                types = [each[name].tensor_type for each in found]
                self.declare(name, [[d.dim_value for d in t.shape.dim] for t in types], types[0].elem_type)
        else:
            self.declare(names[0], shapes, dtype)
        self.nodes.append(node)
        return names[0] if outputs == 1 else names

    def _infer(self, node, size):
        given = [name for name in node.input if name]
        types = {name: helper.make_tensor_type_proto(self.types[name], self.shapes[name][size]) for name in given}
        data = {name: self.values[name] for name in given if name in self.values}
        schema, imports = onnx.defs.get_schema(node.op_type, self.opset), [helper.make_opsetid("", self.opset)]
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)

    def listed(self, op, x, lists, **attributes):
        """An operator whose `lists` of integers are attributes or inputs, by opset."""
        if self.opset < _INPUT_SINCE.get(op, 18):
            return self.op(op, x, **lists, **attributes)
        return self.op(op, x, *map(self.ints, lists.values()), **attributes)

    def conv_weights(self, x, outputs, kernel, group=1, transposed=False):
        """The shape of a convolution's weights."""
        inputs, rank = self.shape(x)[1], len(self.shape(x)) - 2
        kernel = [kernel] * rank if isinstance(kernel, int) else kernel
        return (inputs, outputs // group, *kernel) if transposed else (outputs, inputs // group, *kernel)

    def conv(self, x, outputs, kernel=3, bias=True, transposed=False, **attributes):
        shape = self.conv_weights(x, outputs, kernel, attributes.get("group", 1), transposed)
        weights = self.weight(*shape, scale=math.sqrt(outputs / math.prod(shape)))
        biases = [self.weight(outputs, scale=0.5)] if bias else []
        return self.op("ConvTranspose" if transposed else "Conv", x, weights, *biases, **attributes)

    def same(self, x, outputs, kernel=3, **attributes):
        """A convolution that keeps the lengths."""
        return self.conv(x, outputs, kernel, pads=[kernel // 2] * 2 * (len(self.shape(x)) - 2), **attributes)

    def linear(self, x, outputs, bias=True):
        product = self.op("MatMul", x, self.weight(self.shape(x)[-1], outputs, scale=0.3))
        return self.op("Add", product, self.weight(outputs)) if bias else product

    def batch_norm(self, x):
        channels = self.shape(x)[1]
        statistics = [self.weight(channels, positive=i == 3) for i in range(4)]
        return self.op("BatchNormalization", x, *statistics)

    def qdq(self, x, scale=0.0371, zero=0, dtype=TensorProto.INT8):
        parameters = self.constant(scale), self.constant(zero, dtype)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def quantized_weight(self, shape, axis=None, zero=0, stored=True):
        """INT8 weights behind a DQ or, unless `stored`, floats behind a Q/DQ pair. `axis` has a scale per channel."""
        count, along = (() if axis is None else (shape[axis],)), ({} if axis is None else {"axis": axis})
        scale = self.constant(self.random.uniform(0.5, 1.5, count) * 0.015 / math.sqrt(math.prod(shape[1:])))
        zeros = self.constant(self.random.integers(zero // 2, zero + 1, count), TensorProto.INT8)
        if stored:
            data = self.constant(self.random.integers(-100, 100, shape), TensorProto.INT8)
        else:
            data = self.op("QuantizeLinear", self.weight(*shape, scale=0.1), scale, zeros, **along)
        return self.op("DequantizeLinear", data, scale, zeros, **along)

    def value(self, name):
        dims = [None] * len(self.shape(name)) if self.dynamic else self.shape(name)
        return helper.make_tensor_value_info(name, self.types[name], dims)

    def graph(self, *outputs):
        values = [self.value(name) for name in outputs]
        return helper.make_graph(self.nodes, f"{self.prefix}net", self.inputs, values, self.initializers)

    def body(self, prefix):
        """A builder for a subgraph, which sees this one's tensors."""
        inner = Net(self.opset, self.dtype, self.storage, int(self.random.integers(2**31)), prefix)
        inner.shapes, inner.types, inner.dynamic = dict(self.shapes), dict(self.types), self.dynamic
        return inner

    def model(self, *outputs):
        imports = [helper.make_opsetid("", self.opset)]
        version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
        return helper.make_model(self.graph(*outputs), opset_imports=imports, ir_version=version)

    def feeds(self):
        """Signed data at each of the two sizes."""
        return [{i.name: self._data(i.name, size) for i in self.inputs} for size in (0, 1)]

    def _data(self, name, size):
        if self.types[name] == TensorProto.BOOL:
            return np.full(self.shapes[name][size], bool(size))
        return np.asarray(self.random.standard_normal(self.shapes[name][size]), np.float32)
