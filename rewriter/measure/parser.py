"""The process that parses models for `network.py`. It imports little but TensorRT, so that it starts quickly."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from typing import Any

from rewriter.measure.channel import Channel, serve
from rewriter.measure.library import Library

_RESHAPES = ("SHUFFLE", "SQUEEZE", "UNSQUEEZE")
_NO_GPU = re.compile(r".*catchCudaError.*")  # what TensorRT for RTX adds to every error on a machine without one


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


class _Parser(Library):
    def _network(self) -> Any:
        flags = self.trt.NetworkDefinitionCreationFlag
        if self.strongly_typed:
            return self._builder.create_network(1 << int(flags.STRONGLY_TYPED))
        return self._builder.create_network(1 << int(flags.EXPLICIT_BATCH) if self._before_10 else 0)

    def _objection(self, error: Any) -> tuple[int, str, str, str]:
        """The node's place in its graph, its name and operator, and the whole reason on one line."""
        reason = " ".join(_NO_GPU.sub("", error.desc()).split())
        if reason == "false":  # all that the parser says of an operator that it has no importer for
            reason = "the operator is not supported"
        if not self._before_10:
            return error.node(), error.node_name(), error.node_operator(), reason
        return error.node(), "", "", reason

    def parse(self, path: str) -> tuple[list[tuple[int, str, str, str]], int | None]:
        """The objections, or else the number of reshapes."""
        network = self._network()
        parser = self.trt.OnnxParser(network, self.logger)
        if parser.parse_from_file(path):
            return [], activation_reshapes(network)
        found = [self._objection(parser.get_error(index)) for index in range(parser.num_errors)]
        return list(dict.fromkeys(found)) or [(-1, "", "", "the parser cannot read the file")], None


def main(channel: Channel) -> None:
    parser = _Parser(sys.argv[1])
    channel.send("ready", parser.release)
    while True:
        path, plugins = channel.receive()[1]
        parser.load_plugins(() if parser.rtx else plugins)  # TensorRT for RTX takes none
        channel.send("parsed", parser.parse(path))


if __name__ == "__main__":
    serve(main)
