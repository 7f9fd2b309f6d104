"""Parses and builds through Polygraphy. For worker processes only: it sets Polygraphy's global state."""

from __future__ import annotations

import copy
import glob
import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import EncodeError
from polygraphy.backend import onnx as polygraphy_onnx
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.backend.trt import util as polygraphy_util
from polygraphy.logger import G_LOGGER

from rewriter.errors import MeasureError
from rewriter.graph.load import as_given, load
from rewriter.graph.sampling import assume
from rewriter.graph.save import save, to_proto
from rewriter.graph.tensors import Array, Shape
from rewriter.measure.jobs import FIRST_WITH_LEVELS, Job
from rewriter.measure.library import Library
from rewriter.measure.orders import Recipe
from rewriter.measure.timing_cache import CacheFile, TimingCache

_OLDEST = (8, 5)
_PLAIN = Recipe()
_SELF_CONTAINED = ("EfficientNMS_TRT", "EfficientNMS_ONNX_TRT")  # plugins that call neither cuBLAS nor cuDNN


class Builder(Library):
    """Given the name of the GPU, builds share a timing cache. `level` is the builder's optimization level."""

    def __init__(self, engine: str, gpu: str | None = None, level: int | None = None) -> None:
        super().__init__(engine)
        if not self.rtx and self.release < _OLDEST:
            raise MeasureError(f"TensorRT {self.version} is too old; install 8.5 or later, or use --trtexec")
        self.cache_file = None if self.rtx or gpu is None else CacheFile(gpu, self.version)
        self._gpu, self.level = gpu, level
        G_LOGGER.colors = False
        polygraphy_util.TRT_LOGGER = self.logger

    def parse(self, source: Path | bytes, recipe: Recipe = _PLAIN) -> tuple[Any, Any, Any]:
        """A builder, a network, and the parser that owns the network's weights."""
        G_LOGGER.module_severity = G_LOGGER.ERROR
        options: dict[str, Any] = {"strongly_typed": self.strongly_typed or recipe.strongly_typed}
        if self._before_10 and hasattr(self.trt, "OnnxParserFlag"):  # from 8.6.1
            options["flags"] = [self.trt.OnnxParserFlag.NATIVE_INSTANCENORM]  # TensorRT 10's default
        if recipe.asymmetric:
            options["flags"] = [self.trt.OnnxParserFlag.ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA]
        if isinstance(source, bytes):
            parsed = polygraphy_trt.network_from_onnx_bytes(source, **options)
        else:
            parsed = polygraphy_trt.network_from_onnx_path(os.fspath(source), **options)
        builder, network, parser = parsed
        return builder, network, parser

    def build(self, path: Path, job: Job, feeds: Sequence[Mapping[str, Array]], fold: bool = False) -> Any:
        """A serialized engine to time. `fold` first freezes the first set of shapes and folds the constants."""
        halve = self.strongly_typed and job.precision == "fp16"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source = _prepared(path, job.shapes[0] if fold else None, halve, Path(folder)) if fold or halve else path
            recipe = Recipe(fp16=job.precision == "fp16", in_fp16=job.in_fp16)
            return self._set_for(job).compile(source, recipe, job.shapes, feeds, is_profiled=True)

    def _set_for(self, job: Job) -> Builder:
        """This builder, with the job's level and timing cache."""
        if self.rtx or self._gpu is None or (job.level is None and job.timing_cache is None):
            return self
        builder = copy.copy(self)
        builder.level = job.level if self.release >= FIRST_WITH_LEVELS else None
        builder.cache_file = CacheFile(self._gpu, self.version, builder.level, job.timing_cache)
        return builder

    def compile(
        self,
        source: Path | bytes,
        recipe: Recipe,
        shapes: Sequence[Mapping[str, Shape]],
        feeds: Sequence[Mapping[str, Array]],
        is_profiled: bool = False,
    ) -> Any:
        """A serialized engine of a model as it is. `feeds` has the data, if any, for each set of shapes."""
        builder, network, parser = self.parse(source, recipe)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            cache = TimingCache(self.cache_file, Path(folder)) if self.cache_file else None
            config = polygraphy_trt.CreateConfig(
                load_timing_cache=cache.copy if cache else None,
                tf32=True,  # TensorRT's default, which Polygraphy would turn off
                profiles=[_profile(network, shapes, feeds)],
                profiling_verbosity=self.trt.ProfilingVerbosity.DETAILED if is_profiled else None,
                builder_optimization_level=self.level,
                **self._options(network, recipe),
            )(builder, network)
            if self._before_10:
                self._drop_library_tactics(config, network)
            serialized = polygraphy_trt.engine_bytes_from_network((builder, network, parser), config)
            if cache:
                cache.store(config)
            return serialized

    def _options(self, network: Any, recipe: Recipe) -> dict[str, Any]:
        """The keywords of Polygraphy's `CreateConfig` that say where and in which precision the layers run."""
        options: dict[str, Any] = {"use_dla": True, "allow_gpu_fallback": True} if recipe.dla else {}
        if self.strongly_typed or recipe.strongly_typed:
            return options
        is_quantized = any(layer.type == self.trt.LayerType.DEQUANTIZE for layer in network)
        options |= {"fp16": recipe.fp16, "int8": recipe.int8 or is_quantized}
        if recipe.bf16:
            options["bf16"] = True
        if recipe.calibration_cache is not None:
            options["calibrator"] = polygraphy_trt.Calibrator([], cache=recipe.calibration_cache)
        if recipe.in_fp32:
            options["precision_constraints"] = "obey"
            self._pin(network, set(recipe.in_fp32))
        elif recipe.in_fp16 and recipe.fp16:
            options["precision_constraints"] = "prefer"
            self._halve(network, set(recipe.in_fp16))
        return options

    def _halve(self, network: Any, names: Collection[str]) -> None:
        for layer in network:
            if layer.name in names and layer.type == self.trt.LayerType.CONVOLUTION:
                layer.precision = self.trt.float16
        inputs = map(network.get_input, range(network.num_inputs))
        for tensor in (*inputs, *map(network.get_output, range(network.num_outputs))):
            if tensor.name in names and tensor.dtype == self.trt.float32:
                tensor.dtype = self.trt.float16

    def _pin(self, network: Any, nodes: Collection[str]) -> None:
        """The parser names a node's layers after it, and numbers all but the first."""
        for layer in network:
            is_named = layer.name in nodes or re.sub(r"_\d+$", "", layer.name) in nodes
            if is_named and all(layer.get_output(i).dtype == self.trt.float32 for i in range(layer.num_outputs)):
                layer.precision = self.trt.float32

    def _drop_library_tactics(self, config: Any, network: Any) -> None:
        """Build without cuBLAS and cuDNN kernels, as TensorRT 10 does by default.

        A plugin, such as InstanceNormalization before 8.6.1, gets its handles to those libraries only while they are
        tactic sources. With one that may need them they stay, and only TensorRT's own layers are kept from them.
        """
        trt = self.trt
        config.set_preview_feature(trt.PreviewFeature.DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805, True)
        if not any(map(self._may_need_libraries, network)):
            sources = (trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS)
            config.set_tactic_sources(sum(1 << int(source) for source in sources))

    def _may_need_libraries(self, layer: Any) -> bool:
        if layer.type != self.trt.LayerType.PLUGIN_V2:
            return bool(layer.type.name.startswith("PLUGIN"))
        layer.__class__ = self.trt.IPluginV2Layer  # a network hands out its layers as the base class
        return layer.plugin.plugin_type not in _SELF_CONTAINED


