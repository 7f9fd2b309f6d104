"""The small before-and-after example that a pass carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Example:
    """What a pass does to a few nodes. `trt-rewriter passes NAME` runs it, verifies the result and shows both.

    The nodes are in ONNX's text format, with semicolons or line breaks between them. A constant stands in the place of
    its name: `2`, `0.5` and `[0,1]` are INT64 or FP32, `float[8,3,3,3]` is random weights of that shape, and
    `int8{0}`, `int32[2]{0,1}` and `float[8,8]{0}` give a type and values. Random vectors are positive.

    Attributes:
        inputs: such as "float[n,3,32,32] x". The outputs are the tensors whose names begin with y. Where their shapes
            cannot be inferred, state them too: "float[n,64] x => float[n,8,8] y".
        before: the nodes that the pass is forced on.
        after: the nodes that result, with new tensors called a, b, c and so on, and without attributes that have their
            default values. "..." stands for any text. If it is wrong, the error gives the right text.
        target: by default the first that the pass serves. It and the fields after it are the keywords of `optimize`.
    """

    inputs: str
    before: str
    after: str
    _: KW_ONLY
    opset: int = 17
    target: str | None = None
    precision: str | None = None
    tensorrt_version: str | None = None
    dla_limits: Mapping[str, int] | None = None
    multiple: int | None = None
    mean: Mapping[str, Sequence[float]] | None = None
