"""Time `trt-rewriter check` against onnxslim, both as whole commands, on a model of about 100 MB.

    python benchmarks/check_speed.py [NAME]

The status is 1 if a check takes more than half of onnxslim's time.
"""

from __future__ import annotations

import argparse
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


def seconds(command: list[str], statuses: tuple[int, ...]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in statuses:
        sys.exit(f"{' '.join(command)} failed: {done.stderr}")
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50")
    model, scripts = models.fetch(parser.parse_args().name), Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            f"onnxslim {version('onnxslim')}": ([f"{scripts}/onnxslim", str(model), f"{folder}/out.onnx"], (0,))
        }
        for target in ("tensorrt", "orin-dla"):
            command = [f"{scripts}/trt-rewriter", "check", str(model), "--target", target]
            commands[f"check --target {target}"] = command, (0, 1)
        rounds = [[seconds(*each) for each in commands.values()] for _ in range(ROUNDS + 1)][1:]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{model.name}, {model.stat().st_size / 1e6:.0f} MB; medians of {ROUNDS} interleaved runs after a warm-up")
    for label, median in zip(commands, medians, strict=True):
        print(f"{label:26}{median:6.2f} s  {median / medians[0]:.2f}x")
    return int(max(medians[1:]) > MOST * medians[0])


if __name__ == "__main__":
    sys.exit(main())
