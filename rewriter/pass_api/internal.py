"""What the built-in passes use beyond the public names. Any release may change it."""

from rewriter.graph.dims import Dim, product, quotient
from rewriter.graph.sequences import split_lengths
from rewriter.graph.tensors import Array
from rewriter.pass_api.contract import WOULD_UNDO
from rewriter.pass_api.cut import SINK, SOURCE, Network
from rewriter.pass_api.extent import Size
from rewriter.pass_api.layers import geometry_of, has_weights, is_expanded, require_weights, round_up
from rewriter.pass_api.patterns import Pattern, matches_at
from rewriter.pass_api.regions import connected
from rewriter.pass_api.scans import ConvolutionPass, NodePass, Offers
from rewriter.text import counted

__all__ = [
    "SINK",
    "SOURCE",
    "WOULD_UNDO",
    "Array",
    "ConvolutionPass",
    "Dim",
    "Network",
    "NodePass",
    "Offers",
    "Pattern",
    "Size",
    "connected",
    "counted",
    "geometry_of",
    "has_weights",
    "is_expanded",
    "matches_at",
    "product",
    "quotient",
    "require_weights",
    "round_up",
    "split_lengths",
]
