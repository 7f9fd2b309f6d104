"""Set the estimated speedups beside the measured ones, and print the error that rates.toml takes from them.

    python benchmarks/estimates.py RESULT.json ...

Give the results of `speed.py time` for models that no rate was fitted to. Each is rewritten anew, without a GPU.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import variants
from chart import Results, as_table
from variants import STATIC, Cell

import rewriter


def estimate_of(model: str, target: str) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as work:
        cell = Cell(Path(work), model, STATIC)
        variants.write_source(cell)
        return rewriter.optimize(cell.source, target=target, verify=False).report.to_dict()["estimate"]


def error_of(estimated: float, measured: float) -> float:
    """The least `speedup_error` with which the measurement is not below the estimate's range."""
    return max(math.log(estimated / measured), 0) / math.sqrt(abs(math.log(estimated)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--target", default="tensorrt", help="which is also the name of the timed variant")
    args, results = parser.parse_args(), Results()
    for path in args.results:
        results.read(path)
    rows, errors = [], []
    for model in results.models(STATIC):
        estimate = estimate_of(model, args.target)
        if not estimate or not estimate["speedup"] or math.isclose(estimate["speedup"]["value"], 1, abs_tol=0.005):
            continue
        speedup, measured = estimate["speedup"], results.speedup(model, STATIC, args.target)
        rows.append([model, "{value:.2f} ({low:.2f} to {high:.2f})".format(**speedup), f"{measured:.2f}"])
        errors.append(error_of(speedup["value"], measured))
    print(as_table(["Model", "Estimated", "Measured"], rows))
    print(f"speedup_error = {math.ceil(100 * max(errors, default=0)) / 100}")


if __name__ == "__main__":
    main()
