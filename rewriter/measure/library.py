"""An installed TensorRT, loaded into a worker process."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

from rewriter.config.choices import is_strongly_typed
from rewriter.errors import MeasureError, restated
from rewriter.measure.process import ENGINES


class Library:
    """`trt` is its module."""

    def __init__(self, engine: str) -> None:
        with restated(Exception, f"{engine} is installed but does not load; reinstall it", MeasureError):
            self.trt: Any = importlib.import_module(ENGINES[engine])
            self.version = str(self.trt.__version__)
        major, minor = map(int, self.version.split(".")[:2])
        self.release, self.rtx = (major, minor), engine == "tensorrt-rtx"
        self.strongly_typed = is_strongly_typed(engine, major)
        self._before_10 = not self.rtx and major < 10
        # A logger written in Python takes the interpreter's lock inside TensorRT's, which can deadlock two builds.
        self.logger = self.trt.Logger(self.trt.Logger.ERROR)
        self._builder = self.trt.Builder(self.logger)  # fails early, and keeps shared resources loaded between jobs
        self.trt.init_libnvinfer_plugins(self.logger, "")
        self._plugins: set[str] = set()

    def load_plugins(self, libraries: Sequence[str]) -> None:
        if libraries and self.rtx:
            raise MeasureError(
                "TensorRT for RTX builds no custom plugins; install trt-rewriter[tensorrt], or use --trtexec"
            )
        for library in libraries:
            if library in self._plugins:
                continue
            with restated(OSError, "cannot load the plugin library", MeasureError):
                loaded = ctypes.CDLL(library)  # enough for a library that registers its own plugins
            registry = self.trt.get_plugin_registry()
            lists_its_plugins = hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators")
            if lists_its_plugins and hasattr(registry, "load_library"):  # from 8.6
                registry.load_library(library)
            self._plugins.add(library)
