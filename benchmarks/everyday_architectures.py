"""The networks of the everyday set that no library has as they stand, and the wrappers of those that one has."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional


def tdnn(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    reach = dilation * (kernel // 2)
    mode = "reflect" if reach else "zeros"
    conv = nn.Conv1d(inputs, outputs, kernel, padding=reach, dilation=dilation, padding_mode=mode)
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outputs))


class SeRes2Block(nn.Module):
    def __init__(self, channels: int, dilation: int, scale: int = 8) -> None:
        super().__init__()
        part = channels // scale
        self.first, self.last = tdnn(channels, channels), tdnn(channels, channels)
        self.steps = nn.ModuleList(tdnn(part, part, 3, dilation) for _ in range(scale - 1))
        self.gate = nn.Sequential(nn.Conv1d(channels, 128, 1), nn.ReLU(), nn.Conv1d(128, channels, 1), nn.Sigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(len(self.steps) + 1, 1))
        for index, step in enumerate(self.steps, 1):
            parts[index] = step(parts[index] + parts[index - 1] if index > 1 else parts[index])
        hidden = self.last(torch.cat(parts, 1))
        return x + hidden * self.gate(hidden.mean(2, keepdim=True))


class AttentivePooling(nn.Module):
    """The weighted mean and deviation over time. The weights also see the plain mean and deviation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(tdnn(3 * channels, 128), nn.Tanh(), nn.Conv1d(128, channels, 1), nn.Softmax(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean = x.mean(2, keepdim=True)
        deviation = (x - mean).pow(2).mean(2, keepdim=True).clamp(min=1e-4).sqrt()
        weights = self.attention(torch.cat([x, mean.expand_as(x), deviation.expand_as(x)], 1))
        mean = (weights * x).sum(2, keepdim=True)
        deviation = (weights * (x - mean).pow(2)).sum(2, keepdim=True).clamp(min=1e-4).sqrt()
        return torch.cat([mean, deviation], 1)


class EcapaTdnn(nn.Module):
    def __init__(self, channels: int = 512) -> None:
        super().__init__()
        joined = 3 * channels
        self.stem = tdnn(80, channels, 5)
        self.blocks = nn.ModuleList(SeRes2Block(channels, dilation) for dilation in (2, 3, 4))
        self.head = nn.Sequential(
            tdnn(joined, joined), AttentivePooling(joined), nn.BatchNorm1d(2 * joined), nn.Conv1d(2 * joined, 192, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(x)]
        for block in self.blocks:
            levels.append(block(levels[-1]))
        return self.head(torch.cat(levels[1:], 1))


class ResidualDenseBlock(nn.Module):
    def __init__(self, channels: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.grow = nn.ModuleList(nn.Conv2d(channels + step * growth, growth, 3, padding=1) for step in range(4))
        self.last = nn.Conv2d(channels + 4 * growth, channels, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [x]
        for conv in self.grow:
            parts.append(functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


def esrgan() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 3, padding=1), *(ResidualDenseBlock() for _ in range(6))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2, mode="nearest"), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


def normed_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class NormedResidual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(normed_conv(channels, channels), normed_conv(channels, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def vae_decoder() -> nn.Module:
    low = [nn.Conv2d(4, 256, 3, padding=1), NormedResidual(256), NormedResidual(256)]
    high = [nn.Conv2d(256, 128, 3, padding=1), NormedResidual(128), NormedResidual(128), normed_conv(128, 3)]
    return nn.Sequential(*low, nn.Upsample(scale_factor=2, mode="nearest"), *high)


def hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(normalize_before=False))


class Segformer(nn.Module):
    def __init__(self) -> None:
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        super().__init__()
        self.model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=19))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=x).logits


def from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def as_if_trained(model: nn.Module) -> nn.Module:
    """Make all vectors differ. The exporter joins equal ones by an Identity, which TensorRT runs as a kernel."""
    for vector in model.state_dict().values():
        if vector.ndim == 1:
            vector += 0.1 * torch.rand_like(vector)
    return model


MAKERS: dict[str, Callable[[], nn.Module]] = {
    "convnext-tiny": lambda: from_timm("convnext_tiny"),
    "ecapa-tdnn": EcapaTdnn,
    "hifigan": hifigan,
    "esrgan": esrgan,
    "vae-decoder": vae_decoder,
    "segformer-b0": Segformer,
    "mobilenet-v3": lambda: from_timm("mobilenetv3_large_100"),
}
