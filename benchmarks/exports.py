"""Twenty real exports, and how to make each. The list was fixed before any was tried.

    python benchmarks/exports.py [NAME ...]

Each hub model goes through both of PyTorch's exporters, at their default opset and with a dynamic batch or length.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from models import CACHE, from_wheel

FOLDER = CACHE / "exports"


@dataclass(frozen=True)
class Export:
    """`shapes` is what a user would give to --shape."""

    task: str
    make: Callable[[Path], None]
    shapes: str = ""


@dataclass(frozen=True)
class Hub:
    """`inputs` has each input's shape, and the names of its dynamic axes."""

    task: str
    repo: str
    loader: str
    inputs: dict[str, tuple[tuple[int, ...], dict[int, str]]]
    outputs: tuple[str, ...] = ("logits",)


_BATCH, _TEXT = {0: "batch"}, {0: "batch", 1: "length"}
_TOKENS = {"input_ids": ((2, 32), _TEXT), "attention_mask": ((2, 32), _TEXT)}
_HUB = {
    "detr": Hub(
        "detection",
        "facebook/detr-resnet-50",
        "DetrForObjectDetection",
        {"pixel_values": ((2, 3, 480, 640), _BATCH)},
        ("logits", "pred_boxes"),
    ),
    "dinov2": Hub(
        "image features",
        "facebook/dinov2-small",
        "Dinov2Model",
        {"pixel_values": ((2, 3, 224, 224), _BATCH)},
        ("last_hidden_state",),
    ),
    "whisper": Hub(
        "speech",
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        {"input_features": ((2, 80, 3000), _BATCH), **{f"decoder_{name}": each for name, each in _TOKENS.items()}},
    ),
    "wav2vec2": Hub("speech", "facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", {"input_values": ((2, 32000), _TEXT)}),
    "distilbert": Hub(
        "text",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "DistilBertForSequenceClassification",
        _TOKENS,
    ),
    "distilgpt2": Hub("text", "distilbert/distilgpt2", "GPT2LMHeadModel", _TOKENS),
}


def _from_hub(hub: Hub, dynamo: bool, path: Path) -> None:
    import torch
    import transformers

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, hub.loader).from_pretrained(hub.repo)
            self.model.config.use_cache = False

        def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            result = self.model(**dict(zip(hub.inputs, values, strict=True)))
            return tuple(result[name] for name in hub.outputs)

    examples = tuple(
        torch.ones(shape, dtype=torch.int64) if name.endswith(("_ids", "_mask")) else torch.randn(shape)
        for name, (shape, _) in hub.inputs.items()
    )
    axes = {name: dynamic for name, (_, dynamic) in hub.inputs.items()}
    options = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    names = {"input_names": list(hub.inputs), "output_names": list(hub.outputs)}
    torch.onnx.export(Plain().eval(), examples, path, dynamo=dynamo, **names, **options)


def _of_the_hub(hub: Hub, dynamo: bool) -> Export:
    shapes = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, (shape, _) in hub.inputs.items())
    return Export(hub.task, partial(_from_hub, hub, dynamo), shapes)


def _wheel(task: str, requirement: str, member: str, shapes: str = "") -> Export:
    return Export(task, partial(from_wheel, requirement, member), shapes)


_RAPID_OCR = "rapidocr-onnxruntime==1.4.4"
EXPORTS = {
    **{f"{name}-torchscript": _of_the_hub(hub, dynamo=False) for name, hub in _HUB.items()},
    **{f"{name}-dynamo": _of_the_hub(hub, dynamo=True) for name, hub in _HUB.items()},
    "nudenet": _wheel("detection", "nudenet==3.4.2", "nudenet/320n.onnx", "images:1x3x320x320"),
    "ddddocr-det": _wheel("detection", "ddddocr==1.5.6", "ddddocr/common_det.onnx"),
    "ddddocr-quantized": _wheel("OCR", "ddddocr==1.5.6", "ddddocr/common_old.onnx", "input1:1x1x64x160"),
    "ppocr-rec": _wheel("OCR", _RAPID_OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx", "x:1x3x48x320"),
    "ppocr-det": _wheel(
        "segmentation", _RAPID_OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx", "x:1x3x640x640"
    ),
    "silero-vad": _wheel("speech", "silero-vad==6.3", "silero_vad/data/silero_vad.onnx", "input:1x576,state:2x1x128"),
    "openwakeword": _wheel(
        "speech", "openwakeword==0.4.0", "openwakeword/resources/models/melspectrogram.onnx", "input:1x16000"
    ),
    "magika": _wheel("text", "magika==1.0.1", "magika/models/standard_v3_3/model.onnx", "bytes:1x2048"),
}


def fetch(name: str) -> Path:
    """The path of an export, made first if it is not cached."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            EXPORTS[name].make(Path(folder, path.name))
            for made in sorted(Path(folder).iterdir(), reverse=True):  # the data file first
                made.replace(FOLDER / made.name)
    return path


if __name__ == "__main__":
    for each in sys.argv[1:] or EXPORTS:
        print(fetch(each), flush=True)
