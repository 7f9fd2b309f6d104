"""Small models that some TensorRT refuses or gets wrong, in the forms that ONNX's own test cases lack.

The tests repair each for its `release`, and `operator_support.py` builds them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_SIZES = {"n": 3, "m": 5, "t": 7}
_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Refused:
    """`text` has the inputs, and then the nodes. The outputs are the tensors whose names begin with y.

    Among the `constants`, a tuple is the shape of random weights. `release` is a classic one that needs a repair, or
    "rtx". `highest` bounds each input of integers.
    """

    text: str
    release: str
    opset: int
    constants: dict[str, Any]
    highest: dict[str, int] = field(default_factory=dict)

    def model(self) -> onnx.ModelProto:
        inputs, _, nodes = self.text.partition("{")
        domains = f'"" : {self.opset}, "com.microsoft" : 1' if "com.microsoft" in nodes else f'"" : {self.opset}'
        version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", self.opset)]))
        model = onnx.parser.parse_model(
            f"<ir_version: {version}, opset_import: [{domains}]> g ({inputs}) => () {{ {nodes}"
        )
        random, graph = np.random.default_rng(0), model.graph
        for name, value in self.constants.items():
            is_random = isinstance(value, tuple)
            array = random.standard_normal(value) / np.sqrt(np.prod(value[1:])) if is_random else np.asarray(value)
            graph.initializer.append(
                numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name)
            )
        names = [name for node in graph.node for name in node.output if name.startswith("y")]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        self._declare_outputs(model)
        return model

    def _declare_outputs(self, model: onnx.ModelProto) -> None:
        """With the types and the ranks that ONNX Runtime gives them."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
            4,
        )
        results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, self._feed(model, 0))
        for value, array in zip(model.graph.output, results, strict=True):
            value.type.CopyFrom(
                helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            )

    def _feed(self, model: onnx.ModelProto, more: int) -> dict[str, np.ndarray]:
        random, feed = np.random.default_rng(1 + more), {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            shape = [size.dim_value or _SIZES[size.dim_param] + more for size in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            if dtype.kind == "f":
                feed[value.name] = random.standard_normal(shape).astype(dtype)
            else:
                feed[value.name] = random.integers(0, self.highest.get(value.name, 256), shape).astype(dtype)
        return feed

    def feed(self, more: int = 0) -> dict[str, np.ndarray]:
        """Each dynamic size is `more` above its usual one."""
        return self._feed(self.model(), more)


REFUSED: dict[str, Refused] = {}


def _add(name: str, release: str, text: str, opset: int = 17, /, highest: Any = (), **constants: Any) -> None:
    REFUSED[name] = Refused(text, release, opset, constants, dict(highest))


def _bytes(*shape: int, dtype: type = np.int8) -> np.ndarray:
    return _RANDOM.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape).astype(dtype)


_X, _IMAGE, _ROWS = "float[n,8,16] x { ", "float[n,4,9,10] x { ", "float[n,t,16] x { "
_U8, _I8 = np.uint8, np.int8

# fmt: off
# What TensorRT 8 builds, and gets wrong
for _how in ("add", "mul", "max", "min"):
    _add(f"scatter_nd_{_how}", "8.6", f"""float[8,6] x, int64[5,1] i, float[5,6] u {{ y = ScatterND<reduction="{_how}">
         (x, i, u) }}""", 18, highest={"i": 3})
    _add(f"scatter_elements_{_how}", "8.6", f"""float[n,4,6] x, int64[n,9,5] i, float[n,9,5] u {{
         y = ScatterElements<axis=-2, reduction="{_how}">(x, i, u) }}""", 18, highest={"i": 4})
_add("scatter_nd_stored", "rtx", """float[4,3,6] x, float[2,3,6] u { y = ScatterND<reduction="max">(x, i, u) }""", 18,
     i=[[[1, 2], [-1, 0], [1, -1]], [[0, 0], [1, 2], [3, 0]]])
_add("scatter_nd_many", "rtx", """float[n,2,6] x, int64[40,2] i, float[40,6] u { y = ScatterND<reduction="add">
     (x, i, u) }""", highest={"i": 2})
_add("scatter_nd_by_plugin", "10.3", """float[8,6] x, int64[m,1] i, float[m,6] u { y = ScatterND<reduction="add">
     (x, i, u) }""", highest={"i": 3})
_add("scatter_nd_default", "10.3", """float[8,6] x, float[2,6] u { y = ScatterND<reduction="none">(x, i, u) }""", 18,
     i=[[4], [2]])
_add("scatter_surplus", "rtx", """float[4,4] x, int64[6,4] i, float[6,4] u { y = ScatterElements(x, i, u) }""",
     highest={"i": 4})
for _mode in ("linear", "cubic"):
    _add(f"antialias_{_mode}", "8.6", f"""float[n,3,37,50] x {{ y = Resize<mode="{_mode}", antialias=1,
         exclude_outside=1>(x, , s) }}""", 18, s=[1, 1, 0.4, 0.3])
_add("antialias_by_shape", "rtx", """float[n,3,37,20] x { a = Shape<end=2>(x)  s = Concat<axis=0>(a, b)
     y = Resize<mode="linear", antialias=1, coordinate_transformation_mode="pytorch_half_pixel">(x, , , s) }""", 18,
     b=[16, 31])
for _op in ("Mean", "Max", "Min", "Prod", "L2"):
    _add(f"reduce_{_op.lower()}", "8.6", f"""float[n,5,6,3] x {{ y = Reduce{_op}<keepdims=0>(x, a)
         y2 = Reduce{_op}(x, b) }}""", 18, a=[1, -1], b=[2, 3])
_add("reduce_integers", "8.6", _X + "i = Cast<to=7>(x)  y = ReduceMax(i, a)  y2 = ReduceProd(i, a) }", 18, a=[1])
_add("shape_part", "8.6", _ROWS + "s = Shape<start=1>(x)  y = Expand(k, s) }", k=(16,))
_add("split_uneven", "8.6", _X + "y, y2, y3 = Split<axis=2, num_outputs=3>(x) }", 18)
_add("constant_integers", "8.6", _X + "i = Constant<value_int=1>()  y = Gather<axis=1>(x, i) }")
_add("grid_sample_names", "8.6", """float[n,2,8,7] x, float[n,6,5,2] g { y = GridSample<mode="linear">(x, g)
     y2 = GridSample<mode="cubic", padding_mode="border">(x, g) }""", 20)

# ONNX Runtime's own operators
_add("fused_conv", "rtx", f"""{_IMAGE}a = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.2],
     pads=[1,1,1,1]>(x, w, b, x)  y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 0.5]>
     (a, w) }}""", 11, w=(4, 4, 3, 3), b=(4,))
_add("fused_products", "rtx", f"""{_X}a = com.microsoft.FusedMatMul<alpha=0.5, transA=1>(x, x)  f = Flatten(a)
     y = com.microsoft.FusedGemm<activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4, transB=1>
     (f, w, b) }}""", w=(6, 256), b=(6,))
_add("gelus", "rtx", f"""{_X}a = com.microsoft.Gelu(x)  c = com.microsoft.BiasGelu(a, b)
     d = com.microsoft.FastGelu(c, b)  y = com.microsoft.QuickGelu<alpha=1.5>(d) }}""", b=(16,))
_add("skip_norms", "11", f"""{_ROWS}a, , , y2 = com.microsoft.SkipLayerNormalization(x, x, g, g, g)
     c = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(a, x, g)
     y = SimplifiedLayerNormalization<epsilon=1e-5>(c, g) }}""", g=(16,))
_add("bert", "rtx", """int32[n,t] i, int32[n,t] k { e,
     c = com.microsoft.EmbedLayerNormalization(i, k, words, places, kinds, g, g, k)
     a = com.microsoft.Attention<num_heads=2>(e, w, b, k)  f = com.microsoft.Attention<num_heads=4, unidirectional=1>
     (a, w, b)  y = com.microsoft.SkipLayerNormalization(f, e, g) }""", 12, highest={"i": 30, "k": 2}, words=(30, 16),
     places=(512, 16), kinds=(2, 16), g=(16,), w=(16, 48), b=(48,))
_add("multi_head", "rtx", """float[n,t,16] x, float[n,m,16] k { y = com.microsoft.MultiHeadAttention<num_heads=2>
     (x, k, k, b) }""", b=(48,))
_add("rotary", "rtx", """float[2,5,16] x, int64[2,5] p { y = com.microsoft.RotaryEmbedding(x, p, c, s)
     y2 = com.microsoft.RotaryEmbedding<interleaved=1>(x, p, c, s) }""", highest={"p": 20}, c=(20, 4), s=(20, 4))
_add("four_bits", "rtx", """float[n,32] x { y = com.microsoft.MatMulNBits<K=32, N=6, bits=4, block_size=16>
     (x, w, s, z) }""", w=_bytes(6, 2, 8, dtype=_U8), s=(12,), z=_bytes(6, dtype=_U8))
_add("four_bit_table", "rtx", """int64[n] i { y = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, s) }""", 21,
     highest={"i": 6}, w=_bytes(6, 16, dtype=_U8), s=(6, 2))
_add("inverse", "rtx", "float[n,4,4] x { a = Add(x, e)  y = com.microsoft.Inverse(a) }", e=np.eye(4)[::-1] * 6)

# Narrow integers
_add("bytes_in", "rtx", """uint8[n,8,8,3] x { a = Slice(x, b, e, k)  g = Gather<axis=3>(a, o)
     t = Transpose<perm=[0,3,1,2]>(g)  r = Resize<mode="nearest">(t, , s)  y = Cast<to=1>(r) }""", b=[1], e=[7], k=[1],
     o=[2, 1, 0], s=[1, 1, 2, 2.0])
_add("bytes_out", "rtx", f"""{_IMAGE}s = Sigmoid(x)  m = Mul(s, k)  b = Cast<to=2>(m)  y = Transpose<perm=[0,2,3,1]>
     (b) }}""", k=255.0)
_add("bytes_between", "rtx", f"""{_IMAGE}s = Sigmoid(x)  m = Mul(s, k)  b = Cast<to=2>(m)  g = Greater(b, h)
     w = Where(g, b, h)  y = Cast<to=1>(w) }}""", k=255.0, h=_U8(100))
_add("bytes_wrap", "rtx", "uint8[n,8] x, uint8[n,8] z { a = Add(x, z)  m = Mul(a, z)  y = Sub(m, x) }")
_add("byte_table", "rtx", """int64[n,t] i { g = Gather(w, i)  y = DequantizeLinear(g, s, z) }""", 13, highest={"i": 30},
     w=_bytes(30, 8, dtype=_U8), s=0.1, z=_U8(60))
_add("sixteen_bits", "rtx", _X + "m = Mul(x, k)  i = Cast<to=5>(m)  d = Mul(i, i)  y = Cast<to=1>(d) }", k=300.0)
_add("integer_operators", "8.6", f"""{_X}m = Mul(x, k)  i = Cast<to=6>(m)  r = Relu(i)  p = Pow(r, e)  s = Sign(i)
     a = Abs(i)  d = Neg(a)  y = MatMul(p, w)  y2 = Add(s, d) }}""", k=4.0, e=np.int32(3),
     w=_bytes(16, 4).astype(np.int32))
_add("bits", "rtx", f"""{_X}m = Mul(x, k)  i = Cast<to=6>(m)  a = BitwiseAnd(i, c)  o = BitwiseOr(i, c)
     v = BitwiseNot(a)  y = BitwiseXor(o, v) }}""", 18, k=300.0, c=np.int32([37, -5] * 8))
_add("boolean_moves", "8.6", _X + "g = Greater(x, z)  t = Trilu(g)  y = Pad(t, p) }", z=0.0, p=[0, 0, 1, 0, 0, 1])

# Quantization
_add("dynamic_quantization", "rtx", f"""{_ROWS}q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z, wz)
     f = Cast<to=1>(i)  k = Mul(s, ws)  y = Mul(f, k) }}""", 11, w=_bytes(16, 8), wz=_I8(0), ws=0.01)
_add("dynamic_convolution", "rtx", f"""{_IMAGE}q, s, z = DynamicQuantizeLinear(x)  i = ConvInteger<pads=[1,1,1,1]>
     (q, w, z, wz)  f = Cast<to=1>(i)  y = Mul(f, s) }}""", w=_bytes(6, 4, 3, 3, dtype=_U8), wz=_U8(60))
_add("dynamic_fused", "rtx", f"""{_ROWS}y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b) }}""", w=_bytes(16, 8),
     s=0.01, z=_I8(0), b=(8,))
_add("integer_layers", "rtx", f"""{_IMAGE}q = QuantizeLinear(x, s, z)  c = QLinearConv<pads=[1,1,1,1]>
     (q, s, z, w, ws, wz, s, z, b)  a = com.microsoft.QLinearAdd(c, s, z, q, s, z, o, z)
     p = com.microsoft.QLinearGlobalAveragePool(a, o, z, s, z)  f = Flatten(p)  g = com.microsoft.QGemm<transB=1>
     (f, s, z, v, s, vz, , s, z)  y = DequantizeLinear(g, s, z) }}""", 13, s=0.031, z=_U8(120), w=_bytes(4, 4, 3, 3),
     ws=[0.001, 0.002, 0.003, 0.004], wz=_I8([0] * 4), b=np.int32([100, -50, 3, 900]), o=0.0437, v=_bytes(6, 4),
     vz=_I8(0))
_add("scalar_quantizers", "rtx", f"""{_X}k = DequantizeLinear(c, s, z)  y = Mul(x, k) }}""", 13, c=_I8(127), s=0.001,
     z=_I8(0))
_add("cast_in_a_pair", "rtx", f"""{_IMAGE}q = QuantizeLinear(x, s, z)  c = Cast<to=2>(q)  d = DequantizeLinear(c, s, z)
     y = Conv(d, w) }}""", 13, s=0.03, z=_U8(128), w=(4, 4, 1, 1))
_add("pair_by_channel", "rtx", f"""{_IMAGE}q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }}""", 13,
     s=[0.01, 0.02, 0.03, 0.04], z=_U8([100, 110, 120, 130]))

# Indexing
_add("computed_axes", "8.6", f"""{_X}a = Reshape(k, f)  u = Unsqueeze(x, a)  s = Squeeze(u, a)  r = ReduceSum(s, a)
     j = Identity(k)  y = CumSum(r, j) }}""", k=1, f=[-1])
_add("large_top_k", "rtx", """float[n,9000] x { r = Round(x)  g = Greater(r, z)  w = Where(g, r, low)
     y, y2 = TopK(w, k) }""", k=[8000], z=-1.0, low=-np.inf)
_add("old_large_top_k", "rtx", "float[5000,2] x { y, y2 = TopK<axis=0, k=4000>(x) }", 9)
_add("modulo", "8.4", f"""{_X}m = Mul(x, k)  i = Cast<to=7>(m)  y = Mod(i, d)  y2 = Mod<fmod=1>(x, k2) }}""", 13,
     k=100.0, d=[7, -3] * 8, k2=0.37)
_add("one_hot", "8.4", """int64[n,6] i { j = Sub(i, k)  y = OneHot<axis=1>(j, d, v) }""", 13, highest={"i": 8}, k=3,
     d=4, v=[-1.0, 2.0])
_add("one_hot_shape", "8.6", """float[n,1,4] x, float[m] p { c = Shape(p)  v = Concat<axis=0>(o, c)
     h = OneHot(o, r, v)  s = Reshape(h, f)  y = Tile(x, s) }""", o=[1], r=3, f=[-1])
_add("old_operators", "8.4", f"""{_ROWS}t = Trilu<upper=0>(x, k)  r = Reciprocal(t)  i = IsInf(r)  w = Where(i, x, r)
     s = Shrink(w)  y = Hardmax(s) }}""", k=1)
_add("pads", "8.6", f"""{_ROWS}a = Pad<mode="wrap">(x, p, , k)  b = Pad<mode="reflect">(a, c)  y = Pad(b, c, v) }}""",
     19, p=[2, 1], k=[1], c=[0, -1, 1, 0, 1, -2], v=1.5)
for _name, _release in (("resize_axes", "8.6"), ("resize_beside_a_batch", "rtx")):
    _add(_name, _release, _IMAGE + 'y = Resize<mode="linear", axes=[3,2]>(x, , , s) }', 18, s=[20, 12])
_add("compress", "8.6", f"""{_X}r = ReduceSum<keepdims=0>(x, a)  g = Greater(r, z)  y = Compress<axis=1>(x, g) }}""",
     a=[0, 2], z=0.0)

# Layers
_add("inverse_stft", "rtx", """float[1,t,33,2] x { d = DFT<axis=2, inverse=1>(x, l)  r = Gather<axis=3>(d, z)
     f = Transpose<perm=[0,2,1]>(r)  s = Shape<start=1, end=2>(x)  m = Mul(s, h)  e = Add(m, o)  i = Concat<axis=0>
     (one, e)  y = Col2Im<strides=[1,16]>(f, i, b) }""", 18, l=64, z=0, h=[16], o=[48], one=[1], b=[1, 64])
_add("computed_window", "rtx", "float[n,64,1] x, float[16] w { y = STFT(x, h, w) }", h=8)
_add("grid_sample_3d", "10.3", """float[n,2,4,5,6] x, float[n,3,2,4,3] g { y = GridSample(x, g)
     y2 = GridSample<padding_mode="reflection", align_corners=1>(x, g)  y3 = GridSample<padding_mode="reflection">
     (x, g) }""", 20)
_add("affine_grid", "rtx", """float[n,2,3] x { b = Shape<end=1>(x)  s = Concat<axis=0>(b, c)  y = AffineGrid(x, s) }""",
     20, c=[3, 5, 6])
_add("attention", "10.3", "float[n,4,t,8] q, float[n,2,t,8] k { y = Attention<is_causal=1>(q, k, k) }", 23)
_add("rms_norm", "10.3", _ROWS + "y = RMSNormalization(x, g) }", 23, g=(16,))
_add("dilated_pools", "rtx", """float[n,2,t,12] x { y, y2 = MaxPool<kernel_shape=[2,3], dilations=[2,2],
     pads=[1,1,1,1], strides=[2,1]>(x)  y3 = AveragePool<kernel_shape=[2,3], dilations=[3,2], pads=[1,0,1,2]>(x) }""",
     19)
_add("unpool", "rtx", """float[n,2,8,8] x { p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
     y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i) }""", 11)
_add("region_pool", "rtx", """float[2,3,9,10] x { y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r) }""",
     r=[[0, 1, 2, 14, 13], [1, 0, 3, 7, 5.0]])
_add("wide_lrn", "rtx", _IMAGE + "y = LRN<size=17, alpha=0.5>(x) }")
_add("four_axes", "rtx", """float[n,2,5,4,4,4] x { y = Conv<pads=[1,0,1,0,1,0,0,0], strides=[2,1,1,1]>(x, w, b) }""",
     w=(3, 2, 3, 2, 2, 2), b=(3,))
_add("computed_weights", "8.6", "float[1,4,8,8] x, float[4,4,3,3] w { y = Conv(x, w) }")
_add("einsums", "8.6", """float[n,5,6] x, float[6,6] w { a = Einsum<equation="...iJ,Jk,kl">(x, w, w)
     d = Einsum<equation="ii->i">(w)  y = Mul(a, d) }""")
_add("determinant", "rtx", "float[n,2,5,5] x { y = Det(x) }")
_add("recurrent_forms", "rtx", """float[t,2,4] x { y = LSTM<hidden_size=3, input_forget=1>(x, w, r, b)
     y2, y3 = GRU<hidden_size=3, direction="bidirectional", activations=["Sigmoid","Tanh","Sigmoid","Relu"]>
     (x, v, u) }""", w=(1, 12, 4), r=(1, 12, 3), b=(1, 24), v=(2, 9, 4), u=(2, 9, 3))
_add("norm_statistics", "rtx", _ROWS + "y, y2, y3 = LayerNormalization(x, g) }", g=(16,))
_add("infinite_clip", "8.6", _X + "y = Clip(x, a, b) }", a=0.1, b=np.inf)
_add("mel_weights", "rtx", """float[n,17] x { w = MelWeightMatrix(b, l, r, low, high)  y = MatMul(x, w) }""", b=6, l=32,
     r=8000, low=0.0, high=4000.0)

# Control flow and sequences
_FILLING = """(int64 i, bool go, seq(float[16]) old) => (bool on, seq(float[16]) new) { on = Identity(go)
     r = Gather(x, i)  h = Tanh(r)  new = SequenceInsert(old, h) }"""
_add("branch_by_rank", "10.3", f"""{_ROWS}s = Shape(x)  k = Size(s)  c = Greater(k, o)
     r = If(c) <then_branch = a () => (int64[3] p) {{ p = Concat<axis=0>(two, one) }},
     else_branch = b () => (int64[2] q) {{ q = Identity(two) }}>  y = Tile(x, r) }}""", o=2, two=[1, 2], one=[1])
_add("fixed_loop", "rtx", f"""float[4,16] x {{ e = SequenceEmpty<dtype=1>()  l = Loop(c, g, e) <body = b {_FILLING}>
     y = ConcatFromSequence<axis=0>(l) }}""", c=4, g=True)
_add("varying_loop", "rtx", f"""float[n,16] x {{ s = Shape(x)  c = Gather(s, z)  e = SequenceEmpty<dtype=1>()
     l = Loop(c, g, e) <body = b {_FILLING}>  y = ConcatFromSequence<axis=1, new_axis=1>(l) }}""", z=0, g=True)
_add("edited_sequence", "rtx", """float[n,3,4] x, int64 p { s = SplitToSequence<axis=1, keepdims=0>(x)
     f = SequenceAt(s, z)  i = SequenceInsert(s, f)  e = SequenceErase(i, o)
     m = SequenceMap(e) <body = b (float[n,4] a) => (float[n,4] r) { r = Relu(a) }>  y = SequenceAt(m, p)
     y2 = ConcatFromSequence<axis=1>(m) }""", highest={"p": 3}, z=0, o=1)
_add("varying_split", "rtx", f"""{_ROWS}s = SplitToSequence<axis=1, keepdims=0>(x)  a = SequenceAt(s, k)
     l = SequenceLength(s)  f = Cast<to=1>(l)  y = Mul(a, f) }}""", k=-1)
_add("optional", "rtx", f"""{_X}o = Optional(x)  h = OptionalHasElement(o)  g = OptionalGetElement(o)
     y = Where(h, g, z) }}""", 18, z=0.0)
_add("integer_exponent", "8.6", _X + "y = Pow(x, k) }", k=3)
_add("computed_bias", "8.6", "float[n,4,9,10] x, float[4] b { y = Conv(x, w, b) }", w=(4, 4, 3, 3))
_add("upper_triangle", "rtx", _X + "y = Trilu(x)  y2 = Trilu(x, k) }", k=2)
_add("absolute_pool", "rtx", _IMAGE + "y = GlobalLpPool<p=1>(x) }")
_add("cropped_wrap", "rtx", _X + 'y = Pad<mode="wrap">(x, p) }', 19, p=[0, 0, -1, 0, 0, 2])
# fmt: on
