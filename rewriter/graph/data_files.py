"""The data files that we write beside a model: their names, and which of them no model needs any more."""

from __future__ import annotations

import mmap
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rewriter.files import is_linked, is_read_only
from rewriter.graph.load import FIRST_BYTE

_SUFFIX = r"\.[0-9a-f]{12}\.data"


def _stem(model: Path) -> str:
    """The model's file name as a location: UTF-8, short enough for a suffix, and without the ".." that ONNX refuses."""
    return re.sub(r"\.{2,}", ".", model.name.encode(errors="replace")[:200].decode(errors="ignore")).rstrip(".")


def named(model: Path, digest: str) -> Path:
    return model.with_name(f"{_stem(model)}.{digest[:12]}.data")


def is_our_data(file: Path) -> bool:
    return re.fullmatch(f".*{_SUFFIX}", file.name) is not None


def mentions(path: Path, data: Path) -> bool:
    """Whether a file is a model, under whatever name, that may refer to a data file."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            if stream.read(1) != FIRST_BYTE:
                return False
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(data.name.encode()) >= 0
    except OSError:
        return True


def _files_beside(model: Path) -> list[Path]:
    try:
        return sorted(model.parent.iterdir())
    except OSError:
        return []


def written_for(model: Path) -> list[Path]:
    """The data files that we have written for a model of this name."""
    ours = re.compile(re.escape(_stem(model)) + _SUFFIX)
    return [file for file in _files_beside(model) if ours.fullmatch(file.name)]


def is_unused(data: Path) -> bool:
    """Whether no model in its folder refers to it."""
    return not any(mentions(file, data) for file in _files_beside(data) if file.suffix != ".data")


def owned_by(model: Path) -> list[Path]:
    """The data files that end with a model when it is replaced. One that lives on under another name has none."""
    if is_linked(model):
        return []
    return [data for data in written_for(model) if mentions(model, data) and not is_linked(data)]


def remove_unused(files: Collection[Path]) -> None:
    for data in files:
        with suppress(OSError):
            if not is_read_only(data) and is_unused(data):
                data.unlink()
