"""The reasons for which a layer leaves the DLA, each with its source and its fix."""

from __future__ import annotations

from dataclasses import dataclass

_GUIDE = "https://docs.nvidia.com/deeplearning/tensorrt/latest/inference-library/dla-layer-restrictions.html"
_GUIDE_2022 = "https://github.com/HeKun-NVIDIA/TensorRT-Developer_Guide_in_Chinese (the 2022 guide, chapter 12)"
_HEADERS = "https://github.com/NVIDIA/TensorRT (include/NvInfer.h, 8.2 to 11.1)"
_SAMPLES = "https://github.com/NVIDIA/Deep-Learning-Accelerator-SW"
_FORUM = "NVIDIA developer forum, 'Fail at runing conv layer on DLA', September 2022"
_NVDLA = "https://github.com/nvdla/sw (umd/core/src/compiler)"
_PARSER = "https://github.com/onnx/onnx-tensorrt"
_LOGS = "https://github.com/ultralytics/ultralytics/issues/23488"
_TUTORIAL = "https://github.com/NVIDIA-AI-IOT/jetson_dla_tutorial"
_STRONG_TYPES = (
    "https://docs.nvidia.com/deeplearning/tensorrt/11.4.1/inference-library/dla-strongly-typed-networks.html"
)
AT_AN_END = "keep it at either end of the model"


@dataclass(frozen=True)
class Rule:
    """`documented` rules are stated by NVIDIA; the others are inferred from `source`."""

    source: str
    documented: bool
    advice: str


RULES = {
    "batch": Rule(_GUIDE, True, "use a smaller batch"),
    "border-reshape": Rule(_SAMPLES, False, "for a build with no GPU layer at all, end the model at an NCHW tensor"),
    "broadcast": Rule(_GUIDE, False, "give both operands the same shape"),
    "cbuf": Rule(f"{_FORUM}; {_GUIDE_2022}", True, "use fewer input channels or a narrower input"),
    "cbuf-deconv": Rule(_NVDLA, False, "if the build rejects it, rewrite it as a Conv and a pixel shuffle"),
    "cbuf-fp16": Rule("https://github.com/NVIDIA/TensorRT/issues/3499", False, "plan with --precision fp16"),
    "cbuf-grouped": Rule(_NVDLA, False, "use fewer channels or a narrower input"),
    "channels": Rule(_GUIDE, True, "use fewer channels"),
    "clip": Rule(_GUIDE, True, "clip from 0, or use Max and Min"),
    "concat": Rule(_GUIDE, True, "concatenate along the channels"),
    "control-flow": Rule(_SAMPLES, False, "export without branches and loops, and inline local functions"),
    "conv1d": Rule(_PARSER, False, "export it as a 2D convolution"),
    "conv3d": Rule(_GUIDE, True, "use 2D convolutions"),
    "deconv-bias": Rule("https://github.com/onnx/tensorflow-onnx/pull/2454", False, "make it the layer's own bias"),
    "deconv-groups": Rule(_GUIDE, True, "use one group"),
    "deconv-kernel": Rule(_GUIDE, True, "use a smaller kernel and stride"),
    "deconv-pad": Rule(_GUIDE, True, "use no padding or dilation"),
    "dilation": Rule(_GUIDE, True, "use a smaller dilation"),
    "dimension": Rule(_GUIDE, True, "use a smaller input"),
    "dynamic-shape": Rule(_GUIDE, True, "freeze the shapes with --static"),
    "global-pool": Rule(_SAMPLES, True, "use pools with small windows"),
    "kernel": Rule(_GUIDE, True, "use a smaller kernel"),
    "lrn": Rule(_GUIDE, True, "use a window of 3, 5, 7 or 9"),
    "matmul": Rule(f"{_SAMPLES}; {_TUTORIAL}", False, "use a 1x1 convolution"),
    "operator": Rule(_SAMPLES, True, "replace it, or keep it at either end of the model"),
    "outputs": Rule(_SAMPLES, True, "cut the model with --outputs"),
    "pad": Rule(_GUIDE, True, "use less padding"),
    "pad-layer": Rule(_HEADERS, True, "pad inside a convolution, or concatenate channels of zeros"),
    "pool": Rule(_GUIDE_2022, True, "use a smaller window"),
    "qdq": Rule(_SAMPLES, True, "move the scales into a cache with `optimize --calibration-cache FILE`"),
    "rank": Rule(_LOGS, False, "keep tensors in NCHW"),
    "resize": Rule(_HEADERS, True, "resize by whole scales"),
    "shuffle": Rule(f"{_SAMPLES}; {_LOGS}", False, AT_AN_END),
    "slice": Rule(_HEADERS, True, "slice C, H or W by constant bounds and a step of 1"),
    "softmax": Rule(_HEADERS, True, "keep it at the end of the model"),
    "stride": Rule(_GUIDE, True, "use a smaller stride"),
    "strong-types": Rule(_STRONG_TYPES, True, "convert the file with `optimize --to-fp16`"),
    "subgraphs": Rule(_GUIDE, True, "remove the fallbacks between the subgraphs"),
    "type": Rule(_GUIDE, True, AT_AN_END),
    "unused": Rule(_GUIDE, True, "remove the causes that the other findings name, or build for the GPU"),
    "weights": Rule(_SAMPLES, True, "store the weights as constants"),
}


@dataclass(frozen=True)
class Obstacle:
    """A rule that a node breaks, with the numbers.

    `steps` is above 0 if a pass is sure to repair it, and falls with each rewrite that this takes. `advice`
    replaces the rule's where that would not be true of the node.
    """

    code: str
    message: str
    steps: int = 0
    advice: str = ""

    @property
    def fix(self) -> str:
        return self.advice or RULES[self.code].advice
