"""The project's settings: the `[tool.trt-rewriter]` table of pyproject.toml."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rewriter.config import borders
from rewriter.config.choices import PRECISIONS, TARGETS, share
from rewriter.config.shapes import parse_shapes
from rewriter.errors import InputError, restated, unknown
from rewriter.files import PathLike, from_here, parse_toml, read_text

VERSION = 1
_TABLE = "trt-rewriter"
_MISSPELT = "trt_rewriter"
Reader = Callable[[str, Any], Any]  # checks a key's value, and converts it for the library


def _typed(kind: type, what: str) -> Reader:
    def read(key: str, value: Any) -> Any:
        if type(value) is not kind:
            raise InputError(f"'{key}' must be {what}, not {value!r}")
        return value

    return read


_text, _whole, _table = _typed(str, "text in quotes"), _typed(int, "a whole number"), _typed(dict, "a table")
_switch = _typed(bool, "true or false")


def _choice(known: Sequence[str]) -> Reader:
    def read(key: str, value: Any) -> Any:
        if _text(key, value) not in known:
            raise unknown(key, value, known)
        return value

    return read


def _texts(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"'{key}' must be a list of text in quotes, not {value!r}")
    return items


def _names(key: str, value: Any) -> list[str]:
    return [part.strip() for item in _texts(key, value) for part in item.split(",") if part.strip()]


def _shapes(key: str, value: Any) -> list[dict[str, tuple[int, ...]]]:
    """For each input, "1x3x224x224" or [1, 3, 224, 224], or a list of those. Or all in one text, as for trtexec."""
    if isinstance(value, str):
        return parse_shapes([value])
    texts = []
    for name, given in _table(key, value).items():
        if isinstance(given, dict):
            raise InputError(f'an input\'s name with a dot needs quotes, as in "{name}.{next(iter(given), "")}"')
        several = isinstance(given, list) and given and all(isinstance(each, str | list) for each in given)
        texts += [f"{name}:{shape}" for shape in (given if several else [given])]
    return parse_shapes(texts)


def _limits(key: str, value: Any) -> dict[str, int]:
    return {name.replace("-", "_"): _whole(name, number) for name, number in _table(key, value).items()}


def _path(key: str, value: Any) -> str:
    if not _text(key, value):
        raise InputError(f"'{key}' is empty; give a file's path, or leave the key out")
    return str(value)


def _tolerance(key: str, value: Any) -> Any:
    """A number, or a table of numbers by output."""
    for name, size in (value if isinstance(value, dict) else {"": value}).items():
        if isinstance(size, dict):
            raise InputError(f'an output\'s name with a dot needs quotes, as in "{name}.{next(iter(size), "")}"')
        if type(size) not in (int, float):
            raise InputError(f"'{key}' must be a number or a table of numbers, not {size!r}")
    return value


def _release(key: str, value: Any) -> str:
    """A number with a point needs quotes, as 10.10 would be read as 10.1."""
    return str(value) if type(value) is int else str(_text(key, value))


def _share(key: str, value: Any) -> float:
    return share(value)


def _border(key: str, value: Any) -> Any:
    for name, entry in value.items() if isinstance(value, dict) else ():
        if isinstance(entry, dict):
            raise InputError(f'a name with a dot needs quotes, as in "{name}.{next(iter(entry), "")}"')
    return borders.read(key.replace("-", "_"), value)


_target, _precision = _choice(TARGETS), _choice(PRECISIONS)
KEYS: dict[str, Reader] = {
    "atol": _tolerance,
    "bgr": _names,
    "constant-weights": _switch,
    "dla-limits": _limits,
    "errors": _names,
    "fit-int8": _switch,
    "ignore": _names,
    "input-layout": _border,
    "input-type": _border,
    "inputs": _path,
    "keep-fp32": _texts,
    "max-dla-subgraphs": _whole,
    "max-shapes": _shapes,
    "mean": _border,
    "min-dla-share": _share,
    "min-shapes": _shapes,
    "multiple": _whole,
    "opt-shapes": _shapes,
    "output-type": _border,
    "outputs": _names,
    "parse": _switch,
    "passes": _names,
    "precision": _precision,
    "rtol": _tolerance,
    "save-engine": _path,
    "shapes": _shapes,
    "skip": _names,
    "static": _switch,
    "std": _border,
    "target": _target,
    "tensorrt-version": _release,
    "to-bf16": _switch,
    "to-fp16": _switch,
}
_FORMS: dict[Reader, str] = {
    _border: 'a table by name, such as `{ x = "fp16" }` or `{ x = [0.5, 0.5, 0.5] }`, or the flag\'s text',
    _texts: "a list of patterns",
    _limits: "a table such as `{ cbuf_banks = 15 }`",
    _names: "a list of names",
    _path: "a path from the project's folder",
    _precision: "text",
    _release: 'text such as `"10.3"`, or a whole number',
    _shapes: 'a table such as `{ a = "1x3", "b.1" = [1, 4] }`, or the flag\'s text',
    _share: '`0.95` or `"95%"`',
    _switch: "true or false",
    _target: "text",
    _tolerance: 'a number, or a table by output such as `{ scores = 1e-2, "" = 1e-3 }`, where `""` is all others',
    _whole: "a whole number",
}
OWN_KEYS = {
    "overrides": "tables with `files`, a list of patterns, and any keys for the models that match; later tables win",
    "version": f"the version of this format, {VERSION}; optional",
}


def form_of(key: str) -> str:
    """How a key's value is written, for the reference."""
    return _FORMS[KEYS[key]]


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` wins, key by key; DLA limits are merged limit by limit."""
    result = {**base, **top}
    if "dla_limits" in base:
        result["dla_limits"] = {**base["dla_limits"], **top.get("dla_limits", {})}
    return result


def _read(table: Mapping[str, Any], folder: Path, *others: str) -> dict[str, Any]:
    for key in table:
        if key not in KEYS and key not in others:
            raise unknown("key", key, [*KEYS, *others])
    found = {key.replace("-", "_"): KEYS[key](key, value) for key, value in table.items() if key in KEYS}
    for key in found.keys() & {"inputs", "save_engine"}:
        found[key] = str(from_here(folder) / found[key])
    return found


def _matches(pattern: str, model: Path, folder: Path) -> bool:
    """A pattern without a slash matches the file's name, and any other its path from the project's folder."""
    pattern = pattern.replace("\\", "/")
    if "/" not in pattern:
        return fnmatchcase(model.name, pattern)
    path = (model.relative_to(folder) if model.is_relative_to(folder) else model).as_posix()
    pattern = pattern.removeprefix("./")
    if not pattern or pattern.endswith("/"):
        pattern += "*"
    return fnmatchcase(path, pattern) or fnmatchcase(path, pattern.replace("**/", ""))


def _settings(table: Mapping[str, Any], model: Path, folder: Path) -> dict[str, Any]:
    if (version := _whole("version", table.get("version", VERSION))) != VERSION:
        raise InputError(f"the settings have version {version}; this release reads version {VERSION}")
    found = _read(table, folder, *OWN_KEYS)
    for entry in _typed(list, f"written as [[tool.{_TABLE}.overrides]]")("overrides", table.get("overrides", [])):
        override = _read(_table("overrides", entry), folder, "files")
        if not entry.get("files"):
            raise InputError("each override needs 'files', a list of patterns")
        if any(_matches(pattern, model, folder) for pattern in _texts("files", entry["files"])):
            found = merged(found, override)
    return found


def _our_table(path: Path) -> dict[str, Any] | None:
    if not os.path.isfile(path) or not re.search(f"{_TABLE}|{_MISSPELT}", read_text(path, "replace")):
        return None  # another project's file is not ours to judge
    with restated((ValueError, RecursionError), f"{path} is not valid TOML"):
        tools = parse_toml(read_text(path)).get("tool")
    if not isinstance(tools, dict):
        return None
    if _MISSPELT in tools or not isinstance(tools.get(_TABLE, {}), dict):
        raise InputError(f"{path}: the settings belong in one table, [tool.{_TABLE}]")
    return tools.get(_TABLE)


def project_settings(model: PathLike) -> dict[str, Any]:
    """The settings for a model, from the nearest pyproject.toml that has them: above the model, else above here."""
    path = Path(os.path.abspath(model))
    for folder in dict.fromkeys((*path.parents, Path.cwd(), *Path.cwd().parents)):
        file = from_here(folder / "pyproject.toml")
        if (table := _our_table(file)) is not None:
            try:
                return _settings(table, path, folder)
            except InputError as error:
                raise InputError(f"{file}: {error}") from error
    return {}
