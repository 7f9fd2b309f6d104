"""What can be asked of something that builds an engine to keep, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rewriter.graph.tensors import Array, Shape


@dataclass(frozen=True)
class Recipe:
    """How the builder is set up for one file.

    Attributes:
        strongly_typed: it takes each layer's precision from the file. Otherwise the next three let it choose.
        in_fp32: the nodes that its choice must leave in FP32.
        in_fp16: the convolutions that it should run in FP16, and the inputs and outputs that get that type.
        asymmetric: the DLA is to take unsigned and asymmetric Q/DQ pairs.
    """

    strongly_typed: bool = False
    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    in_fp32: tuple[str, ...] = ()
    in_fp16: tuple[str, ...] = ()
    calibration_cache: str | None = None
    dla: bool = False
    asymmetric: bool = False


@dataclass(frozen=True)
class Order:
    """`shapes` span the optimization profile, and the first is optimized for. `feeds` has the data for each, if any."""

    model: Path
    engine: Path
    recipe: Recipe
    shapes: Sequence[Mapping[str, Shape]]
    feeds: Sequence[Mapping[str, Array]]
    plugins: tuple[str, ...] = ()
    runs: bool = True
    is_made_up: bool = False  # whether the feeds are, so that no shape may follow from their values


@dataclass(frozen=True)
class Delivery:
    """Unless there is an `error`, the engine was written.

    Attributes:
        log: TensorRT's own errors, which may name a node.
        outputs: what the engine gave for each feed. `not_run` says why there are none, and `crash` why it failed to.
    """

    error: str = ""
    log: str = ""
    outputs: Sequence[Mapping[str, Array]] = ()
    not_run: str = ""
    crash: str = ""


class Maker(Protocol):
    """`engine` is "tensorrt" or "tensorrt-rtx". `gpu` is empty if there is none."""

    engine: str
    version: str
    gpu: str

    def make(self, order: Order) -> Delivery: ...

    def close(self) -> None: ...
