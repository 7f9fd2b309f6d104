"""Reads where TensorRT really put the layers, from the log of a trtexec build."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?:\[(?:[0-9/:. -]+|[VIWE]|TRT)\] *)*(?:(?:WARNING|INFO): +)?(?:\[TRT\]: +)?")
_HEADING = re.compile(r"Layers running on (DLA|GPU)", re.IGNORECASE)
_REASON = re.compile(r": (DLA (?:only supports|cores do not support|does not support|supports only))")
_LAYER_TYPE = re.compile(r"\A[A-Z_]+: ")
# What stands before and after a layer's name in the lines that send it to the GPU.
_FALLBACKS = (
    ("Validation failed for DLA layer: ", re.compile(r"\. Switching to GPU|\.?\Z")),
    ("Layer '", re.compile(r"' \(\w+\): Unsupported on DLA")),
    ("but layer ", re.compile(r" is not (?:supported|running) on DLA")),
    ("Switching to GPU for layer ", re.compile(r"\.?\Z")),
)
_BEFORE, _AFTER = (" + ", ", ", ",", "(", "[", "{", "...", " || "), (" + ", ",", ")", "]", "}", "...", " || ")


@dataclass
class BuildLog:
    """The entries are as the log spells them: one may name several fused layers."""

    has_sections: bool = False
    dla: list[str] = field(default_factory=list)
    gpu: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # the layers that drew a warning
    reasons: dict[str, str] = field(default_factory=dict)


def mentions(entry: str, name: str) -> bool:
    """Whether an entry names a layer, alone or among those fused with it."""
    start = entry.find(name) if name else -1
    while start >= 0:
        end = start + len(name)
        opens = start == 0 or entry.endswith(_BEFORE, 0, start)
        if opens and (end == len(entry) or entry.startswith(_AFTER, end)):
            return True
        start = entry.find(name, start + 1)
    return False


def _listed(text: str) -> list[str]:
    """The entries of an old log's list, which commas part outside any bracket."""
    entries, depth, start = [], 0, 0
    for match in re.finditer(r"[,(){}\[\]]", text):
        depth = max(depth + (match[0] in "({[") - (match[0] in ")}]"), 0)
        if match[0] == "," and not depth:
            entries.append(text[start : match.start()])
            start = match.end()
    return [entry.strip() for entry in (*entries, text[start:]) if entry.strip()]


def _lines(text: str) -> Iterable[str]:
    for line in text.split("\n"):
        line = _COLOUR.sub("", line[:_LONGEST_LINE]).strip()
        prefix = _PREFIX.match(line)
        yield line[prefix.end() if prefix else 0 :]


def _warning(log: BuildLog, line: str) -> None:
    if reason := _REASON.search(line):
        log.reasons.setdefault(line[: reason.start()], line[reason.start(1) :])
    for before, after in _FALLBACKS:
        head, found, rest = line.partition(before)
        if found and (end := after.search(rest)) and end.start():
            log.refused.append(rest[: end.start()])
            if "CBUF" in line or "subgraphs per DLA core" in head:
                log.reasons.setdefault(log.refused[-1], line)
            return


def parse(text: str) -> BuildLog:
    """Of several builds in one log, the last one's placement counts."""
    log = BuildLog()
    listing: list[str] | None = None  # the section whose old-style list is on the next line
    for line in _lines(text):
        heading = _HEADING.search(line)
        if heading:
            log.has_sections = True
            listing = log.dla if heading[1].upper() == "DLA" else log.gpu
            listing.clear()
            if rest := line[heading.end() :].strip(" :-"):
                listing.extend(_listed(rest))
            listing = listing if heading[0].split()[1] == "running" and not rest else None
            continue
        if "[DlaLayer] " in line:
            log.dla.append(line.partition("[DlaLayer] ")[2])
        elif "[GpuLayer] " in line:
            entry = line.partition("[GpuLayer] ")[2]
            if not entry.startswith("CONSTANT: "):
                log.gpu.append(_LAYER_TYPE.sub("", entry))
        elif listing is not None and (not line or line.endswith((",", "}"))):
            listing.extend(_listed(line))
        else:
            _warning(log, line)
        listing = None
    log.refused = list(dict.fromkeys(log.refused))
    return log
