"""Models from one line of text, and their form up to names, for comparing the spellings of an idiom."""

import re

import numpy as np
import oracle
from building import noise

import rewriter
from rewriter.graph import notation


def model(nodes, inputs="float[n,4,5,6] x", opset=17):
    """In the notation of the passes' examples."""
    return notation.parse(inputs, nodes, opset)


def in_half(nodes):
    """The same nodes with their fractions in FP16."""
    return re.sub(r"(?<=[(,]) ?(-?\d+\.\d+)(?=[,)])", r" float16{\1}", nodes).replace("float[", "float16[")


def form(proto):
    """What the outputs compute, as nested text. The order of an Add's or a Mul's operands does not count."""
    texts = {
        name: f"{value.shape}{np.round(value.astype(float), 5).tolist()}"
        for name, value in oracle.stored(proto).items()
    }
    for node in proto.graph.node:
        operands = [texts.get(name, name) for name in node.input]
        operands = sorted(operands) if node.op_type in ("Add", "Mul") else operands
        texts.setdefault(node.output[0], f"{node.op_type}({', '.join(operands)})")
    return [texts[value.name] for value in proto.graph.output]


def tidied(before, *passes, feeds=None, **options):
    """The result of the passes, once the product's verifier and ONNX Runtime agree that it is equivalent."""
    after = rewriter.optimize(before, passes=passes or ["cleanup"], **options).model
    oracle.assert_equivalent(before, after, feeds or noise(before, 3, n=2, h=7, w=3))
    assert not oracle.rewrite(after, *passes or ["cleanup"], **options)[1].steps
    return after


def is_left(before, *passes, **options):
    return not oracle.rewrite(before, *passes, **options)[1].steps
