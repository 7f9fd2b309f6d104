"""The networks that the classic set adds: common shapes of audio, signal and image models, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class CausalBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.past = 2 * dilation
        self.a = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.b = nn.Conv1d(channels, channels, 3, dilation=dilation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = functional.relu(self.a(functional.pad(x, (self.past, 0))))
        return functional.relu(x + self.b(functional.pad(hidden, (self.past, 0))))


def tcn() -> nn.Module:
    blocks = [CausalBlock(64, 2**level) for level in range(8)]
    return nn.Sequential(nn.Conv1d(2, 64, 7, padding=3), *blocks, nn.Conv1d(64, 5, 1))


def signal_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((1, 16, 32, 64, 128, 128)):
        layers += [nn.Conv1d(inputs, outputs, 9, padding=4), nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10))


class QuartzBlock(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.a = nn.Sequential(*(self._separable(channels, kernel) for _ in range(3)))
        self.b = nn.Conv1d(channels, channels, 1)

    @staticmethod
    def _separable(channels: int, kernel: int) -> nn.Module:
        depthwise = nn.Conv1d(channels, channels, kernel, padding=kernel // 2, groups=channels)
        return nn.Sequential(depthwise, nn.Conv1d(channels, channels, 1), nn.ReLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.a(x) + self.b(x))


def quartznet() -> nn.Module:
    blocks = [QuartzBlock(256, kernel) for kernel in (33, 39, 51, 63, 75)]
    return nn.Sequential(nn.Conv1d(64, 256, 33, stride=2, padding=16), *blocks, nn.Conv1d(256, 29, 1))


class ConformerConv(nn.Module):
    """The convolution module of a Conformer block, on channels-last data."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.n = nn.LayerNorm(channels)
        self.a = nn.Conv1d(channels, 2 * channels, 1)
        self.d = nn.Conv1d(channels, channels, 31, padding=15, groups=channels)
        self.b = nn.Conv1d(channels, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gated = functional.glu(self.a(self.n(x).transpose(1, 2)), 1)
        return x + self.b(functional.silu(self.d(gated))).transpose(1, 2)


def conformer_conv() -> nn.Module:
    return nn.Sequential(*(ConformerConv(256) for _ in range(3)))


def upsampler() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2, mode="nearest"), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))


def shufflenet_v2() -> nn.Module:
    import torchvision

    return torchvision.models.shufflenet_v2_x1_0()


MAKERS: dict[str, Callable[[], nn.Module]] = {
    "tcn": tcn,
    "signal-cnn": signal_cnn,
    "quartznet": quartznet,
    "conformer-conv": conformer_conv,
    "upsampler": upsampler,
    "shufflenet-v2": shufflenet_v2,
}
