"""Time a model with TensorRT, or give the speedup of B over A."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rewriter.commands.options import add_options, settings
from rewriter.errors import InputError
from rewriter.files import is_same_file, require_apart, require_writable, write_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", nargs="?", help="an ONNX model")
    parser.add_argument("b", metavar="B", nargs="?", help="a model with the same inputs, to compare with A")
    parser.add_argument("--profile", action="store_true", help="list the engine's layers by their time")
    add_options(parser, "precision", "shape", "inputs", "report", "plugins", "trtexec")
    files = parser.add_argument_group("reading trtexec's files")
    for flag, source in (("times", "Times"), ("profile", "Profile"), ("layers", "LayerInfo")):
        files.add_argument(
            f"--read-{flag}",
            metavar="FILE",
            action="append",
            default=[],
            help=f"measure nothing, and read this file from trtexec's --export{source}; give it twice for A and B",
        )


def _check_report(report: Path, models: list[str], others: list[str]) -> None:
    from rewriter.api.destinations import data_files
    from rewriter.graph.load import load

    if report.suffix.lower() != ".json":
        raise InputError(f"bench writes its report as JSON; end the name {report} with .json")
    if any(is_same_file(report, source) for source in [*models, *others]):
        raise InputError(f"the report would overwrite the input {report}")
    require_writable(report)
    if report.exists():
        for model in models:
            require_apart(report, data_files(load(model)))


def run(args: argparse.Namespace) -> int:
    from rewriter.measure.bench import bench, from_exports
    from rewriter.report.timing import render

    models = [path for path in (args.a, args.b) if path is not None]
    exports = [*args.read_times, *args.read_profile, *args.read_layers]
    if not models and not exports:
        raise InputError("give a model to time, or trtexec's files with --read-times or --read-profile")
    options = settings(args, [*models, *exports][0])
    precision, shapes = options.get("precision"), options.get("shapes")
    if args.report:
        _check_report(Path(args.report), models, [*exports, *filter(None, [options.get("inputs")])])
    if exports:
        if args.profile and not args.read_profile:
            raise InputError("--profile needs --read-profile when the times come from trtexec's files")
        files = args.read_times, args.read_profile, args.read_layers
        result = from_exports(*files, models, precision=precision, shapes=shapes)
    else:
        result = bench(
            args.a,
            args.b,
            precision=precision,
            shapes=shapes,
            inputs=options.get("inputs"),
            profile=args.profile,
            plugins=options.get("plugins", ()),
            trtexec=options.get("trtexec"),
            progress=sys.stderr.isatty(),
        )
    report = result.to_dict()
    print(render(report))
    if args.report:
        write_text(args.report, json.dumps(report, indent=2) + "\n")
    return 1 if result.outputs_agree is False else 0
