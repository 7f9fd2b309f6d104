"""The traits that several built-in passes share."""

from __future__ import annotations

from dataclasses import replace

from rewriter.pass_api import Traits


def only_on_rtx(traits: Traits) -> Traits:
    return replace(traits, proven_on=("tensorrt-rtx",), doubt="it was only seen to win under TensorRT for RTX")


def only_on_classic(traits: Traits) -> Traits:
    return replace(traits, proven_on=("tensorrt",), doubt="it was not seen to win under TensorRT for RTX")
