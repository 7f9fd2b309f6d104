"""`trt-rewriter optimize`: rewrite, verify, write."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rewriter.commands.options import add_options, settings
from rewriter.errors import InputError, NotEquivalentError, UnverifiedError
from rewriter.files import require_writable
from rewriter.report import text
from rewriter.report.report import require_report_path
from rewriter.report.terminal import plain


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
    from rewriter.api.optimize import optimized
    from rewriter.api.settings import Settings

    options = settings(args, args.model)
    options |= {name: getattr(args, name) for name in ("to_fp16", "plan", "tune", "tune_budget", "tune_cache", "bench")}
    options |= {
        "verify": not args.no_verify,
        "reproducer": f"{args.output}.reproducer",
        "progress": sys.stderr.isatty(),
    }
    try:
        result, failure = optimized(args.model, Settings.of(options))
    except (NotEquivalentError, UnverifiedError) as error:
        raise type(error)(f"{error}. Nothing was written to {args.output}") from error
    result.save(args.output)
    if args.save_plan:
        result.plan.save(args.save_plan)
    if args.report:
        result.report.save(args.report)
    print(text.render(result.report.to_dict(), args.verbose))
    print(plain(f"wrote {args.output}"))
    if failure:
        raise failure
    return 0
