"""Blocks of common networks, each with exact twins that were written by hand.

Timing a block beside its twins tells whether a rewrite would pay on an engine, before any pass is written for it.
Each function's docstring says what its forms are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx

from blocks import activations, copies, norms, products, shortcuts
from blocks.net import Net


@dataclass(frozen=True)
class Block:
    build: Callable[[Net, str], str]
    twins: tuple[str, ...]

    def model(self, form: str) -> onnx.ModelProto:
        net = Net()
        return net.model(self.build(net, form))


BLOCKS = {
    "convnext-56": Block(partial(products.convnext, channels=96, size=56), ("flat", "scaled", "tiled")),
    "convnext-14": Block(partial(products.convnext, channels=384, size=14), ("flat", "scaled", "tiled")),
    "mix-ffn": Block(partial(products.mix_ffn, channels=32, size=128), ("maps", "conv", "first")),
    "nan-guard": Block(partial(products.attention, head=64, is_guarded=True), ("unguarded",)),
    "odd-heads": Block(partial(products.attention, head=36), ("40", "64")),
    "odd-width": Block(products.odd_width, ("608",)),
    "group-norm": Block(norms.group_norm, ("wrapped", "rank-5", "pools", "last")),
    "pooling": Block(norms.attentive_pooling, ("split", "lifted", "pools")),
    "res2": Block(partial(copies.res2, dilation=3), ("lifted", "rows", "reversed", "joined", "grouped", "tokens")),
    "reflect-2d": Block(copies.reflect_2d, ("rows",)),
    "reflect-1d": Block(partial(copies.reflect_1d, channels=256, length=4000), ("rows",)),
    "dense": Block(copies.dense, ("paired", "summed", "nested")),
    "pyramid": Block(copies.pyramid, ("commuted",)),
    "stack-32": Block(partial(activations.vocoder_stack, channels=32, length=102400), ("inverted", "4", "2", "wide")),
    "late-norm": Block(activations.late_norm, ("clamped", "forward")),
    "glu": Block(activations.gated, ("lifted", "apart")),
    "residual-norm": Block(norms.residual_norm, ("fenced", "rows", "products", "joined")),
    "float-shortcut": Block(shortcuts.float_shortcut, ("relu", "twice", "recomputed", "half")),
}