def _prepared(path: Path, frozen: Mapping[str, Shape] | None, halve: bool, folder: Path) -> Path | bytes:
    from rewriter.convert.fp16 import to_fp16

    model = load(path)
    if frozen is None:
        proto = to_proto(as_given(model))
    else:
        assume(model, frozen, static=True)
        proto = polygraphy_onnx.fold_constants(to_proto(model), allow_onnxruntime_shape_inference=False)
    proto = to_fp16(proto) if halve else proto
    try:
        return bytes(proto.SerializeToString())
    except (ValueError, EncodeError):  # over 2 GB
        save(load(proto), folder / "model.onnx")
        return folder / "model.onnx"


def _profile(network: Any, shapes: Sequence[Mapping[str, Shape]], feeds: Sequence[Mapping[str, Array]]) -> Any:
    profile = polygraphy_trt.Profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            if not all(tensor.name in feed for feed in feeds):
                raise MeasureError(f"the values of input '{tensor.name}' decide shapes; give them with --inputs")
            points = [tuple(int(value) for value in feed[tensor.name].flat) for feed in feeds]
        elif all(size >= 0 for size in tensor.shape):
            points = [tuple(tensor.shape)]
        elif all(tensor.name in each for each in shapes):
            points = [tuple(each[tensor.name]) for each in shapes]
        else:
            raise MeasureError(f"input '{tensor.name}' is dynamic; give its size with --shape")
        axes = list(zip(*points, strict=True))
        # Polygraphy reads the name as a pattern.
        profile.add(glob.escape(tensor.name), tuple(map(min, axes)), points[0], tuple(map(max, axes)))
    return profile
