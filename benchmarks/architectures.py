"""The benchmark models that are exported from PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import classic_architectures
import everyday_architectures
import torch
from everyday_architectures import as_if_trained, from_timm
from torch import nn

_DYNAMIC_SIZES = {
    "wav2vec2-front": {1: "samples"},
    "conformer-conv": {1: "frames"},
    "hifigan": {1: "frames"},
    **{name: {2: "length"} for name in ("tcn", "signal-cnn", "quartznet", "ecapa-tdnn")},
    **{name: {2: "height", 3: "width"} for name in ("detr", "upsampler", "esrgan", "vae-decoder", "segformer-b0")},
}
_OUTPUTS = {"detr": ["logits", "boxes"]}


class Wav2Vec2Front(nn.Module):
    """All of wav2vec2 that comes before its transformer layers."""

    def __init__(self) -> None:
        from transformers import Wav2Vec2Model

        super().__init__()
        model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h")
        self.extractor, self.projection = model.feature_extractor, model.feature_projection
        self.position, self.norm = model.encoder.pos_conv_embed, model.encoder.layer_norm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.projection(self.extractor(x).transpose(1, 2))[0]
        return self.norm(hidden + self.position(hidden))


class WhisperEncoder(nn.Module):
    def __init__(self) -> None:
        from transformers import WhisperModel

        super().__init__()
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x).last_hidden_state


class Detr(nn.Module):
    """DETR in its default configuration, with random weights."""

    def __init__(self) -> None:
        from transformers import DetrConfig, DetrForObjectDetection

        super().__init__()
        self.model = DetrForObjectDetection(DetrConfig())

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.model(pixel_values=x)
        return found.logits, found.pred_boxes


class UNet(nn.Module):
    """A U-Net whose upsamplers are padded transposed convolutions."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths[:-1]), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 4, 2, 1) for c in widths[-2::-1])
        self.merge = nn.ModuleList(self._block(2 * c, c) for c in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def _pruned_resnet50() -> nn.Module:
    import torchvision

    model = torchvision.models.resnet50()
    for stage, width in zip((model.layer1, model.layer2, model.layer3, model.layer4), (45, 90, 179, 358), strict=True):
        for block in stage:
            block.conv1 = nn.Conv2d(block.conv1.in_channels, width, 1, bias=False)
            block.conv2 = nn.Conv2d(width, width, 3, block.conv2.stride, 1, bias=False)
            block.conv3 = nn.Conv2d(width, block.conv3.out_channels, 1, bias=False)
            block.bn1, block.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
    return model


def _trained_resnet18() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def _r2plus1d() -> nn.Module:
    import torchvision

    return torchvision.models.video.r2plus1d_18()


def _seeded(name: str) -> nn.Module:
    """A stock architecture with random weights and statistics that keep its activations in FP16's range."""
    torch.manual_seed(0)
    if name in everyday_architectures.MAKERS:
        return as_if_trained(everyday_architectures.MAKERS[name]())
    makers = {"resnet50-pruned": _pruned_resnet50, "r2plus1d-18": _r2plus1d, "unet": UNet, "detr": Detr}
    makers |= classic_architectures.MAKERS
    model = makers[name]() if name in makers else from_timm({"resnext50": "resnext50_32x4d"}.get(name, name))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.uniform_(layer.weight, 0.6, 1.0)
            nn.init.uniform_(layer.running_var, 0.8, 1.2)
            nn.init.normal_(layer.bias, std=0.1)
            nn.init.normal_(layer.running_mean, std=0.1)
        elif isinstance(layer, nn.LayerNorm):  # the exporter would merge equal parameters
            nn.init.uniform_(layer.weight, 0.6, 1.0)
            nn.init.normal_(layer.bias, std=0.1)
    return model


def export(name: str, shape: tuple[int, ...], path: Path, dynamo: bool, static: bool = False) -> None:
    """Export at `shape` if `static`; else with a dynamic batch, and with the sizes in `_DYNAMIC_SIZES` dynamic too."""
    pretrained = {
        "wav2vec2-front": Wav2Vec2Front,
        "whisper-encoder": WhisperEncoder,
        "resnet18-trained": _trained_resnet18,
    }
    model: nn.Module = pretrained[name]() if name in pretrained else _seeded(name)
    model.eval()
    axes = {0: "batch", **_DYNAMIC_SIZES.get(name, {})}
    outputs = _OUTPUTS.get(name, ["output"])
    options: dict[str, Any]
    if static:
        batch, options = shape[0], {"opset_version": 17}
    elif dynamo:
        batch, options = 2, {"dynamic_shapes": (axes,), "opset_version": 18}
    else:
        batch = 1
        options = {"dynamic_axes": {"input": axes, **{output: {0: "batch"} for output in outputs}}, "opset_version": 17}
    example = torch.randn(batch, *shape[1:])
    with torch.no_grad():
        torch.onnx.export(
            model, (example,), str(path), input_names=["input"], output_names=outputs, dynamo=dynamo, **options
        )
