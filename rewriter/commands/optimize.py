"""`trt-rewriter optimize`: rewrite, verify, write."""

from __future__ import annotations

import argparse
import inspect
import sys
from pathlib import Path

from rewriter.commands.options import add_options, settings
from rewriter.errors import InputError, MeasureError, NotEquivalentError, UnverifiedError
from rewriter.files import require_writable
from rewriter.report import text
from rewriter.report.records import require_report_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the model to write; may be MODEL")
    add_options(
        parser, "target", "precision", "passes", "skip", "force", "multiple", "shape", "static", "inputs", "report"
    )
    add_options(parser, "tensorrt-version", "dla-limit")
    parser.add_argument("--no-verify", action="store_true", help="do not check that the result is equivalent")
    parser.add_argument(
        "--to-fp16", action="store_true", help="also convert FP32 weights and arithmetic to FP16 (lossy)"
    )
    parser.add_argument("--save-plan", metavar="FILE", help="record this run's choices")
    parser.add_argument("--plan", metavar="FILE", help="replay recorded choices, with their target and precision")
    parser.add_argument("--bench", action="store_true", help="time both models with TensorRT")
    parser.add_argument("--tune", action="store_true", help="choose rewrites by timing them on this GPU")
    parser.add_argument("--tune-budget", metavar="SECONDS", type=float, default=180, help="default: 180")
    parser.add_argument(
        "--tune-cache", metavar="FILE", help="where timings are kept (default: the user's cache folder)"
    )
    add_options(parser, "plugins", "trtexec")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every remark")


def _check_paths(args: argparse.Namespace) -> None:
    """Refuse, before any work, what could not be written or would overwrite another file of this run."""
    written = {"-o": args.output, "--report": args.report, "--save-plan": args.save_plan}
    read = {"MODEL": args.model, "--inputs": args.inputs, "--plan": args.plan}
    for flag, path in written.items():
        if path is not None:
            (require_report_path if flag == "--report" else require_writable)(path)
            for other, taken in (read | written).items():
                allowed = other == flag or (flag, other) in (("-o", "MODEL"), ("--save-plan", "--plan"))
                if not allowed and taken is not None and Path(taken).resolve() == Path(path).resolve():
                    raise InputError(f"{flag} and {other} both name {path}")


def run(args: argparse.Namespace) -> int:
    _check_paths(args)
    from rewriter import pipeline
    from rewriter.graph.load import load, reload
    from rewriter.measure.network import parse_summary

    accepted = inspect.signature(pipeline.optimize).parameters
    options = {key: value for key, value in settings(args, args.model).items() if key in accepted}
    options |= {name: getattr(args, name) for name in ("to_fp16", "plan", "tune", "tune_budget", "tune_cache")}
    options |= {
        "verify": not args.no_verify,
        "reproducer": f"{args.output}.reproducer",
        "progress": sys.stderr.isatty(),
    }
    model = load(args.model)
    try:
        result = pipeline.optimize(model, **options)
    except (NotEquivalentError, UnverifiedError) as error:
        raise type(error)(f"{error}. Nothing was written to {args.output}") from error
    failure = None
    if args.bench:
        try:
            pipeline.add_benchmark(result, reload(model), options)
        except MeasureError as error:
            failure = error
    in_place = Path(args.model).resolve() == Path(args.output).resolve()
    parsed = parse_summary([Path(args.model)]) if in_place and not args.no_verify else None
    result.save(args.output)
    if not args.no_verify:
        paths = [Path(args.output)] if in_place else [Path(args.model), Path(args.output)]
        if both := (parsed or []) + (parse_summary(paths) or []):
            columns = {"parses": [s.parses for s in both], "reshapes": [s.reshapes for s in both]}
            result.report._sections["parser"] = {"engine": both[0].engine, **columns, "errors": [s.error for s in both]}
            if both[-1].error:
                result.report._notes.append(f"{both[0].engine} cannot parse the result: {both[-1].error}")
    if args.save_plan:
        result.plan.save(args.save_plan)
    if args.report:
        result.report.save(args.report)
    print(text.render(result.report.to_dict(), args.verbose))
    print(text.plain(f"wrote {args.output}"))
    if failure:
        raise failure
    return 0
