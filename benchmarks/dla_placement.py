"""The predicted DLA placement of the benchmark models, before and after `optimize`, as a Markdown table.

python benchmarks/dla_placement.py [--no-verify] [NAME ...]
"""

from __future__ import annotations

import argparse

import models

import rewriter


def row(name: str, verify: bool) -> str:
    shapes = models.shapes(name, batch=1)
    result = rewriter.optimize(models.fetch(name), target="orin-dla", shapes=shapes, static=True, verify=verify)
    report = result.report.to_dict()
    dla = report["dla"]
    cells = [
        name,
        " → ".join(f"{share:.2%}" for share in dla["flops_share"]),
        *(" → ".join(map(str, dla[key])) for key in ("subgraphs", "fallbacks")),
        report["verification"]["outcome"] if verify else "not run",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*models.BENCHMARK_SET, "resnet50-dynamo", "unet"])
    parser.add_argument("--no-verify", action="store_true")
    args = parser.parse_args()
    print("| Model | FLOPs on the DLA | DLA subgraphs | Nodes on the GPU | Verification |\n|---|---|---|---|---|")
    for name in args.names:
        print(row(name, not args.no_verify), flush=True)


if __name__ == "__main__":
    main()
