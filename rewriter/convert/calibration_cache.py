"""The text of a TensorRT calibration cache. docs/int8.md gives the sources of its format."""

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
