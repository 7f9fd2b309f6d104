"""The names of the targets and the precisions, and the reading of a share."""

from __future__ import annotations

import re

from rewriter.errors import InputError

TARGETS = ("tensorrt", "tensorrt-rtx", "orin-dla", "xavier-dla")
PRECISIONS = ("fp16", "tf32", "int8")


def is_dla(target: str) -> bool:
    return str(target).endswith("-dla")


def share(value: object) -> float:
    """A fraction, given as 0.95 or as "95%"."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", str(value))
    if match and (fraction := float(match[1]) / (100 if match[2] else 1)) <= 1:
        return fraction
    raise InputError(f"the least share on the DLA must be from 0 to 1, or a percentage such as 95%, not {value!r}")
