"""`trt-rewriter optimize`: rewrite, verify, write."""

from __future__ import annotations

import argparse
import sys

from rewriter.commands.options import add_options, settings
from rewriter.errors import NotEquivalentError, UnverifiedError
from rewriter.files import unused_name
from rewriter.report import text

_OWN_FLAGS = ("output", "plan", "save_plan", "tune", "tune_budget", "tune_cache", "bench")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX model")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the model to write; may be MODEL")
    add_options(
        parser, "target", "precision", "passes", "skip", "force", "multiple", "shape", "static", "inputs", "report"
    )
    add_options(parser, "outputs", "constant-weights", "calibration-cache", "fit-int8", "rtol", "atol")
    add_options(parser, "tensorrt-version", "dla-limit", "min-dla-share", "max-dla-subgraphs")
    parser.add_argument("--no-verify", action="store_true", help="do not check that the result is equivalent")
    add_options(parser, "to-fp16", "to-bf16", "keep-fp32")
    add_options(parser, "input-type", "output-type", "input-layout", "bgr", "mean", "std", "save-engine")
    parser.add_argument("--save-plan", metavar="FILE", help="record the chosen rewrites in a plan, for --plan")
    parser.add_argument(
        "--plan",
        metavar="FILE",
        help="replay a plan's rewrites, also on a retrained model; its settings and passes win over flags",
    )
    parser.add_argument("--bench", action="store_true", help="time the model before and after with TensorRT")
    parser.add_argument("--tune", action="store_true", help="choose rewrites by timing them on this GPU")
    parser.add_argument(
        "--tune-budget",
        metavar="SECONDS",
        type=float,
        default=180,
        help="how long --tune may build and time; a further run goes on with what is left (default: 180)",
    )
    parser.add_argument(
        "--tune-cache",
        metavar="FILE",
        help="where --tune keeps its timings (default: the user's cache folder); without --tune, use them in place "
        "of estimates",
    )
    add_options(parser, "plugins", "trtexec")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show each rewrite, and why each other one was left"
    )


def run(args: argparse.Namespace) -> int:
    from rewriter.api.optimize import optimized
    from rewriter.api.settings import Settings

    options = settings(args, args.model)
    options |= {name: getattr(args, name) for name in _OWN_FLAGS}
    options |= {
        "verify": not args.no_verify,
        "reproducer": unused_name(f"{args.output}.reproducer"),
        "progress": sys.stderr.isatty(),
    }
    try:
        result, failure = optimized(args.model, Settings.of(options))
    except (NotEquivalentError, UnverifiedError) as error:
        raise type(error)(f"{error}. Nothing was written to {args.output}") from error
    print(text.render(result.report.to_dict(), args.verbose))
    if failure:
        raise failure
    return 1 if any(finding.severity == "error" for finding in result.report.findings) else 0
