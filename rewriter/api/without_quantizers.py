"""What the two lossy conversions of a Q/DQ model share: its plain form, and the findings about their loss."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from rewriter.convert.qdq import Plain, without_quantizers
from rewriter.errors import InputError
from rewriter.graph.model import Model
from rewriter.report.records import Finding
from rewriter.text import counted, first_few

MISSING, LOSSY = CODES = ("missing-scales", "int8-error")
_LARGE_ERROR = 0.1  # relative L2


def plain_for(flag: str, quantized: Model) -> Plain:
    try:
        return without_quantizers(quantized)
    except InputError as error:
        raise InputError(f"{flag} cannot convert this model: {error}") from error


def worst(errors: Mapping[str, float]) -> str:
    if not errors:
        return "not known, as no floating-point output keeps its shape"
    name = max(errors, key=errors.__getitem__)
    return f"{errors[name]:.2g} at '{name}'"


def missing_scales(names: Sequence[str], has_data: bool) -> list[Finding]:
    if not names:
        return []
    listed = first_few([f"'{name}'" for name in names])
    message = f"no INT8 scale for {counted(len(names), 'tensor')}, whose layers may run in FP16: {listed}"
    fix = "give --inputs on which they are finite and not all zero" if has_data else "give real data with --inputs"
    return [Finding(MISSING, "note", "", message, fix)]


def large_error(errors: Iterable[float], has_data: bool) -> list[Finding]:
    if max(errors, default=0) <= _LARGE_ERROR:
        return []
    if has_data:
        fix = "quantize symmetrically, which keeps every Clip as a node, and calibrate on data like the inputs"
    else:
        fix = "measure it on real data with --inputs"
    return [Finding(LOSSY, "note", "", f"the conversion's relative L2 error is above {_LARGE_ERROR}", fix)]
