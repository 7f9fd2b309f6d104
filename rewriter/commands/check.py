"""`trt-rewriter check`: list what could be improved. The pre-commit hooks run it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rewriter.commands.options import add_options, settings
from rewriter.errors import InputError, RewriterError, brief
from rewriter.report.findings import FORMAT, VERSION, Findings
from rewriter.report.findings_text import annotation, as_annotations, as_text
from rewriter.report.records import Finding
from rewriter.report.terminal import plain


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+")
    add_options(parser, "target", "precision", "tensorrt-version", "dla-limit", "passes", "skip", "multiple")
    add_options(parser, "shape", "static", "ignore", "errors", "inputs")
    parser.add_argument("--trtexec-log", metavar="FILE", help="explain the fallbacks in the log of a real DLA build")
    parser.add_argument("--fix", action="store_true", help="rewrite the models in place, verified; status 1 if any was")
    parser.add_argument("--format", choices=("text", "json", "github"), default="text", help="default: text")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every finding, its source and every node")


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
        return Findings(path, chosen.target, chosen.precision, found)


def _fix(path: str, options: Mapping[str, Any]) -> Findings:
    """Rewrite a model in place, and say what is left."""
    from rewriter.api.check import without_ignored
    from rewriter.api.optimize import optimized
    from rewriter.api.settings import Settings

    result = optimized(path, without_ignored(Settings.of(options)))[0]
    result.save(path)
    left = _examine(path, options)
    applied = dict.fromkeys(remark.pass_name for remark in result.report.remarks if remark.kind == "applied")
    done = Finding("fixed", "note", "", f"rewritten in place and verified: {', '.join(applied) or 'static'}")
    return replace(left, findings=[done, *left.findings])


def _show_failure(path: str, error: Exception, style: str) -> dict[str, Any]:
    message = str(error) if isinstance(error, RewriterError) else f"{type(error).__name__}: {brief(error)}"
    message = message if message.startswith(f"{path}: ") else f"{path}: {message}"
    print(f"trt-rewriter: error: {plain(message)}", file=sys.stderr)
    if style == "github":
        print(annotation("error", path, "not-checked", message))
    return {"model": path, "error": message, "passed": False}


def run(args: argparse.Namespace) -> int:
    paths = list(dict.fromkeys(args.models))
    if args.trtexec_log is not None and (len(paths) > 1 or args.fix):
        raise InputError("--trtexec-log belongs to one model as it was built: give one MODEL, and no --fix")
    chosen = {path: {**settings(args, path), "trtexec_log": args.trtexec_log} for path in paths}
    status, records = 0, []
    for path, options in chosen.items():
        try:
            result = _examine(path, options)
            if args.fix and any(finding.fixable and finding.severity == "error" for finding in result.findings):
                result, status = _fix(path, options), max(status, 1)
        except Exception as error:  # one bad file must not hide the others' findings
            if args.traceback:
                raise
            records.append(_show_failure(path, error, args.format))
            status = max(status, error.status if isinstance(error, RewriterError) else 2)
            continue
        records.append(result.to_dict())
        status = max(status, int(not result.passed))
        if args.format != "json" and (
            text := as_annotations(result) if args.format == "github" else as_text(result, args.verbose)
        ):
            print(text, flush=True)
    if args.format == "json":
        print(json.dumps({"format": FORMAT, "version": VERSION, "models": records}, indent=1))
    return status
