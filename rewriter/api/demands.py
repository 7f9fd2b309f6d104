"""What a project demands of the predicted DLA placement: a least share, and a greatest number of subgraphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rewriter.api.settings import Settings
from rewriter.config.choices import share
from rewriter.report.records import Finding
from rewriter.report.terminal import percent
from rewriter.text import counted

CODES = ("min-dla-share", "max-dla-subgraphs")


def _missed(settings: Settings, placement: Mapping[str, Any]) -> dict[str, str]:
    missed = {}
    least, most = settings.min_dla_share, settings.max_dla_subgraphs
    if least is not None and placement["flops_share"] < share(least):
        found = percent(placement["flops_share"])
        missed["min-dla-share"] = f"{found} of FLOPs is predicted on the DLA; at least {percent(share(least))} must be"
    if most is not None and placement["subgraphs"] > most:
        found = counted(placement["subgraphs"], "DLA subgraph")
        missed["max-dla-subgraphs"] = f"{found} predicted; at most {most} allowed"
    return missed


def unmet(settings: Settings, now: Mapping[str, Any], optimized: Mapping[str, Any]) -> list[Finding]:
    """An error for each demand that the placement `now` misses. It is fixable if the `optimized` one meets it."""
    lasting = _missed(settings, optimized)
    return [
        Finding(code, "error", "", why, fixable=code not in lasting) for code, why in _missed(settings, now).items()
    ]
