"""Small models that between them give work to every pass of the first release. Stored plans refer to them."""

import numpy as np
from onnx_text import parsed


def audio():
    return parsed(
        """(float[n,1,t] x) => (float[n,1,s] y) { a = Conv<strides=[8]>(x, re)  b = Conv<strides=[8]>(x, im)
        c = Add(a, b)  p = Pad(c, pads)  d = Conv<dilations=[20]>(p, far)  e = Tanh(d)
        f = Conv<pads=[2,2], group=4>(e, groups)  y = ConvTranspose<strides=[4]>(f, back) }""",
        re=(12, 1, 32), im=(12, 1, 32), pads=[0, 0, 40, 0, 0, 0], far=(12, 12, 3), groups=(12, 3, 5), back=(12, 1, 8),
    )  # fmt: skip


def scaled_stack():
    return parsed(
        """(float[1,4,12,30] x) => (float[1,4,12,30] y) { a = Conv<pads=[1,1,1,1]>(x, u)  b = Mul(a, k)  c = Relu(b)
        d = Conv<pads=[1,1,1,1]>(c, v)  e = Add(d, zeros)  y = Conv<pads=[1,1,1,1]>(e, w) }""",
        u=(4, 4, 3, 3), k=(1, 4, 1, 1), v=(4, 4, 3, 3), zeros=np.zeros((1, 4, 12, 30)), w=(4, 4, 3, 3),
    )  # fmt: skip


def vision():
    return parsed(
        """(float[1,8,20,20] x) => (float[1,10] y) { a = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, u)  b = HardSwish(a)
        c = ConvTranspose<strides=[2,2], pads=[1,1,1,1], group=2>(b, up)  d = Resize(c, , , sizes)
        e = Conv<pads=[0,16,0,16]>(d, long)  f = GlobalAveragePool(e)  g = Flatten(f)  y = Gemm(g, head) }""",
        u=(8, 8, 3, 3), up=(8, 4, 4, 4), sizes=[1, 8, 40, 80], long=(8, 8, 1, 33), head=(8, 10), opset=17,
    )  # fmt: skip


def wide():
    return parsed(
        """(float[1,48,8,64] x, float[1,4,4,6,6] v) => (float[1,40,8,64] y, float[1,4,2,4,4] z) {
        a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  y = Conv(b, w)  t = Transpose<perm=[0,2,1,3,4]>(v)
        r = Transpose<perm=[0,2,1,3,4]>(t)  z = Conv(r, cube) }""",
        u=(48, 48, 3, 3), w=(40, 48, 1, 1), cube=(4, 4, 3, 3, 3),
    )  # fmt: skip


MODELS = {make.__name__: make for make in (audio, scaled_stack, vision, wide)}
SMALL_DLA = {"target": "orin-dla", "dla_limits": {"channels": 44, "cbuf_bank_bytes": 1024}}


def outline(model):
    """A model's operators in order, each with the shapes of its stored operands."""
    shapes = {tensor.name: "x".join(map(str, tensor.dims)) for tensor in model.graph.initializer}
    return " ".join(f"{node.op_type}({','.join(shapes.get(n, '') for n in node.input)})" for node in model.graph.node)
