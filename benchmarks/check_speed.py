"""Time `trt-rewriter check` against onnxslim, both as whole commands, on a model of about 100 MB.

    python benchmarks/check_speed.py [NAME]

The status is 1 if a check takes more than half of onnxslim's time.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import models

ROUNDS = 5
MOST = 0.5


def seconds(command: list[str], statuses: tuple[int, ...]) -> tuple[float, float]:
    """The elapsed time, and the processor time, which other load on the machine disturbs less."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in statuses:
        sys.exit(f"{' '.join(command)} failed: {done.stderr}")
    elapsed, after = time.perf_counter() - start, os.times()
    return elapsed, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50")
    model, scripts = models.fetch(parser.parse_args().name), Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        # Both tools run from cached bytecode, as after an ordinary install; the warm-up writes it.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        commands: dict[str, tuple[list[str], tuple[int, ...]]] = {
            f"onnxslim {version('onnxslim')}": ([f"{scripts}/onnxslim", str(model), f"{folder}/out.onnx"], (0,))
        }
        for target in ("tensorrt", "orin-dla"):
            command = [f"{scripts}/trt-rewriter", "check", str(model), "--target", target]
            commands[f"check --target {target}"] = command, (0, 1)
        rounds = [[seconds(*each) for each in commands.values()] for _ in range(ROUNDS + 1)][1:]
    medians = [[statistics.median(run[i] for run in column) for i in (0, 1)] for column in zip(*rounds, strict=True)]
    print(f"{model.name}, {model.stat().st_size / 1e6:.0f} MB; medians of {ROUNDS} interleaved runs after a warm-up")
    base, base_cpu = medians[0]
    for label, (elapsed, cpu) in zip(commands, medians, strict=True):
        print(f"{label:26}{elapsed:6.2f} s ({elapsed / base:.2f}x), processor {cpu:.2f} s ({cpu / base_cpu:.2f}x)")
    return int(max(elapsed for elapsed, _ in medians[1:]) > MOST * base)


if __name__ == "__main__":
    sys.exit(main())
