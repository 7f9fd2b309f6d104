"""A built engine on the GPU, with its buffers."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto, helper

from rewriter.errors import MeasureError
from rewriter.graph.tensors import Array, Shape
from rewriter.measure.cuda import Cuda
from rewriter.measure.feeds import generated
from rewriter.measure.jobs import LayerTime

if TYPE_CHECKING:
    from rewriter.measure.builder import Builder

_TYPES = {
    "FLOAT": TensorProto.FLOAT,
    "HALF": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "FP8": TensorProto.FLOAT8E4M3FN,
    "INT8": TensorProto.INT8,
    "UINT8": TensorProto.UINT8,
    "INT32": TensorProto.INT32,
    "INT64": TensorProto.INT64,
    "BOOL": TensorProto.BOOL,
}
_PROFILED_RUNS = 11


def _allocator(trt: Any, cuda: Cuda) -> Any:
    """Provides the memory of one output whose size depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.address, self.size = 0, -1
            self.shape: Shape = (0,)

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            if size > self.size:
                self.release()
                self.address, self.size = cuda.allocate(size), size
            return self.address

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

        def release(self) -> None:
            if self.address:
                cuda.free(self.address)
            self.address, self.size = 0, -1

    return Allocator()


class Engine:
    """Creating one compiles its kernels, with TensorRT for RTX. Then: `feed`, `bind`, and any number of launches."""

    def __init__(self, builder: Builder, cuda: Cuda, serialized: Any) -> None:
        trt = builder.trt
        self._trt, self._cuda = trt, cuda
        cuda.attach()
        self._runtime = trt.Runtime(builder.logger)
        self._engine = self._runtime.deserialize_cuda_engine(serialized)
        if self._engine is None:
            raise MeasureError("TensorRT cannot load its engine on this GPU")
        if builder.rtx:
            # By default a generic kernel would be timed while the right one compiles in the background.
            self._config = self._engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._context = self._engine.create_execution_context(self._config)
        else:
            self._context = self._engine.create_execution_context()
        if self._context is None:
            raise MeasureError("TensorRT cannot prepare its engine for this GPU")
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        self._inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._host: dict[str, Array] = {}
        self._device: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}
        self._graph: c_void_p | None = None

    def _dtype(self, name: str) -> np.dtype[Any]:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _TYPES:
            raise MeasureError(f"'{name}' has the type {kind}, which cannot be timed as an input or output")
        return np.dtype(helper.tensor_dtype_to_np_dtype(_TYPES[kind]))

    def feed(self, shapes: Mapping[str, Shape], given: Mapping[str, Array], made: dict[Any, Array]) -> None:
        """Choose the inputs, without touching the GPU. `made` shares generated data between engines."""
        self._host = {}
        for name in self._inputs:
            declared, dtype = tuple(self._engine.get_tensor_shape(name)), self._dtype(name)
            shape = declared if all(size >= 0 for size in declared) else tuple(shapes[name])
            if name in given and given[name].shape == shape:
                self._host[name] = np.array(given[name], dtype, order="C")
                continue
            if (name, shape, dtype) not in made:
                made[name, shape, dtype] = generated(name, shape, dtype)
            self._host[name] = made[name, shape, dtype]

    def _place(self, name: str, size: int) -> None:
        holds_sizes = name in self._inputs and self._engine.is_shape_inference_io(name)
        if holds_sizes or self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST:
            address = self._host[name].ctypes.data
        else:
            address = self._device[name] = self._cuda.allocate(size)
        if not self._context.set_tensor_address(name, address):
            raise MeasureError(f"TensorRT refused the memory for '{name}'")

    def bind(self) -> None:
        """Put the inputs on the GPU, make room for the outputs, and run until nothing is left to compile."""
        self.release()
        for name in self._inputs:
            array = self._host[name]
            differs = tuple(self._context.get_tensor_shape(name)) != array.shape
            if differs and not self._context.set_input_shape(name, array.shape):
                raise MeasureError(f"TensorRT refused the shape {array.shape} for '{name}'")
            self._place(name, array.nbytes)
            if name in self._device:
                self._cuda.upload(self._device[name], array)
        for name in self._outputs:
            shape = tuple(self._context.get_tensor_shape(name))
            if name in self._allocators or any(size < 0 for size in shape):
                self._allocators[name] = self._allocators.get(name) or _allocator(self._trt, self._cuda)
                self._context.set_output_allocator(name, self._allocators[name])
            else:
                self._host[name] = np.empty(shape, self._dtype(name))
                self._place(name, self._host[name].nbytes)
        for _ in range(2):
            self.enqueue()
            self._cuda.synchronize()

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._cuda.stream):
            raise MeasureError("TensorRT could not run the engine")

    def capture(self) -> bool:
        """Record a CUDA graph for `replay`, if the engine allows it."""
        if self._allocators:
            return False
        try:
            self._graph = self._cuda.capture(self.enqueue)
            self.replay()
        except MeasureError:
            with suppress(MeasureError):
                self.enqueue()  # absorbs the error that a failed capture leaves behind
            self.enqueue()
            self._cuda.synchronize()
            return False
        self._cuda.synchronize()
        return True

    def replay(self) -> None:
        assert self._graph is not None
        self._cuda.replay(self._graph)

    def inputs(self) -> dict[str, Array]:
        return {name: self._host[name] for name in self._inputs}

    def results(self) -> dict[str, Array]:
        """The outputs of the last finished launch."""
        for name, allocator in self._allocators.items():
            self._host[name] = np.empty(allocator.shape, self._dtype(name))
            self._cuda.download(self._host[name], allocator.address)
        for name in self._outputs:
            if name in self._device:
                self._cuda.download(self._host[name], self._device[name])
        return {name: self._host[name] for name in self._outputs}

    def profile(self) -> tuple[LayerTime, ...]:
        """Each layer's median time. The profiler stays attached, so time nothing afterwards."""
        trt = self._trt
        runs: list[dict[str, float]] = []

        class Profiler(trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                runs[-1][name] += milliseconds * 1e3

        self._profiler = self._context.profiler = Profiler()
        for _ in range(_PROFILED_RUNS):
            runs.append(defaultdict(float))
            self.enqueue()
            self._cuda.synchronize()
        if not runs[-1]:
            raise MeasureError("TensorRT reported no layer times")
        records = self._inspect()
        medians = {name: statistics.median(run[name] for run in runs) for name in list(runs[-1])}
        return tuple(LayerTime(name, us, records.get(name, {})) for name, us in medians.items() if math.isfinite(us))

    def _inspect(self) -> dict[str, Any]:
        """The inspector's records by name. With the context it knows actual shapes and compiled kernels."""
        records: dict[str, Any] = {}
        for context in (None, self._context):
            with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
                inspector = self._engine.create_engine_inspector()
                if context is not None:
                    inspector.execution_context = context
                report = json.loads(
                    inspector.get_engine_information(self._trt.LayerInformationFormat.JSON), strict=False
                )
                layers = report["Layers"] if isinstance(report, dict) else report
                records.update((layer["Name"], layer) for layer in layers if isinstance(layer, dict))
        return records

    def release(self) -> None:
        """Free what `bind` and `capture` took."""
        if self._graph is not None:
            self._cuda.destroy(self._graph)
            self._graph = None
        while self._device:
            self._cuda.free(self._device.popitem()[1])

    def close(self) -> None:
        self.release()
        del self._context  # before its engine, which goes before its runtime
        for allocator in self._allocators.values():
            allocator.release()
        self._config = None
        del self._engine
