"""The flags that commands share, and their merge with the project's settings."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from typing import Any

from rewriter.config.choices import PRECISIONS, TARGETS
from rewriter.config.project import merged, project_settings
from rewriter.config.shapes import parse_shapes
from rewriter.errors import InputError

_SWITCH = {"action": "store_true", "default": None}
_OPTIONS: dict[str, dict[str, Any]] = {
    "target": {"choices": TARGETS, "help": "where the engine will run (default: tensorrt)"},
    "precision": {
        "choices": PRECISIONS,
        "help": "how the engine will run (default: fp16); changes no type in the model",
    },
    "tensorrt-version": {
        "metavar": "X.Y",
        "help": "the release that builds for the DLA (default: 10.3 for Orin, 8.5 for Xavier)",
    },
    "dla-limit": {"metavar": "KEY=N", "action": "append", "help": "override a DLA limit, such as cbuf_banks=15"},
    "ignore": {"metavar": "CODE,CODE", "action": "append", "help": "leave out these findings; * is a wildcard"},
    "errors": {"metavar": "CODE,CODE", "action": "append", "help": "make these notes errors; * is a wildcard"},
    "passes": {"metavar": "A,B", "action": "append", "help": "run only these passes"},
    "skip": {"metavar": "A,B", "action": "append", "help": "do not run these passes"},
    "force": {**_SWITCH, "help": "apply the chosen passes wherever legal, whatever they cost"},
    "multiple": {"metavar": "N", "type": int, "help": "pad channels to multiples of N (default: what pays most)"},
    "shape": {
        "metavar": "NAME:1x3x224x224",
        "action": "append",
        "help": "the shape of an input; dimensions stay dynamic. Repeat a name to give several shapes",
    },
    "static": {"action": argparse.BooleanOptionalAction, "help": "also freeze the given shapes in the output"},
    "inputs": {"metavar": "FILE", "help": "real input data: .npz, or Polygraphy's JSON"},
    "report": {"metavar": "FILE", "help": "write a report"},
    "plugins": {"metavar": "LIB", "action": "append", "help": "a TensorRT plugin library to load"},
    "trtexec": {"metavar": "COMMAND", "help": "measure through this trtexec command line"},
}


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", **_OPTIONS[name])


def _split_command(text: str) -> list[str]:
    try:
        return shlex.split(text, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"cannot read the --trtexec command: {error}") from error


def _limit(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*([\w-]+)\s*=\s*([0-9]{1,12})\s*", text)):
        raise InputError(f"cannot read the DLA limit '{text}': write KEY=N, such as cbuf_banks=15")
    return match[1].replace("-", "_"), int(match[2])


def settings(args: argparse.Namespace, path: str) -> dict[str, Any]:
    """The settings for one model, under the names of the library's arguments. A key is present only if it is set.

    Flags win over pyproject.toml.
    """
    names = (name.replace("-", "_") for name in _OPTIONS if name != "report")
    flags = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    for name in {"passes", "skip", "ignore", "errors"} & flags.keys():
        flags[name] = [part.strip() for listed in flags[name] for part in listed.split(",") if part.strip()]
    if "dla_limit" in flags:
        flags["dla_limits"] = dict(_limit(part) for listed in flags.pop("dla_limit") for part in listed.split(","))
    if "shape" in flags:
        flags["shapes"] = parse_shapes(flags.pop("shape"))
    if "trtexec" in flags:
        flags["trtexec"] = _split_command(flags["trtexec"])
    return merged(project_settings(path), flags)
