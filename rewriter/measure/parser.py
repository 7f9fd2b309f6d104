"""The process that parses models for `network.py`. It imports little but TensorRT, so that it starts quickly."""

from __future__ import annotations

import ctypes
import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rewriter.config.choices import is_strongly_typed
from rewriter.measure.channel import Channel, serve
from rewriter.measure.process import ENGINES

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


class _Parser:
    def __init__(self, engine: str) -> None:
        self._trt: Any = importlib.import_module(ENGINES[engine])
        self._is_rtx = engine == "tensorrt-rtx"
        major, minor = map(int, self._trt.__version__.split(".")[:2])
        self._major, self.release = major, (major, minor)
        self._strongly_typed = is_strongly_typed(engine, major)
        self._logger = self._trt.Logger(self._trt.Logger.ERROR)
        self._builder = self._trt.Builder(self._logger)
        self._trt.init_libnvinfer_plugins(self._logger, "")
        self._plugins: set[str] = set()

    def load_plugins(self, libraries: Sequence[str]) -> None:
        """TensorRT for RTX takes none."""
        if self._is_rtx:
            return
        for library in libraries:
            if library not in self._plugins:
                loaded = ctypes.CDLL(library)
                if hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators"):
                    self._trt.get_plugin_registry().load_library(library)
                self._plugins.add(library)

    def _network(self) -> Any:
        flags = self._trt.NetworkDefinitionCreationFlag
        if self._strongly_typed:
            return self._builder.create_network(1 << int(flags.STRONGLY_TYPED))
        return self._builder.create_network(1 << int(flags.EXPLICIT_BATCH) if self._major < 10 else 0)

    def _objection(self, error: Any) -> tuple[int, str, str, str]:
        """The node's place in its graph, its name and operator, and the whole reason on one line."""
        reason = " ".join(_NO_GPU.sub("", error.desc()).split())
        if reason == "false":  # all that the parser says of an operator that it has no importer for
            reason = "the operator is not supported"
        if self._is_rtx or self._major >= 10:
            return error.node(), error.node_name(), error.node_operator(), reason
        return error.node(), "", "", reason

    def parse(self, path: str) -> tuple[list[tuple[int, str, str, str]], int | None]:
        """The objections, or else the number of reshapes."""
        network = self._network()
        parser = self._trt.OnnxParser(network, self._logger)
        if parser.parse_from_file(path):
            return [], activation_reshapes(network)
        found = [self._objection(parser.get_error(index)) for index in range(parser.num_errors)]
        return list(dict.fromkeys(found)) or [(-1, "", "", "the parser cannot read the file")], None


def main(channel: Channel) -> None:
    parser = _Parser(sys.argv[1])
    channel.send("ready", parser.release)
    while True:
        path, plugins = channel.receive()[1]
        parser.load_plugins(plugins)
        channel.send("parsed", parser.parse(path))


if __name__ == "__main__":
    serve(main)
