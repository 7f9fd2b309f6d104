"""The text of a TensorRT calibration cache, as docs/int8.md describes it.

The sources are trtexec's reader, NVIDIA's writer, one of its caches, and the macro that numbers releases from 10 on:

https://github.com/NVIDIA/TensorRT/blob/147005ffe1dc447bec8af9601539a9d464ca77fd/samples/common/sampleEngines.cpp
https://github.com/NVIDIA/Deep-Learning-Accelerator-SW/blob/178a41231d4a6782847faa38322a48a8da46518e/tools/qdq-translator/utils.py
https://github.com/NVIDIA-AI-IOT/cuDLA-samples/blob/781c5153b91ea6393f3f6eec8872c9d6c9518b90/data/model/qat2ptq.cache
https://github.com/NVIDIA/TensorRT/blob/147005ffe1dc447bec8af9601539a9d464ca77fd/include/NvInferRuntimeBase.h
"""

from __future__ import annotations

import struct
from collections.abc import Mapping

from rewriter.errors import InputError

_ALGORITHM = "EntropyCalibration2"  # that of trtexec's calibrator


def version_number(major: int, minor: int, patch: int = 0) -> int:
    """NV_TENSORRT_VERSION, which has one more digit for the minor version from release 10 on."""
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch


def cache_text(scales: Mapping[str, float], version: int) -> str:
    """TensorRT splits a line at its last colon, so a name may hold any character but a line break."""
    lines = [f"TRT-{version}-{_ALGORITHM}"]
    for name, scale in scales.items():
        if "\n" in name or "\r" in name:
            raise InputError(f"a calibration cache cannot name the tensor {name!r}, as it has a line break; rename it")
        lines.append(f"{name}: {struct.pack('>f', scale).hex()}")
    return "\n".join(lines) + "\n"
