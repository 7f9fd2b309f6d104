"""A Q/DQ pair with one scale, written as arithmetic."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from rewriter.pass_api import Edit, arguments


def bounds_of(quantizer: arguments.Quantizer) -> tuple[int, int]:
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(quantizer.dtype))
    return int(limits.min), int(limits.max)


def as_arithmetic(edit: Edit, data: str, before: arguments.Quantizer, after: arguments.Quantizer) -> str:
    """The steps of the two operators on `data`, in FP32, with the zero point moved into the bounds."""

    def scalar(value: float) -> str:
        return edit.store(np.array(value, np.float32))

    zero = before.zero.item()
    steps = edit.op("Round", edit.op("Div", edit.cast(data, TensorProto.FLOAT), scalar(before.scale.item())))
    low, high = (scalar(bound - zero) for bound in bounds_of(before))
    steps = edit.op("Clip", steps, low, high)
    if edit.graph.can_be_nan(before.node.inputs[0]):  # a Clip lets it through; ONNX Runtime quantizes it to the least
        steps = edit.op("Where", edit.op("Greater", steps, low), steps, low)
    if zero != after.zero.item():
        steps = edit.op("Add", steps, scalar(zero - after.zero.item()))
    result = edit.op("Mul", steps, scalar(after.scale.item()))
    return edit.cast(result, edit.info(after.node.outputs[0]).dtype or TensorProto.FLOAT)
