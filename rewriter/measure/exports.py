"""Readers for the files that trtexec writes with --exportTimes and its like."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rewriter.errors import InputError, brief, restated
from rewriter.files import PathLike, read_text
from rewriter.graph.tensors import Array
from rewriter.measure.jobs import LayerTime

_RAW_NAME = re.compile(r'("name"\s*:\s*)"(.{0,65536}?)"(?=\s*,\s*"timeMs")')
_NO_NUMBER = re.compile(r"(?<=[\[,] )(-?nan|-?inf)(?=,| \])")  # as C++ prints them
_SHORTEST_MS, _LONGEST_MS = 1e-9, 1e9


def _not_from(flag: str, path: PathLike, why: str) -> InputError:
    return InputError(f"{path} is not a file from trtexec's {flag}: {why}")


def _parsed(text: str, flag: str, path: PathLike) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise _not_from(flag, path, f"it is not valid JSON ({brief(error)})") from error


def _records(data: Any, flag: str, path: PathLike) -> list[dict[str, Any]]:
    if not isinstance(data, list) or not data or not all(isinstance(record, dict) for record in data):
        raise _not_from(flag, path, "expected a list of one or more objects")
    return data


def _microseconds(record: Mapping[str, Any], key: str, flag: str, path: PathLike) -> float:
    value = record.get(key)
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not number or not (value == 0 or _SHORTEST_MS <= record[key] <= _LONGEST_MS):
        raise _not_from(flag, path, f"an entry has no time in '{key}'")
    return float(record[key]) * 1e3


def read_times(path: PathLike) -> tuple[float, ...]:
    """The GPU's microseconds for each inference, without transfers."""
    flag = "--exportTimes"
    records = _records(_parsed(read_text(path), flag, path), flag, path)
    times = tuple(_microseconds(record, "computeMs", flag, path) for record in records)
    if not all(times):
        raise _not_from(flag, path, "an inference took no time")
    return times


def read_outputs(path: PathLike) -> dict[str, Array]:
    """The outputs of one inference, in FP64."""
    flag, found = "--exportOutput", {}
    text = _NO_NUMBER.sub(r'"\1"', read_text(path, "replace"))
    for record in _records(_parsed(text, flag, path), flag, path):
        with restated((KeyError, TypeError, ValueError), f"{path} is not a file from trtexec's {flag}"):
            shape = [int(size) for size in re.findall(r"\d+", record["dimensions"])]
            found[record["name"]] = np.array(record["values"], np.float64).reshape(shape)
    return found


def read_layer_info(path: PathLike) -> dict[str, dict[str, Any]]:
    """Each layer's record by name. It is empty if the engine was built without detailed profiling verbosity."""
    flag = "--exportLayerInfo"
    data = _parsed(read_text(path, "replace"), flag, path)
    layers = data.get("Layers") if isinstance(data, dict) else data
    if not isinstance(layers, list) or not layers:
        raise _not_from(flag, path, "it lists no layers")
    records: dict[str, dict[str, Any]] = {}
    for layer in layers:
        name = layer.get("Name") if isinstance(layer, dict) else layer
        if not isinstance(name, str):
            raise _not_from(flag, path, "a layer has no 'Name'")
        records[name] = layer if isinstance(layer, dict) else {}
    return records


def read_profile(path: PathLike, layer_info: PathLike | None = None) -> tuple[LayerTime, ...]:
    """The layers with their median times, or the mean where trtexec is too old to give that."""
    flag, text = "--exportProfile", read_text(path, "replace")
    try:
        data = _parsed(text, flag, path)
    except InputError:  # trtexec escapes nothing in names
        data = _parsed(_RAW_NAME.sub(lambda match: match[1] + json.dumps(match[2]), text), flag, path)
    records = [record for record in _records(data, flag, path) if record.keys() != {"count"}]
    if not records or not all(isinstance(record.get("name"), str) for record in records):
        raise _not_from(flag, path, "expected one or more layers, each with a 'name'")
    info = {} if layer_info is None else read_layer_info(layer_info)
    if info and not any(record["name"] in info for record in records):
        raise InputError(f"{layer_info} and {path} have no layer in common; export both from one engine")
    return tuple(
        LayerTime(
            record["name"],
            _microseconds(record, "medianMs" if "medianMs" in record else "averageMs", flag, path),
            info.get(record["name"], {}),
        )
        for record in records
    )
