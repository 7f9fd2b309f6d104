"""The predicted DLA placement of the benchmark models, before and after `optimize`, as a Markdown table.

python benchmarks/dla_placement.py [--no-verify] [NAME ...]
"""

from __future__ import annotations

import argparse

import models

import rewriter

_OTHERS = (
    *("unet", "ppocr-det", "resnet18", "resnet50", "resnext50", "resnet50-pruned", "resnet50-dynamo", "r2plus1d-18"),
    *("piper-decoder", "wav2vec2-front", "whisper-encoder", "basic-pitch", "dnsmos"),
)


def row(name: str, verify: bool) -> str:
    if name in models.JETSON_SET:  # their shapes are static
        result = rewriter.optimize(models.fetch(name), target="orin-dla", verify=verify)
    else:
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
    parser.add_argument("names", nargs="*", default=[*models.JETSON_SET, *models.SEGMENTATION_SET, *_OTHERS])
    parser.add_argument("--no-verify", action="store_true")
    args = parser.parse_args()
    print("| Model | FLOPs on the DLA | DLA subgraphs | Nodes on the GPU | Verification |\n|---|---|---|---|---|")
    for name in args.names:
        print(row(name, not args.no_verify), flush=True)


if __name__ == "__main__":
    main()
