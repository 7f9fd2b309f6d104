"""What the engine inspector's record says about a layer. No field of it is guaranteed, nor any field's type."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from rewriter.graph.limits import MAX_ELEMENTS
from rewriter.measure.jobs import LayerTime

# `xmma` alone proves nothing: that library also has kernels for the ordinary units.
_TENSOR_CORES = re.compile(
    r"(?<![a-z])(?:[hiqg]|wg|hg|ig|qg)mma|tensor\d+x\d+x\d+|tensorop|warpgroupsize|[his](?:884|1688|16816|8816|16832)"
)
_ORDINARY_UNITS = re.compile(r"ffma|hfma|simt|dp4a|scudnn|sgemm")
_COPY_TYPES = frozenset({"reformat", "shuffle", "noop", "slice", "padding", "cast", "memcpy", "concatenation"})
# Myelin, TensorRT's compiler, names a fused kernel after the first letters of its operations.
_MYELIN_KERNEL = re.compile(r"__myl_([A-Z][A-Za-z]*)")
_MYELIN_COPIES = re.compile(r"(?:Tran?|Move?|Resh?|Cast?|Slic?|Conc|Repl?|Pad)+")
_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\s,]*(?:\[ONNX Layer: |$)|[\x1e\x1f])")
_ITEM_BYTES = (
    (r"int64|double", 8.0),
    (r"half|fp16|bf16|float16", 2.0),
    (r"int8|fp8|bool", 1.0),
    (r"int4|fp4", 0.5),
    (r"float|fp32|int32", 4.0),
)


def _text(record: Mapping[str, Any], key: str) -> str:
    value = record.get(key)
    return value if isinstance(value, str) else ""


def kernel_name(layer: LayerTime) -> str:
    return _text(layer.info, "TacticName")


def named_nodes(layer: LayerTime) -> list[str]:
    """The ONNX nodes that TensorRT says the layer came from."""
    return list(dict.fromkeys(_ONNX_LAYER.findall(_text(layer.info, "Metadata"))))


def tensor_cores_by_name(layer: LayerTime) -> bool | None:
    name = kernel_name(layer).lower()
    return True if _TENSOR_CORES.search(name) else False if _ORDINARY_UNITS.search(name) else None


def is_copy(layer: LayerTime) -> bool:
    """Whether the layer only moves or converts data."""
    if _text(layer.info, "LayerType").lower() in _COPY_TYPES or layer.name.startswith("Reformatting CopyNode"):
        return True
    fused = _MYELIN_KERNEL.match(kernel_name(layer)) or _MYELIN_KERNEL.match(layer.name)
    return bool(fused and _MYELIN_COPIES.fullmatch(fused[1]))


def is_plugin(layer: LayerTime) -> bool:
    return "plugin" in _text(layer.info, "LayerType").lower() or bool({"PluginType", "PluginName"} & layer.info.keys())


def _tensors(layer: LayerTime, *keys: str) -> list[Mapping[str, Any]]:
    lists = (value for key in keys if isinstance(value := layer.info.get(key), list))
    return [tensor for each in lists for tensor in each if isinstance(tensor, dict)]


def _item_bytes(tensor: Mapping[str, Any]) -> float | None:
    text = " ".join(_text(tensor, key) for key in ("Datatype", "Format/Datatype", "Type")).lower()
    return next((size for pattern, size in _ITEM_BYTES if re.search(pattern, text)), None)


def input_item_bytes(layer: LayerTime) -> float | None:
    """The size of an element of the narrowest input."""
    return min(filter(None, map(_item_bytes, _tensors(layer, "Inputs"))), default=None)


def _bytes(tensor: Mapping[str, Any]) -> float | None:
    sizes, item = tensor.get("Dimensions", [tensor.get("Count")]), _item_bytes(tensor)
    if item is None or not isinstance(sizes, list) or not all(isinstance(size, int) and size >= 0 for size in sizes):
        return None
    return item * count if (count := math.prod(sizes)) <= MAX_ELEMENTS else None


def traffic(layer: LayerTime) -> float | None:
    """The bytes of the layer's inputs, outputs and weights, each counted once; None if a size is missing."""
    sizes = [_bytes(tensor) for tensor in _tensors(layer, "Inputs", "Outputs")]
    if not sizes or None in sizes:
        return None
    weights = [value for key in ("Weights", "Bias") if isinstance(value := layer.info.get(key), dict)]
    return sum(size or 0.0 for size in (*sizes, *map(_bytes, _tensors(layer, "Constants") or weights)))
