"""What the built-in passes use beyond the public names. Any release may change it."""

from rewriter.graph import int8, weight_grids
from rewriter.graph.border_nodes import BORDER
from rewriter.graph.dims import Dim, product, quotient
from rewriter.graph.model import literal
from rewriter.graph.node import subgraphs_in
from rewriter.graph.selections import crops_a_dynamic_axis, picked_from, saturates_alike, selects
from rewriter.graph.sequences import split_lengths
from rewriter.graph.serialize import copy_of
from rewriter.graph.tensors import FLOATS, Array, numpy_type, type_of_info
from rewriter.pass_api.contract import WOULD_UNDO
from rewriter.pass_api.cut import SINK, SOURCE, Network
from rewriter.pass_api.edit import fresh_name, sizes_in
from rewriter.pass_api.extent import Size, sample_of
from rewriter.pass_api.graph import callee_of, message_of, refused_forms
from rewriter.pass_api.layers import geometry_of, has_weights, is_expanded, require_weights, round_up
from rewriter.pass_api.patterns import Pattern, matches_at
from rewriter.pass_api.regions import connected
from rewriter.pass_api.scans import ConvolutionPass, NodePass, Offers
from rewriter.pass_api.target import has_fp16_flag
from rewriter.support.forms import LARGEST_K
from rewriter.support.table import first_release, takes
from rewriter.text import counted

__all__ = [
    "BORDER",
    "FLOATS",
    "LARGEST_K",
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
    "callee_of",
    "connected",
    "copy_of",
    "counted",
    "crops_a_dynamic_axis",
    "first_release",
    "fresh_name",
    "geometry_of",
    "has_fp16_flag",
    "has_weights",
    "int8",
    "is_expanded",
    "literal",
    "matches_at",
    "message_of",
    "numpy_type",
    "picked_from",
    "product",
    "quotient",
    "refused_forms",
    "require_weights",
    "round_up",
    "sample_of",
    "saturates_alike",
    "selects",
    "sizes_in",
    "split_lengths",
    "subgraphs_in",
    "takes",
    "type_of_info",
    "weight_grids",
]
