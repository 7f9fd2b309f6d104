"""The process that parses models for `network.py`."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from rewriter.errors import MeasureError
from rewriter.measure.channel import Channel, explained, serve

_RESHAPES = ("SHUFFLE", "SQUEEZE", "UNSQUEEZE")


def _names(get: Any, count: int) -> list[str]:
    return [tensor.name for tensor in map(get, range(count)) if tensor is not None]


def activation_reshapes(network: Any) -> int:
    """Count the reshapes of tensors that depend on an input's values, and not merely on its shape."""
    readers = defaultdict(list)
    for index, layer in enumerate(network):
        if layer.type.name != "SHAPE":
            # A reshape's other inputs hold sizes or axes.
            for name in _names(layer.get_input, 1 if layer.type.name in _RESHAPES else layer.num_inputs):
                readers[name].append(index)
    pending, reached = _names(network.get_input, network.num_inputs), set()
    while pending:
        for index in readers.pop(pending.pop(), ()):
            reached.add(index)
            pending += _names(network[index].get_output, network[index].num_outputs)
    return sum(network[index].type.name in _RESHAPES for index in reached)


def main(channel: Channel) -> None:
    from rewriter.measure.builder import Builder

    builder = Builder(sys.argv[1])
    channel.send("ready")
    while True:
        path = channel.receive()[1]
        try:
            with explained():
                parsed = builder.parse(path)
                channel.send("parsed", (None, activation_reshapes(parsed[1])))
        except MeasureError as error:
            channel.send("parsed", (str(error), None))


if __name__ == "__main__":
    serve(main)
