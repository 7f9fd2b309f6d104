"""Detectors and an upscaler of the kinds that people run on a DLA, with random weights, exported by PyTorch.

    python benchmarks/jetson_models.py FOLDER [NAME ...]

The layers follow the published architectures, and the heads use the operators that their usual exports have.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

CLASSES, BINS, STRIDES, SIDE = 80, 16, (8, 16, 32), 640
Stage = Callable[[int, int], nn.Module]  # from the numbers of input and output channels


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    """A convolution, with its batch normalization already folded in, and SiLU."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups), nn.SiLU())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def bottleneck(width: int, shortcut: bool, first_kernel: int = 3, narrowing: int = 1) -> nn.Module:
    layers = unit(width, width // narrowing, first_kernel), unit(width // narrowing, width, 3)
    return Residual(*layers) if shortcut else nn.Sequential(*layers)


class TwoPaths(nn.Module):
    """C3: half of the channels go through bottlenecks, and half go around them."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = False, kernel: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.deep = nn.Sequential(unit(inputs, half), *(bottleneck(half, shortcut, kernel) for _ in range(depth)))
        self.around, self.merge = unit(inputs, half), unit(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.deep(x), self.around(x)], 1))


class Cascade(nn.Module):
    """C2f and C3k2: a split in two, and a chain of blocks whose results are all kept."""

    def __init__(self, inputs: int, outputs: int, width: int, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.width, self.enter, self.blocks = width, unit(inputs, 2 * width), nn.ModuleList(blocks)
        self.merge = unit((2 + len(blocks)) * width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept = list(self.enter(x).split(self.width, 1))
        for block in self.blocks:
            kept.append(block(kept[-1]))
        return self.merge(torch.cat(kept, 1))


def c2f(inputs: int, outputs: int, depth: int = 1, shortcut: bool = False) -> nn.Module:
    return Cascade(inputs, outputs, outputs // 2, [bottleneck(outputs // 2, shortcut) for _ in range(depth)])


def c3k2(inputs: int, outputs: int, nested: bool = False, narrowing: int = 2) -> nn.Module:
    width = outputs // narrowing
    block = TwoPaths(width, width, 2, True, 3) if nested else bottleneck(width, True, narrowing=2)
    return Cascade(inputs, outputs, width, [block])


class PoolPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.pool, self.merge = unit(width, width // 2), nn.MaxPool2d(5, 1, 2), unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        kept = [self.enter(x)]
        for _ in range(3):
            kept.append(self.pool(kept[-1]))
        return self.merge(torch.cat(kept, 1))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.project = nn.Conv2d(width, 2 * width, 1), nn.Conv2d(width, width, 1)
        self.position = nn.Conv2d(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        queries, keys, values = self.qkv(x).view(batch, channels // 64, 128, height * width).split([32, 32, 64], 2)
        weights = (queries.transpose(-2, -1) @ keys * 32**-0.5).softmax(-1)
        mixed = (values @ weights.transpose(-2, -1)).view(batch, channels, height, width)
        return self.project(mixed + self.position(values.reshape(batch, channels, height, width)))


class HalfAttended(nn.Module):
    """C2PSA: half of the channels go through attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.half_width = half = width // 2
        self.enter, self.merge = unit(width, width), unit(width, width)
        self.block = nn.Sequential(Residual(Attention(half)), Residual(unit(half, width), nn.Conv2d(width, half, 1)))

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.enter(x).split(self.half_width, 1)
        return self.merge(torch.cat([kept, self.block(attended)], 1))


def cells(side: int) -> Tensor:
    """The x and the y of each cell of a square grid, as (2, side, side)."""
    return torch.stack(torch.meshgrid(torch.arange(side), torch.arange(side), indexing="xy")).float()


class DistributionHead(nn.Module):
    """Each side of a box is the mean of a distribution over bins. The result is (N, 4 + classes, positions)."""

    def __init__(self, widths: Sequence[int], separable: bool) -> None:
        super().__init__()

        def wide(inputs: int) -> nn.Module:
            if separable:
                return nn.Sequential(unit(inputs, inputs, 3, groups=inputs), unit(inputs, CLASSES))
            return unit(inputs, CLASSES, 3)

        self.boxes = nn.ModuleList(
            nn.Sequential(unit(width, 64, 3), unit(64, 64, 3), nn.Conv2d(64, 4 * BINS, 1)) for width in widths
        )
        self.classes = nn.ModuleList(
            nn.Sequential(wide(width), wide(CLASSES), nn.Conv2d(CLASSES, CLASSES, 1)) for width in widths
        )
        self.ramp = torch.arange(BINS).float().view(1, BINS, 1, 1)
        self.centres = torch.cat([cells(SIDE // stride).flatten(1) + 0.5 for stride in STRIDES], 1)[None]
        self.strides = torch.cat([torch.full((1, (SIDE // stride) ** 2), float(stride)) for stride in STRIDES], 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        batch = levels[0].shape[0]
        maps = [torch.cat([box(x), kind(x)], 1) for x, box, kind in zip(levels, self.boxes, self.classes, strict=True)]
        flat = torch.cat([each.view(batch, 4 * BINS + CLASSES, -1) for each in maps], 2)
        bins, scores = flat.split([4 * BINS, CLASSES], 1)
        odds = bins.view(batch, 4, BINS, flat.shape[2]).transpose(2, 1).softmax(1)
        before, after = nn.functional.conv2d(odds, self.ramp).view(batch, 4, flat.shape[2]).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, scores.sigmoid()], 1)


class AnchorHead(nn.Module):
    """Three anchors to a cell. The result is (N, anchors x positions, 5 + classes)."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, 3 * (5 + CLASSES), 1) for width in widths)
        self.grids, self.anchors = [], []
        for stride in STRIDES:
            shape = 1, 3, SIDE // stride, SIDE // stride, 2
            self.grids.append((cells(SIDE // stride).permute(1, 2, 0) - 0.5).expand(shape).contiguous())
            self.anchors.append((stride * (1 + 4 * torch.rand(1, 3, 1, 1, 2))).expand(shape).contiguous())

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        rows = []
        for x, layer, stride, grid, anchors in zip(levels, self.layers, STRIDES, self.grids, self.anchors, strict=True):
            batch, _, height, width = x.shape
            last = layer(x).view(batch, 3, 5 + CLASSES, height, width).permute(0, 1, 3, 4, 2)
            centre, size, scores = last.sigmoid().split([2, 2, 1 + CLASSES], 4)
            decoded = torch.cat([(centre * 2 + grid) * stride, (size * 2) ** 2 * anchors, scores], 4)
            rows.append(decoded.view(batch, 3 * height * width, 5 + CLASSES))
        return torch.cat(rows, 1)


class Detector(nn.Module):
    """Three stages, a path from the coarsest up to the finest and one back down, and a head on the three levels."""

    def __init__(self, stages: Sequence[nn.Module], fine: int, mixers: Sequence[Stage], head: nn.Module) -> None:
        super().__init__()
        self.stages, self.head, middle, coarse = nn.ModuleList(stages), head, 2 * fine, 4 * fine
        if isinstance(head, AnchorHead):
            self.narrow, (top, centre) = nn.ModuleList([unit(coarse, middle), unit(middle, fine)]), (middle, fine)
        else:
            self.narrow, (top, centre) = nn.ModuleList([nn.Identity(), nn.Identity()]), (coarse, middle)
        widths = (top + middle, middle), (centre + fine, fine), (fine + centre, middle), (middle + top, coarse)
        self.mix = nn.ModuleList(mixer(*pair) for mixer, pair in zip(mixers, widths, strict=True))
        self.up, self.down = nn.Upsample(scale_factor=2), nn.ModuleList(unit(n, n, 3, 2) for n in (fine, middle))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.stages[0](x)
        middle = self.stages[1](fine)
        coarse = self.narrow[0](self.stages[2](middle))
        middle = self.narrow[1](self.mix[0](torch.cat([self.up(coarse), middle], 1)))
        fine = self.mix[1](torch.cat([self.up(middle), fine], 1))
        middle = self.mix[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.mix[3](torch.cat([self.down[1](middle), coarse], 1))
        return self.head([fine, middle, coarse])


class Focus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def yolov5s(focus: bool = False) -> nn.Module:
    def stage(width: int, depth: int) -> nn.Module:
        return nn.Sequential(unit(width // 2, width, 3, 2), TwoPaths(width, width, depth, True))

    stem = nn.Sequential(Focus(), unit(12, 32, 3)) if focus else unit(3, 32, 6, 2)
    first, last = nn.Sequential(stem, stage(64, 1), stage(128, 2)), nn.Sequential(stage(512, 1), PoolPyramid(512))
    return Detector([first, stage(256, 3), last], 128, [TwoPaths] * 4, AnchorHead([128, 256, 512]))


def yolov8n() -> nn.Module:
    def stage(width: int, depth: int) -> nn.Module:
        return nn.Sequential(unit(width // 2, width, 3, 2), c2f(width, width, depth, True))

    first = nn.Sequential(unit(3, 16, 3, 2), stage(32, 1), stage(64, 2))
    last = nn.Sequential(stage(256, 1), PoolPyramid(256))
    return Detector([first, stage(128, 2), last], 64, [c2f] * 4, DistributionHead([64, 128, 256], False))


def yolo11n() -> nn.Module:
    stem = nn.Sequential(unit(3, 16, 3, 2), unit(16, 32, 3, 2), c3k2(32, 64, narrowing=4))
    stages = [
        nn.Sequential(stem, unit(64, 64, 3, 2), c3k2(64, 128, narrowing=4)),
        nn.Sequential(unit(128, 128, 3, 2), c3k2(128, 128, True)),
        nn.Sequential(unit(128, 256, 3, 2), c3k2(256, 256, True), PoolPyramid(256), HalfAttended(256)),
    ]
    mixers = [c3k2, lambda _, outputs: c3k2(256, outputs), c3k2, partial(c3k2, nested=True)]
    return Detector(stages, 64, mixers, DistributionHead([64, 128, 256], True))


class DenseBlock(nn.Module):
    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width + i * growth, growth, 3, padding=1) for i in range(4))
        self.merge = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        kept = [x]
        for layer in self.layers:
            kept.append(nn.functional.leaky_relu(layer(torch.cat(kept, 1)), 0.2))
        return self.merge(torch.cat(kept, 1)) * 0.2 + x


class DampedResidual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * 0.2 + x


def esrgan(blocks: int = 6) -> nn.Module:
    """Four times larger, by two pixel shuffles."""
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)
    body = [DampedResidual(DenseBlock(), DenseBlock(), DenseBlock()) for _ in range(blocks)]
    doublings = [nn.Sequential(conv(64, 256), nn.PixelShuffle(2), nn.LeakyReLU(0.2)) for _ in range(2)]
    tail = conv(64, 64), nn.LeakyReLU(0.2), conv(64, 3)
    return nn.Sequential(conv(3, 64), Residual(*body, conv(64, 64)), *doublings, *tail)


def shufflenet() -> nn.Module:
    import torchvision

    return torchvision.models.shufflenet_v2_x1_0()


MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "yolov8n": (yolov8n, SIDE),
    "yolov5s": (yolov5s, SIDE),
    "yolov5s-focus": (partial(yolov5s, focus=True), SIDE),
    "yolo11n": (yolo11n, SIDE),
    "rrdb-net": (esrgan, 64),
    "shufflenetv2": (shufflenet, 224),
}


def export(name: str, path: Path, opset: int = 17, dynamo: bool = False) -> None:
    """With weights that keep the activations near 1, so that an error anywhere reaches the output."""
    torch.manual_seed(0)
    make, side = MODELS[name]
    model = make().eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=1.3 / math.sqrt(layer.weight[0].numel()))
    image = torch.rand(1, 3, side, side)
    torch.onnx.export(
        model, (image,), path, input_names=["images"], output_names=["output0"], opset_version=opset, dynamo=dynamo
    )


if __name__ == "__main__":
    for requested in sys.argv[2:] or MODELS:
        export(requested, Path(sys.argv[1], f"{requested}.onnx"))
