"""What the codes mean that are not one pass's own. A pass explains those in its docstring."""

SHARED_CODES = {
    "weights-not-constant": "The weights are computed at run time, or are inputs that can be overridden. For the "
    "latter, give `--constant-weights`.",
    "dynamic-shape": "The rewrite needs a size that is dynamic. `--static` fixes the sizes.",
    "unknown-shape": "A rank, a size or a type that the rewrite needs is not known.",
    "unknown-geometry": "The kernel's shape or the padding cannot be worked out, as with `auto_pad` on a dynamic size.",
    "pad-exceeds-kernel": "Some outputs of the convolution see only padding.",
    "not-constant": "The repair needs an argument that is computed at run time.",
    "unsupported-operator": "This form of the operator has no exact repair, or none that the pass knows.",
    "too-large": "The new weights or copies would be out of proportion.",
    "opset-too-old": "The rewrite needs an operator, or a form of one, that the model's opset lacks.",
    "quantization-would-change": "The scales could not follow the rewrite, or a layer would be parted from its Q/DQ "
    "nodes.",
    "out-of-range": "The new weights would overflow or underflow at `--precision`. A filter that is zero in FP16 "
    "anyway does not count.",
    "fp16-accuracy": "The new layers were tried in FP16, and are much less accurate than the old ones.",
    "not-finite": "A value that a finite input can make Inf or NaN would spread, as by meeting a new zero weight.",
    "stays-in-fp32": "The layer is part of a spectrogram that stays in FP32, under `--to-fp16` or in a strongly typed "
    "engine. On Tensor Cores it would be rounded to TF32.",
    "kept-in-fp32": "The rewrite would merge a node that `--keep-fp32` names with others.",
    "runtimes-disagree": "TensorRT and ONNX Runtime read one of the nodes differently, so no verification would hold.",
    "invalid-result": "ONNX's checker would reject a new node.",
    "would-not-build": "The chosen TensorRT release would not build a new node.",
    "can-be-empty": "A tensor can be empty, which a convolution or a pool cannot take. `--static` may rule that out.",
    "would-undo": "Another pass has written the node just so, and this rewrite would undo that.",
    "unused": "Nothing reads what the nodes compute.",
    "has-subgraph": "A node has a subgraph, which a region that is edited with GraphSurgeon cannot hold.",
    "unchanged": "An edit with GraphSurgeon changed nothing.",
    "not-planned": "The rewrite is legal, but is not in the plan that `--plan` replays.",
    "no-pass-applies": "None of the chosen passes has a rewrite or a refusal for this convolution.",
}
