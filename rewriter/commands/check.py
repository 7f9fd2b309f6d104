"""`trt-rewriter check`: list what could be improved. The pre-commit hooks run it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

from rewriter.commands.options import add_options, settings
from rewriter.commands.process import complain, explained
from rewriter.errors import InputError
from rewriter.report.findings import FORMAT, VERSION, Findings
from rewriter.report.findings_text import annotation, as_annotations, as_text
from rewriter.report.records import Finding


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="an ONNX model")
    add_options(parser, "target", "precision", "tensorrt-version", "dla-limit", "passes", "skip", "multiple")
    add_options(parser, "shape", "static", "outputs", "min-dla-share", "max-dla-subgraphs")
    add_options(
        parser,
        "constant-weights",
        "calibration-cache",
        "fit-int8",
        "parse",
        "ignore",
        "errors",
        "inputs",
        "rtol",
        "atol",
    )
    parser.add_argument(
        "--trtexec-log", metavar="FILE", help="explain the GPU fallbacks in the log of a real DLA build"
    )
    parser.add_argument(
        "--fix",
        action="store_true",
        help="rewrite a model in place, verified, if that fixes an error; the status is then 1",
    )
    parser.add_argument(
        "--format",
        choices=("text", "json", "github"),
        default="text",
        help="how to print the findings; github gives workflow annotations (default: text)",
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="show every finding, its source, and where each node is predicted to run",
    )


def _examine(path: str, options: Mapping[str, Any]) -> Findings:
    from rewriter.api.check import checked, matching_codes
    from rewriter.api.settings import Settings
    from rewriter.graph.load import LfsPointerError

    chosen = Settings.of(options)
    try:
        return checked(path, chosen)
    except LfsPointerError:
        severity = "error" if "lfs-pointer" in matching_codes(chosen.errors) else "note"
        note = Finding("lfs-pointer", severity, "", "skipped: a Git LFS pointer, not the model", "git lfs pull")
        found = [] if note.code in matching_codes(chosen.ignore) else [note]
        return Findings(path, chosen.target, chosen.precision or "fp16", found)


def _show_failure(path: str, message: str, style: str) -> dict[str, Any]:
    message = message if message.startswith(f"{path}: ") else f"{path}: {message}"
    complain(message)
    if style == "github":
        print(annotation("error", path, "not-checked", message))
    return {"model": path, "error": message, "passed": False}


def _show(result: Findings, args: argparse.Namespace) -> None:
    if args.format == "text":
        print(as_text(result.to_dict(), args.verbose), flush=True)
    elif args.format == "github" and (text := as_annotations(result.to_dict())):
        print(text, flush=True)


def run(args: argparse.Namespace) -> int:
    from rewriter.api.check import FIXED

    paths = list(dict.fromkeys(args.models))
    if args.trtexec_log is not None and (len(paths) > 1 or args.fix):
        raise InputError("--trtexec-log belongs to one model as it was built: give one MODEL, and no --fix")
    own = {"trtexec_log": args.trtexec_log, "fix": args.fix, "progress": sys.stderr.isatty()}
    chosen = {path: settings(args, path) | own for path in paths}
    status, records = 0, []
    for path, options in chosen.items():
        try:
            result = _examine(path, options)
        except Exception as error:  # one bad file must not hide the others' findings
            if args.traceback:
                raise
            severity, message = explained(error)
            records.append(_show_failure(path, message, args.format))
            status = max(status, severity)
            continue
        records.append(result.to_dict())
        if not result.passed or any(finding.code == FIXED for finding in result.findings):
            status = max(status, 1)
        _show(result, args)
    if args.format == "json":
        print(json.dumps({"format": FORMAT, "version": VERSION, "models": records}, indent=1))
    return status
