"""torchvision's segmentation networks and MobileNetV3, with random weights, for either of PyTorch's exporters."""

from __future__ import annotations

from pathlib import Path

import torch
import torchvision
from torch import nn


def _images(count: int = 8, side: int = 128) -> torch.Tensor:
    """Noise of which each image has its own brightness and contrast, so that pooled features vary too."""
    return torch.randn(count, 3, side, side) * (0.5 + torch.rand(count, 1, 1, 1)) + 0.5 * torch.randn(count, 3, 1, 1)


def seeded(name: str) -> nn.Module:
    """With PyTorch's initial statistics the activations vanish, and any rewrite would pass. These are measured."""
    torch.manual_seed(0)
    is_segmenter = name in torchvision.models.list_models(torchvision.models.segmentation)
    model: nn.Module = torchvision.models.get_model(name, **({"weights_backbone": None} if is_segmenter else {}))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.4, 0.8)
            nn.init.normal_(layer.bias, mean=0.5, std=0.2)
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(_images())
    return model.eval()


def export(name: str, shape: tuple[int, ...], path: Path, dynamo: bool) -> None:
    torch.onnx.export(
        seeded(name),
        (torch.randn(shape),),
        path,
        input_names=["input"],
        output_names=["output"],
        opset_version=18 if dynamo else 17,
        dynamo=dynamo,
    )
