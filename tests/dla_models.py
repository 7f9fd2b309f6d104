"""Small models for the tests of the DLA target and of `check`."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import rewriter


class Net:
    """Builds a model with one input, `x`. A node and its output share a name."""

    def __init__(self, *shape, opset=17):
        self.shape, self.opset, self.nodes, self.constants = shape, opset, [], []
        self.random = np.random.default_rng(0)

    def const(self, value, dtype=np.float32):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def ints(self, *values):
        return self.const(values, np.int64)

    def weight(self, *shape):
        return self.const(self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    def op(self, op, *inputs, name=None, **attributes):
        name = name or f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def split(self, data, axis, *sizes):
        names = [f"split{len(self.nodes)}_{i}" for i in range(len(sizes))]
        if self.opset < 13:
            self.nodes.append(helper.make_node("Split", [data], names, axis=axis, split=sizes))
        else:
            self.nodes.append(helper.make_node("Split", [data, self.ints(*sizes)], names, axis=axis))
        return names

    def reshape(self, data, *shape):
        return self.op("Reshape", data, self.ints(*shape))

    def conv(self, data, inputs, outputs, *kernel, group=1, **attributes):
        parameters = self.weight(outputs, inputs // group, *kernel), self.weight(outputs)
        return self.op("Conv", data, *parameters, group=group, **attributes)

    def deconv(self, data, inputs, outputs, *kernel, group=1, **attributes):
        parameters = self.weight(inputs, outputs // group, *kernel), self.weight(outputs)
        return self.op("ConvTranspose", data, *parameters, group=group, **attributes)

    def model(self, *outputs):
        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        results = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in outputs or [self.nodes[-1].name]]
        graph = helper.make_graph(self.nodes, "net", [source], results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def one_conv(shape, outputs, *kernel, **attributes):
    net = Net(*shape)
    net.conv("x", shape[1], outputs, *kernel, name="conv", **attributes)
    return net.model()


def resnet(dynamo, batch=1):
    """A stem, a bottleneck and the head, as PyTorch's TorchScript or dynamo exporter writes them."""
    net = Net(batch, 3, 56, 56, opset=18 if dynamo else 17)
    x = net.op("Relu", net.conv("x", 3, 16, 7, 7, strides=[2, 2], pads=[3] * 4))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.op("Relu", net.conv(x, 16, 8, 1, 1))
    y = net.op("Relu", net.conv(y, 8, 8, 3, 3, strides=[2, 2], pads=[1] * 4))
    x = net.op("Relu", net.op("Add", net.conv(y, 8, 32, 1, 1), net.conv(x, 16, 32, 1, 1, strides=[2, 2])))
    if dynamo:
        x = net.op("Reshape", net.op("ReduceMean", x, net.ints(-1, -2), name="pool"), net.ints(-1, 32), allowzero=1)
    else:
        x = net.op("Flatten", net.op("GlobalAveragePool", x, name="pool"))
    net.op("Gemm", x, net.weight(10, 32), net.weight(10), transB=1, name="fc")
    return net.model()


def ops(model):
    return [node.op_type for node in model.graph.node]


def weight_shapes(model):
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    return [shapes[node.input[1]] for node in model.graph.node if node.op_type.startswith("Conv")]


def outputs_of(model, data):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": data})


def rewritten(model, target="orin-dla", force=False, **settings):
    """The result of `optimize`, shown to be valid, to compute the same, to be final and to pass `check`."""
    result = rewriter.optimize(model, target=target, force=force, verify=False, **settings)
    onnx.checker.check_model(result.model, full_check=True)
    shape = [dim.dim_value or 2 for dim in result.model.graph.input[0].type.tensor_type.shape.dim]
    data = 3 * np.random.default_rng(1).standard_normal(shape).astype(np.float32)
    for got, expected in zip(outputs_of(result.model, data), outputs_of(model, data), strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
    assert not rewriter.optimize(result.model, target=target, force=force, verify=False, **settings).changed
    assert force or rewriter.check(result.model, target=target, **settings).passed
    return result


def placed(result):
    """The predicted subgraphs and GPU nodes after the rewrite."""
    dla = result.report.to_dict()["dla"]
    return dla["subgraphs"][1], dla["fallbacks"][1]


def left_on_gpu(result):
    """The operators of the nodes that are predicted to fall back after the rewrite."""
    return sorted(each["op"] for each in result.report.to_dict()["dla"]["fallback_nodes"][1])


def declined(model, name, target="orin-dla", **settings):
    """The codes with which one pass leaves a model as it is."""
    result = rewriter.optimize(model, target=target, passes=[name], verify=False, **settings)
    assert not result.changed
    return [remark.code for remark in result.report.remarks]
