"""All that a pass may use, whether it is built in or comes from another package."""

from rewriter.contract import Candidate, Context, Pass, Refusal
from rewriter.graph import operators
from rewriter.graph.dims import Dim, product, quotient
from rewriter.graph.draft import Refused
from rewriter.graph.edit import Edit
from rewriter.graph.extent import Size
from rewriter.graph.geometry import Axis, Convolution, window
from rewriter.graph.model import Graph
from rewriter.graph.node import Node
from rewriter.graph.quantized import is_weight
from rewriter.graph.regions import Carrier, connected, grow_regions
from rewriter.graph.tensors import Array

__all__ = [
    "Array",
    "Axis",
    "Candidate",
    "Carrier",
    "Context",
    "Convolution",
    "Dim",
    "Edit",
    "Graph",
    "Node",
    "Pass",
    "Refusal",
    "Refused",
    "Size",
    "connected",
    "grow_regions",
    "is_weight",
    "operators",
    "product",
    "quotient",
    "window",
]
