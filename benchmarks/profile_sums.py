"""Sum the layers of `speed.py time --profile` by kind, for the models whose speed changed.

python benchmarks/profile_sums.py RESULT.json ... [--variant NAME]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from chart import Results, as_table
from variants import ORIGINAL

OTHER = "Other"
KINDS = {
    "Convolutions": ("CaskConvolution", "CaskGemmConvolution", "CaskDeconvolutionV2"),
    "Copies": ("Reformat", "Shuffle", "Slice", "Padding"),
    "Fused by Myelin": ("Myelin",),
}


def _kind(layer: dict[str, Any]) -> str:
    return next((kind for kind, types in KINDS.items() if layer["type"] in types), OTHER)


def _sum(layers: list[dict[str, Any]], kind: str) -> str:
    times = [layer["us"] for layer in layers if _kind(layer) == kind]
    return f"{sum(times):.0f} ({len(times)})" if times else "0"


def table(results: Results, variant: str) -> str:
    kinds = [*KINDS, OTHER]
    rows = []
    for (model, column), found in results.timed.items():
        before, after = found[ORIGINAL].get("layers"), found.get(variant, {}).get("layers")
        if before and after and round(results.speedup(model, column, variant), 2) != 1:
            rows.append([model, *(f"{_sum(before, kind)} → {_sum(after, kind)}" for kind in kinds)])
    return as_table(["Model", *kinds], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--variant", default="tensorrt")
    args, results = parser.parse_args(), Results()
    for path in args.results:
        results.read(path)
    print(table(results, args.variant))


if __name__ == "__main__":
    main()
