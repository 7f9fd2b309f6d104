"""Reads where TensorRT really put the layers, from the log of a trtexec build."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"(?:\[(?:[0-9/:. -]+|[VIWE]|TRT|TensorRT)\] *)*(?:(?:WARNING|INFO|VERBOSE): +)?(?:\[TRT\]: +)?")
_HEADING = re.compile(r"Layers (running) on (DLA|GPU)", re.IGNORECASE)
_REASON = re.compile(r": (DLA (?:only supports|cores do not support|does not support|supports only))")
_NAMELESS_REASON = "This version of DLA does not support"  # it explains the warning that follows it
_LAYER_TYPE = re.compile(r"\A[A-Z][A-Z0-9_]*: ")
_OFFLOADED = " successfully offloaded to DLA"
_OFFLOADED_COUNT = re.compile(r"DLA node candidates offloaded *: *([0-9]{1,9}) out of")
_UNCOMPILED = " cannot be compiled by DLA"
_VALIDATION = "Validation failed for DLA layer: "
# What stands before and after a layer's name in the lines that send it to the GPU.
_FALLBACKS = (
    (_VALIDATION, re.compile(r"\. Switching to GPU|\.?\Z")),
    ("Layer '", re.compile(r"' \(\w+\): Unsupported on DLA")),
    ("but layer ", re.compile(r" is not (?:supported|running) on DLA")),
    ("Switching to GPU for layer ", re.compile(r"\.?\Z")),
    ("DLA Layer ", re.compile(r" does not support ")),
    (". Switching ", re.compile(r"(?<!this layer's) device type to GPU")),
)
_SELF_EXPLAINING = ("CBUF", "subgraphs per DLA core", "DLA only supports", " does not support ")
_BEFORE = (" + ", ", ", ",", "(", "[", "{", "...", "…", " || ")
_AFTER = (" + ", ",", ")", "]", "}", "...", "…", " || ")


@dataclass
class BuildLog:
    """The entries are as the log spells them: one may name several fused layers.

    Attributes:
        has_sections: whether the log lists the layers by processor.
        dla: the entries of the DLA's section: subgraphs in some releases, and single layers in others.
        gpu: those of the GPU's section, constants aside.
        refused: the layers that drew a warning. Some of them are folded away later.
        rejected: those of them that failed in the DLA's compiler, which may run after the sections are printed.
        offloaded: the subgraphs that were compiled for the DLA.
        offloaded_count: their number, if the log sums them up.
        reasons: TensorRT's own words for a refusal.
    """

    has_sections: bool = False
    dla: list[str] = field(default_factory=list)
    gpu: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    offloaded: list[str] = field(default_factory=list)
    offloaded_count: int | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def says_anything(self) -> bool:
        return bool(self.has_sections or self.gpu or self.refused) or self.subgraphs is not None

    @property
    def subgraphs(self) -> int | None:
        """The number of DLA subgraphs; None if the log does not tell."""
        if self.offloaded_count is not None:
            return self.offloaded_count
        if self.offloaded:
            return len(self.offloaded)
        if self.has_sections and all(entry.startswith("{") for entry in self.dla):
            return len(self.dla)
        return None

    @property
    def on_gpu(self) -> list[str]:
        if self.has_sections or self.gpu:
            return list(dict.fromkeys(self.gpu + self.rejected))
        return self.refused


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
        if match[0] in "({[":
            depth += 1
        elif match[0] in ")}]":
            depth = max(depth - 1, 0)
        elif not depth:
            entries.append(text[start : match.start()])
            start = match.end()
    return [entry.strip() for entry in (*entries, text[start:]) if entry.strip()]


def _lines(text: str) -> Iterable[str]:
    for line in text.split("\n"):
        line = _COLOUR.sub("", line[:_LONGEST_LINE]).strip()
        prefix = _PREFIX.match(line)
        yield line[prefix.end() if prefix else 0 :]


def _refused_in(line: str) -> str:
    """The layer that a line sends to the GPU, if it does."""
    if _UNCOMPILED in line:
        return line.partition(_UNCOMPILED)[0]
    for before, after in _FALLBACKS:
        _, found, rest = line.partition(before)
        if found and (end := after.search(rest)) and end.start():
            return rest[: end.start()]
    return ""


def _warning(log: BuildLog, line: str, previous: str) -> None:
    if reason := _REASON.search(line):
        log.reasons.setdefault(line[: reason.start()], line[reason.start(1) :])
    if not (name := _refused_in(line)):
        return
    log.refused.append(name)
    if _VALIDATION in line or _UNCOMPILED in line:
        log.rejected.append(name)
    if previous.startswith(_NAMELESS_REASON):
        log.reasons.setdefault(name, previous)
    elif _UNCOMPILED in line or any(words in line for words in _SELF_EXPLAINING):
        log.reasons.setdefault(name, line)


def _placement(log: BuildLog, line: str) -> bool:
    """Take in a line that says where layers went. False if it is no such line."""
    if "[DlaLayer] " in line:
        log.dla.append(_LAYER_TYPE.sub("", line.partition("[DlaLayer] ")[2]))
    elif "[GpuLayer] " in line:
        entry = line.partition("[GpuLayer] ")[2]
        if not entry.startswith("CONSTANT: ") and not entry.endswith("[Constant]"):
            log.gpu.append(_LAYER_TYPE.sub("", entry))
    elif _OFFLOADED in line:
        log.offloaded.append(line.partition(_OFFLOADED)[0])
    elif count := _OFFLOADED_COUNT.search(line):
        log.offloaded_count = int(count[1])
    else:
        return False
    return True


def parse(text: str) -> BuildLog:
    """Of several runs of trtexec in one log, the last that built an engine counts."""
    logs = [_parse_run(run) for run in text.split("&&&& RUNNING")]
    return next((log for log in reversed(logs) if log.says_anything), logs[-1])


def _parse_run(text: str) -> BuildLog:
    log, previous = BuildLog(), ""
    listing: list[str] | None = None  # the section whose old-style list is on the next line
    for line in _lines(text):
        expected, listing = listing, None
        if heading := _HEADING.search(line):
            log.has_sections = True
            section = log.dla if heading[2].upper() == "DLA" else log.gpu
            section[:] = _listed(line[heading.end() :].strip(" :-"))
            if heading[1] == "running" and not section:
                listing = section
        elif expected is not None and line.endswith((",", "}")) and "Layer] " not in line:
            expected.extend(_listed(line))
        elif not _placement(log, line):
            _warning(log, line, previous)
        previous = line
    for entries in (log.refused, log.rejected, log.offloaded):
        entries[:] = dict.fromkeys(entries)
    return log
