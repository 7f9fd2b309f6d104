"""Crops of the photographs that scikit-image ships, as ImageNet models take them."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from models import CACHE, wheel

from rewriter.graph.tensors import Array

_SETS = {
    "calibration": ("astronaut.png", "coffee.png", "motorcycle_left.png", "grass.png"),
    "test": ("chelsea.png", "rocket.jpg", "camera.png", "coins.png"),
}
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SIZE, _CROPS = 224, 8  # of each photograph


def _crops(content: bytes) -> list[Array]:
    from PIL import Image

    image, random, found = Image.open(io.BytesIO(content)).convert("RGB"), np.random.default_rng(0), []
    for _ in range(_CROPS):
        side = int(min(image.size) * random.uniform(0.6, 1))
        left, top = (int(random.integers(0, length - side + 1)) for length in image.size)
        found.append(np.asarray(image.resize((_SIZE, _SIZE), box=(left, top, left + side, top + side))))
    return found


def _write(path: Path) -> None:
    with wheel("scikit-image==0.25.2") as archive:
        sets = {
            name: np.array([crop for file in files for crop in _crops(archive.read(f"skimage/data/{file}"))])
            for name, files in _SETS.items()
        }
    np.savez_compressed(path, calibration=sets["calibration"], test=sets["test"])


def batch(name: str) -> Array:
    """32 crops. The sets "calibration" and "test" share no photograph."""
    path = CACHE / "photographs.npz"
    if not path.exists():
        _write(path)
    return np.ascontiguousarray(((np.load(path)[name] - _MEAN) / _STD).transpose(0, 3, 1, 2), np.float32)
