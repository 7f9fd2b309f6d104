"""An export pipeline: python examples/export_from_pytorch.py OUT.onnx PLAN.json [CHECKPOINT]

The first run chooses the rewrites and records them in PLAN.json. Later runs, with retrained weights, replay that plan.
To choose by measurement, make the plan on a GPU with `trt-rewriter optimize --tune --save-plan`.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import rewriter

SHAPE = (8, 80, 1000)  # batch, mel bins, frames: the size to optimize and verify for


def network() -> nn.Module:
    """A pruned keyword spotter."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((80, 90), (90, 179), (179, 179)):
        layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(179, 32, 1))


def export(module: nn.Module, output: Path, plan: Path) -> rewriter.Result:
    """Raises a RewriterError, and writes nothing, unless the rewritten model is equivalent to the exported one."""
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "exported.onnx")
        torch.onnx.export(
            module.eval(),
            (torch.randn(SHAPE),),
            exported,
            input_names=["features"],
            output_names=["scores"],
            dynamic_shapes=({0: "batch", 2: "frames"},),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
        result = rewriter.optimize(exported, shapes={"features": SHAPE}, plan=plan if plan.exists() else None)
        result.save(output)
    if not plan.exists():
        result.plan.save(plan)
    return result


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    trained = network()
    if len(sys.argv) == 4:
        trained.load_state_dict(torch.load(sys.argv[3], weights_only=True))
    print(export(trained, Path(sys.argv[1]), Path(sys.argv[2])).report)
