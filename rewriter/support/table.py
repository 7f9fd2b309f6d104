"""Reads releases.toml, and says what a row means for a target."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Protocol

from rewriter.config.choices import release
from rewriter.files import parse_toml
from rewriter.graph.operators import EVERY_RELEASE, Release

KINDS = ("operator", "plugin", "attribute", "type", "quantization", "branches", "size", "disputed")
_ASSUMED_RELEASE = (10, 0)  # nothing is said of older ones, unless one is asked for
_USUAL_FIXES = {
    "operator": "export without it, or write a plugin",
    "quantization": "quantize to Q/DQ nodes with symmetric INT8 "
    "(in ONNX Runtime: quantize_static, ActivationSymmetric, QInt8)",
    "branches": "if the condition depends on shapes, freeze them with --static and --shape",
}


class Builder(Protocol):
    """What the table needs to know of a target."""

    @property
    def name(self) -> str: ...

    @property
    def tensorrt_version(self) -> Release | None: ...

    @property
    def dla_limits(self) -> Mapping[str, int]: ...


def shown(version: Release) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True)
class Row:
    """releases.toml explains the fields."""

    key: str
    kind: str
    source: str
    what: str
    rtx: bool
    reason: str = ""
    fix: str = ""
    first: Release | None = None
    since: Release = EVERY_RELEASE
    dla: Release | None = None
    wrong: bool = False
    doubtful: bool = False

    def severity(self, target: Builder) -> str | None:
        """An error if the target's release refuses it, a note if that depends on something unknown, or else None."""
        certain, version = "note" if self.doubtful else "error", target.tensorrt_version
        first = self.first or (self.dla if target.dla_limits else None)
        if target.name == "tensorrt-rtx":
            return None if self.rtx else certain
        if version is not None:
            return certain if self.since <= version and (first is None or version < first) else None
        if first is None:
            return certain
        return "note" if first > _ASSUMED_RELEASE and self.since < _ASSUMED_RELEASE else None

    def sentence(self, target: Builder) -> str:
        if self.reason:
            return self.reason
        if self.first is None:
            said = f"TensorRT has no {self.what}"
        elif target.name == "tensorrt-rtx":
            said = f"TensorRT for RTX has no {self.what}"
        else:
            said = f"{self.what} needs TensorRT {shown(self.first)} or later"
        return f"{said}; it may build, and then compute something else" if self.wrong else said

    def remedy(self, target: Builder) -> str:
        if self.fix or self.first is None:
            return self.fix or _USUAL_FIXES.get("quantization" if self.dla else self.kind, "")
        if target.name == "tensorrt-rtx":
            return "export without it, or use classic TensorRT"
        if self.kind == "branches":
            return _USUAL_FIXES[self.kind]
        return f"build with TensorRT {shown(self.first)}, or export without it"


def _release(text: str) -> Release:
    major, minor = release(text)
    return major, minor


@functools.cache
def _file() -> dict[str, Any]:
    return parse_toml(files("rewriter.support").joinpath("releases.toml").read_text("utf-8"))


@functools.cache
def rows() -> Mapping[str, Row]:
    found = {}
    for kind in KINDS:
        for keys, given in _file()[kind].items():
            fields = given | {name: _release(given[name]) for name in ("first", "since", "dla") if name in given}
            fields["source"] = _file()["sources"].get(given["source"], given["source"])
            for key in keys.split():
                found[key] = Row(key, kind, **{"what": key, "rtx": "first" in given, **fields})
    return found


def first_release(key: str) -> Release:
    """The first classic release that takes an operator or a form, which some release must."""
    return (rows()[key].first if key in rows() else None) or EVERY_RELEASE


def takes(key: str, target: Builder) -> bool:
    """Whether the target is not known to refuse an operator or a form."""
    return key not in rows() or rows()[key].severity(target) != "error"


def newer_than_the_table(target: Builder) -> str | None:
    """A note, if the release is one of which the table knows nothing."""
    newest, version = _release(_file()["newest"]), target.tensorrt_version
    if version is None or version <= newest:
        return None
    return f"TensorRT {shown(version)} is newer than the table of releases, so the rules for {shown(newest)} apply"
