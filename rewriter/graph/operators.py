"""Families of ONNX operators."""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


CONVOLUTIONS = _family("Conv ConvTranspose")
WEIGHTED = CONVOLUTIONS | _family("MatMul Gemm")
# Elementwise on the first input; further inputs are scalars.
UNARY = _family(
    "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = _family("Equal Greater GreaterOrEqual Less LessOrEqual And Or Xor")
BROADCASTING = COMPARISONS | _family("Add Sub Mul Div Pow Mod Max Min Mean Sum PRelu Where")
QUANTIZERS = _family("QuantizeLinear DequantizeLinear")
POOLS = _family("MaxPool AveragePool LpPool")
GLOBAL_POOLS = _family("GlobalMaxPool GlobalAveragePool GlobalLpPool")
REDUCTIONS = _family(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
RESHAPES = _family("Reshape Squeeze Unsqueeze Flatten")
RANDOM = _family("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli")
# Those whose output has the shape and type of their first input.
SHAPE_PRESERVING = _family("BatchNormalization InstanceNormalization GroupNormalization Softmax LogSoftmax Hardmax LRN")
