"""All that a pass may use, whether it is built in or comes from another package."""

from rewriter.config.choices import DLAS, GPUS
from rewriter.graph import arguments, operators
from rewriter.graph.dims import Dim, product, quotient
from rewriter.graph.disputes import dispute
from rewriter.graph.draft import Refused
from rewriter.graph.geometry import Axis, Convolution, window
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.sequences import split_lengths
from rewriter.graph.tensors import Array, Info
from rewriter.graph.traits import Traits
from rewriter.pass_api.contract import Candidate, Context, Pass, Refusal
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.example import Example
from rewriter.pass_api.extent import Size
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.layers import (
    convolutions,
    emit_convolution,
    integers,
    is_expanded,
    round_up,
    value_of,
    weights_refusal,
)
from rewriter.pass_api.patterns import Match, OneOf, Op, Pattern, Product, Rule, matches_at
from rewriter.pass_api.regions import Carrier, connected, grow_regions
from rewriter.pass_api.surgery import surgery
from rewriter.pass_api.target import Target
from rewriter.text import counted

__all__ = [
    "DLAS",
    "GPUS",
    "Array",
    "Axis",
    "Candidate",
    "Carrier",
    "Context",
    "Convolution",
    "Dim",
    "Edit",
    "Example",
    "Graph",
    "Info",
    "Match",
    "Node",
    "OneOf",
    "Op",
    "Pass",
    "Pattern",
    "Product",
    "Refusal",
    "Refused",
    "Rule",
    "Size",
    "Target",
    "Traits",
    "arguments",
    "connected",
    "convolutions",
    "counted",
    "dispute",
    "emit_convolution",
    "grow_regions",
    "integers",
    "is_expanded",
    "is_weight",
    "matches_at",
    "operators",
    "product",
    "quotient",
    "round_up",
    "split_lengths",
    "surgery",
    "value_of",
    "weights_refusal",
    "window",
]
