"""The flags that commands share, and their merge with the project's settings."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from typing import Any

from rewriter.config import borders
from rewriter.config.choices import PRECISIONS, TARGETS, is_dla
from rewriter.config.project import merged, project_settings
from rewriter.config.shapes import parse_shapes, with_profile
from rewriter.config.tolerances import parse_tolerances
from rewriter.errors import InputError

_SWITCH = {"action": "store_true", "default": None}
_NEGATABLE = {"action": argparse.BooleanOptionalAction}
_TOLERANCE = {"metavar": "[NAME:]X", "action": "append"}
_PROFILE = {"metavar": "SHAPES", "action": "append"}
_NAMES = {"metavar": "A,B", "action": "append"}
_BY_CHANNEL = {"metavar": "NAME:A,B,C", "action": "append"}
_CODES = {"metavar": "CODE,CODE", "action": "append"}
# The help is also the text of docs/settings-reference.md, which takes the default from "(default: ...)".
_OPTIONS: dict[str, dict[str, Any]] = {
    "target": {
        "choices": TARGETS,
        "help": "where the engine will run: on a GPU under TensorRT or TensorRT for RTX, or on a Jetson's DLA "
        "(default: tensorrt)",
    },
    "precision": {
        "choices": PRECISIONS,
        "help": "the precision that the engine is built for; changes no type in the model "
        "(default: fp16, or int8 for a Q/DQ model)",
    },
    "tensorrt-version": {
        "metavar": "X[.Y]",
        "help": "the release that builds the engine; decides which operators need a repair, and what the DLA takes "
        "(default: 10.3 for Orin, 8.5 for Xavier, and the latest for a GPU)",
    },
    "dla-limit": {
        "metavar": "KEY=N",
        "action": "append",
        "help": "override a limit of the DLA, such as cbuf_banks=15; repeat it for several",
    },
    "ignore": {**_CODES, "help": "leave out the findings with these codes, or of these phases; * is a wildcard"},
    "errors": {**_CODES, "help": "make errors of the notes with these codes, or of these phases; * is a wildcard"},
    "passes": {**_NAMES, "help": "run only these passes or phases (default: all that are installed)"},
    "skip": {**_NAMES, "help": "do not run these passes or phases"},
    "force": {
        **_SWITCH,
        "help": "apply the chosen passes wherever they are legal, even if that is slower; not with --tune or --plan",
    },
    "multiple": {
        "metavar": "N",
        "type": int,
        "help": "pad channels to multiples of N (default: the multiple that is estimated to be fastest)",
    },
    "shape": {
        "metavar": "NAME:1x3x224x224",
        "action": "append",
        "help": "the input shapes to optimize, verify and time for, as in a:1x3,b:1x4; dimensions stay dynamic, and * "
        "in a name is a wildcard. Repeat a name to give several shapes: the first is optimized for "
        "(default: a size is assumed for each dynamic dimension)",
    },
    "min-shapes": {**_PROFILE, "help": "as for trtexec: the profile's smallest shapes, also verified and timed"},
    "opt-shapes": {**_PROFILE, "help": "as for trtexec: the profile's shapes to optimize for"},
    "max-shapes": {**_PROFILE, "help": "as for trtexec: the profile's largest shapes, also verified and timed"},
    "outputs": {**_NAMES, "help": "make these tensors the model's outputs, and drop all that they do not need"},
    "constant-weights": {
        **_NEGATABLE,
        "help": "make constants of weights that the model also lists as inputs, so that passes may change them",
    },
    "calibration-cache": {
        "metavar": "FILE",
        "help": "remove the Q/DQ nodes, and write their scales to this INT8 calibration cache (lossy)",
    },
    "fit-int8": {
        **_NEGATABLE,
        "help": "quantize a Q/DQ model anew, with its own ranges, in the form that TensorRT runs in INT8 (lossy)",
    },
    "parse": {**_NEGATABLE, "help": "also report what the installed TensorRT's ONNX parser refuses"},
    "min-dla-share": {
        "metavar": "SHARE",
        "help": "fail if a smaller share of the FLOPs is predicted to run on the DLA, as in 0.95 or 95%%",
    },
    "max-dla-subgraphs": {"metavar": "N", "type": int, "help": "fail if more DLA subgraphs than N are predicted"},
    "static": {
        **_NEGATABLE,
        "help": "fix the model's dynamic dimensions at the given shapes, which allows more rewrites",
    },
    "inputs": {
        "metavar": "FILE",
        "help": "real input data to verify and time with: an .npz file, or the JSON of Polygraphy's --save-inputs "
        "(default: random data)",
    },
    "rtol": {
        **_TOLERANCE,
        "help": "the relative tolerance of all outputs, or of one; as in Polygraphy, an element differs if it is "
        "beyond both tolerances (default: 1e-5 with --atol, and else the built-in rules)",
    },
    "atol": {
        **_TOLERANCE,
        "help": "the absolute tolerance of all outputs, or of one "
        "(default: 1e-5 with --rtol, and else the built-in rules)",
    },
    "to-fp16": {
        **_NEGATABLE,
        "help": "also convert FP32 weights and arithmetic to FP16, as a strongly typed engine needs (lossy)",
    },
    "to-bf16": {**_NEGATABLE, "help": "likewise to BF16, with the opset raised as far as that needs (lossy)"},
    "keep-fp32": {
        "metavar": "PATTERN",
        "action": "append",
        "help": "leave in FP32 the nodes whose whole name or operator matches this wildcard; repeat it for several",
    },
    "input-type": {
        "metavar": f"NAME:{'|'.join(borders.INPUT_TYPES)}",
        "action": "append",
        "help": "let an input of floats take this type",
    },
    "output-type": {
        "metavar": f"NAME:{'|'.join(borders.OUTPUT_TYPES)}",
        "action": "append",
        "help": "let an output have this type; int32 is for an output of INT64",
    },
    "input-layout": {"metavar": "NAME:nhwc", "action": "append", "help": "let an NCHW input take its channels last"},
    "bgr": {"metavar": "NAME", "action": "append", "help": "let an RGB input take its channels in BGR order"},
    "mean": {**_BY_CHANNEL, "help": "let the model subtract these from an input's channels, in RGB order"},
    "std": {**_BY_CHANNEL, "help": "let the model then divide an input's channels by these, in RGB order"},
    "save-engine": {
        "metavar": "FILE",
        "help": "also build the engine, with the installed TensorRT or --trtexec; with a GPU, "
        "compare it with the original",
    },
    "report": {"metavar": "FILE", "help": "write a report: a .json file, or for optimize also an .html file"},
    "plugins": {
        "metavar": "LIB",
        "action": "append",
        "help": "a TensorRT plugin library to load; repeat it for several",
    },
    "trtexec": {
        "metavar": "COMMAND",
        "help": "build and time through this trtexec command line, such as 'trtexec --useDLACore=0 "
        "--allowGPUFallback' (default: TensorRT's Python package)",
    },
}
_TRTEXEC_SPELLINGS = {
    "shape": "shapes",
    "min-shapes": "minShapes",
    "opt-shapes": "optShapes",
    "max-shapes": "maxShapes",
}
_LISTS = ("passes", "skip", "ignore", "errors", "outputs")
_PROFILE_KEYS = ("min_shapes", "opt_shapes", "max_shapes")
_SHAPE_KEYS = ("shapes", *_PROFILE_KEYS)
_CONVERSIONS = ("to_fp16", "to_bf16")
_ONLY_FOR_OPTIMIZE = (*_CONVERSIONS, "keep_fp32", "fit_int8", *borders.KEYS, "save_engine")
_DLA_KEYS = ("min_dla_share", "max_dla_subgraphs")


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """With "shape" come the flags of an optimization profile."""
    for name in names:
        if name != "shape":
            parser.add_argument(f"--{name}", **_OPTIONS[name])
            continue
        for ours, theirs in _TRTEXEC_SPELLINGS.items():
            parser.add_argument(f"--{ours}", f"--{theirs}", **_OPTIONS[ours])


def _split_command(text: str) -> list[str]:
    try:
        return shlex.split(text, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"cannot read the --trtexec command: {error}") from error


def _limit(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*([\w-]+)\s*=\s*([0-9]{1,12})\s*", text)):
        raise InputError(f"cannot read the DLA limit '{text}': write KEY=N, such as cbuf_banks=15")
    return match[1].replace("-", "_"), int(match[2])


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    names = (name.replace("-", "_") for name in _OPTIONS)
    flags = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    for name in flags.keys() & _LISTS:
        flags[name] = [part.strip() for listed in flags[name] for part in listed.split(",") if part.strip()]
    if "dla_limit" in flags:
        flags["dla_limits"] = dict(_limit(part) for listed in flags.pop("dla_limit") for part in listed.split(","))
    if "shape" in flags:
        flags["shapes"] = flags.pop("shape")
    for name in flags.keys() & _SHAPE_KEYS:
        flags[name] = parse_shapes(flags[name])
    for name in flags.keys() & {"rtol", "atol"}:
        flags[name] = parse_tolerances(flags[name])
    for name in flags.keys() & set(borders.KEYS):
        flags[name] = borders.read(name, flags[name])
    if "trtexec" in flags:
        flags["trtexec"] = _split_command(flags["trtexec"])
    return flags


def settings(args: argparse.Namespace, path: str) -> dict[str, Any]:
    """The settings for one model, under the names of the library's arguments. A key is present only if it is set.

    Flags win over pyproject.toml: any flag for shapes over all its shapes, and a GPU target over its demands of a DLA.
    """
    flags, project = _flags(args), project_settings(path)
    overruled: list[str] = []
    if flags.keys() & _SHAPE_KEYS:
        overruled += _SHAPE_KEYS
    if "save_engine" not in args:  # `check --fix` makes only exact changes, and keeps a model's interface
        overruled += _ONLY_FOR_OPTIMIZE
    if any(flags.get(key) for key in _CONVERSIONS):
        overruled += _CONVERSIONS
    elif not any((project | flags).get(key) for key in _CONVERSIONS):
        overruled.append("keep_fp32")
    if not is_dla((project | flags).get("target", "")):
        overruled += _DLA_KEYS
    found = merged({key: value for key, value in project.items() if key not in overruled}, flags)
    if found.keys() & _PROFILE_KEYS:
        found["shapes"] = with_profile(found.get("shapes", []), *(found.pop(key, []) for key in _PROFILE_KEYS))
    return found
