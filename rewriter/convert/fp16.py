"""The lossy conversion to FP16, by ONNX Runtime's converter."""

from __future__ import annotations

import logging
import warnings

from onnx import ModelProto, TensorProto

from rewriter.errors import InputError, brief
from rewriter.graph.load import load, tensors_in
from rewriter.graph.model import Model
from rewriter.graph.save import to_proto
from rewriter.graph.serialize import copy_of


def unconverted_operators() -> list[str]:
    """Those that the converter leaves in FP32, between casts."""
    from onnxruntime.transformers import float16

    return [op for op in float16.DEFAULT_OP_BLOCK_LIST if op not in ("Min", "Max")]


def converted(proto: ModelProto) -> Model:
    from onnxruntime.transformers import float16

    logger = logging.getLogger(float16.__name__)
    level, blocked = logger.level, unconverted_operators()
    logger.setLevel(logging.ERROR)
    copy = copy_of(proto)
    for number, node in enumerate(copy.graph.node):  # the converter names its casts after nodes
        node.name = node.name or f"{node.op_type}:{number}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = load(float16.convert_float_to_float16(copy, keep_io_types=True, op_block_list=blocked))
    except MemoryError:
        raise
    except Exception as error:  # it raises all kinds
        raise InputError(f"the model cannot be converted to FP16: {brief(error)}") from error
    finally:
        logger.setLevel(level)
    for graph in model.scopes():
        graph.changed = True  # so that it is written in order: the converter appends its casts
    return model


def is_half_already(proto: ModelProto) -> bool:
    """Whether the model has weights in half precision, and none in FP32."""
    types = {tensor.data_type for tensor in tensors_in(proto) if len(tensor.dims) > 1}
    return TensorProto.FLOAT not in types and not types.isdisjoint((TensorProto.FLOAT16, TensorProto.BFLOAT16))


def to_fp16(proto: ModelProto) -> ModelProto:
    """A copy that computes in FP16 and keeps its inputs and outputs. A model with no FP32 weights is not copied."""
    return proto if is_half_already(proto) else to_proto(converted(proto))
