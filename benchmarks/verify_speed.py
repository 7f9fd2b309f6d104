"""Time verification on the benchmark set against an earlier release, in processor time.

    python benchmarks/verify_speed.py PYTHON_OF_THE_EARLIER_RELEASE [NAME ...]

Both releases verify the same rewrites: the earlier one writes a plan, and each replays it with and without
verification. Where the plan is empty, each verifies the model against itself. The status is 1 if the total is more
than 1.5 times the earlier release's.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import models

MOST = 1.5
_PLAN = """
import sys, rewriter
result = rewriter.optimize(sys.argv[1], verify=False)
result.plan.save(sys.argv[2])
print(len(result.report.to_dict()["rewrites"]))
"""
_TIME = """
import sys, time, onnxruntime, polygraphy.comparator, polygraphy.backend.onnxrt, rewriter
from rewriter import optimize, verify
model, plan, rewrites = sys.argv[1:]

def seconds(job):
    start = time.process_time()
    assert job()
    return time.process_time() - start

if int(rewrites):
    rewriting = seconds(lambda: optimize(model, plan=plan, verify=False))
    print(seconds(lambda: optimize(model, plan=plan)) - rewriting)
else:
    print(seconds(lambda: verify(model, model)))
"""


def answer(python: str, script: str, *arguments: object) -> str:
    """The script runs in isolated mode, so that each interpreter imports its own release."""
    command = [python, "-I", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{python} failed on {arguments[0]}: {done.stderr}")
    return done.stdout.strip()


def row(name: str, rewrites: object, before: float, now: float) -> None:
    print(f"| {name} | {rewrites} | {before:.1f} | {now:.1f} | {now / before:.2f} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", help="the Python of an environment with the earlier release")
    parser.add_argument("names", nargs="*", default=list(models.BENCHMARK_SET))
    args = parser.parse_args()
    total_before = total_now = 0.0
    print("| Model | Rewrites | Earlier (s) | Now (s) | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            model, plan = models.fetch(name), Path(folder, f"{name}.json")
            rewrites = answer(args.earlier, _PLAN, model, plan)
            before = float(answer(args.earlier, _TIME, model, plan, rewrites))
            now = float(answer(sys.executable, _TIME, model, plan, rewrites))
            total_before, total_now = total_before + before, total_now + now
            row(name, rewrites, before, now)
    row("all", "", total_before, total_now)
    return int(total_now > MOST * total_before)


if __name__ == "__main__":
    sys.exit(main())
