"""What a pass may rely on from one release to the next."""

from rewriter.config.choices import DLAS, GPUS
from rewriter.graph import arguments, operators
from rewriter.graph.draft import Refused
from rewriter.graph.geometry import Axis, Convolution
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.tensors import Info
from rewriter.graph.traits import Traits
from rewriter.pass_api.contract import Candidate, Context, Pass, Refusal
from rewriter.pass_api.edit import Edit
from rewriter.pass_api.example import Example
from rewriter.pass_api.graph import Graph
from rewriter.pass_api.layers import convolutions, emit_convolution, integers, value_of
from rewriter.pass_api.patterns import Match, OneOf, Op, Product, Rule
from rewriter.pass_api.regions import Carrier, grow_regions
from rewriter.pass_api.surgery import surgery
from rewriter.pass_api.target import Target

__all__ = [
    "DLAS",
    "GPUS",
    "Axis",
    "Candidate",
    "Carrier",
    "Context",
    "Convolution",
    "Edit",
    "Example",
    "Graph",
    "Info",
    "Match",
    "Node",
    "OneOf",
    "Op",
    "Pass",
    "Product",
    "Refusal",
    "Refused",
    "Rule",
    "Target",
    "Traits",
    "arguments",
    "convolutions",
    "emit_convolution",
    "grow_regions",
    "integers",
    "is_weight",
    "operators",
    "surgery",
    "value_of",
]
