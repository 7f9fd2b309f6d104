"""The names of the targets and the precisions, and the reading of a release and a share."""

from __future__ import annotations

import re

from rewriter.errors import InputError

GPUS, DLAS = ("tensorrt", "tensorrt-rtx"), ("orin-dla", "xavier-dla")
TARGETS = GPUS + DLAS
PRECISIONS = ("fp16", "tf32", "int8")


def is_dla(target: str) -> bool:
    return target in DLAS


def is_strongly_typed(engine: str, major: int) -> bool:
    """Whether a TensorRT takes the precision from the file, and from no flag."""
    return engine == "tensorrt-rtx" or major >= 11


def release(value: object) -> tuple[int, ...]:
    """The numbers of a TensorRT version, such as "11", "10.3" or "8.6.1.6"."""
    match = isinstance(value, str) and re.fullmatch(r"v?([0-9]{1,2}(\.[0-9]{1,2}(\.[0-9]{1,9})*)?)", value.strip())
    if not match:
        raise InputError(f"cannot read the TensorRT version {value!r}: write it as text, like '10.3'")
    return tuple(map(int, match[1].split(".")))


def share(value: object) -> float:
    """A fraction, given as 0.95 or as "95%"."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", str(value))
    if match and (fraction := float(match[1]) / (100 if match[2] else 1)) <= 1:
        return fraction
    raise InputError(f"the least share on the DLA must be from 0 to 1, or a percentage such as 95%, not {value!r}")
