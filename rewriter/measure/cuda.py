"""The little of CUDA's driver API that timing needs, on the first visible GPU."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from rewriter.errors import MeasureError
from rewriter.graph.tensors import Array
from rewriter.measure.jobs import Card

_NON_BLOCKING = 1
_CAPTURE_RELAXED = 2
# CUdevice_attribute
_CLOCK_KHZ, _MULTIPROCESSORS, _MEMORY_CLOCK_KHZ, _BUS_BITS, _MAJOR, _MINOR = 13, 16, 36, 37, 75, 76
_HALF_WIDTH = {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)}  # 64 FP32 lanes a multiprocessor; the others have 128


class Cuda:
    """The primary context, which TensorRT uses too, and one stream in it."""

    def __init__(self) -> None:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        self._device, self._context = c_int(), c_void_p()
        self._stream, self._start, self._end = c_void_p(), c_void_p(), c_void_p()
        try:
            self._library = ctypes.CDLL(name)
            self._call("cuInit", 0)
            self._call("cuDeviceGet", byref(self._device), 0)
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        except (OSError, MeasureError) as error:
            cause = f"NVIDIA's driver ({name}) was not found" if isinstance(error, OSError) else error
            remedy = "run this where nvidia-smi lists a GPU, or measure through --trtexec"
            raise MeasureError(f"no usable GPU: {cause}; {remedy}") from error
        self.attach()
        self._call("cuStreamCreate", byref(self._stream), _NON_BLOCKING)
        self._call("cuEventCreate", byref(self._start), 0)
        self._call("cuEventCreate", byref(self._end), 0)
        self.stream = self._stream.value or 0

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise MeasureError(f"{function}: {text.value.decode() if text.value else f'CUDA error {status}'}")

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return value.value

    def attach(self) -> None:
        """Make the context current in the calling thread."""
        self._call("cuCtxSetCurrent", self._context)

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode(errors="replace")

    def driver(self) -> str:
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"

    def card(self) -> Card | None:
        """Upper bounds from the device's attributes; None if the driver does not report them."""
        try:
            capability = self._attribute(_MAJOR), self._attribute(_MINOR)
            cycles = self._attribute(_CLOCK_KHZ) * 1e3 * self._attribute(_MULTIPROCESSORS)
            bandwidth = 2 * self._attribute(_MEMORY_CLOCK_KHZ) * 1e3 * self._attribute(_BUS_BITS) / 8
        except MeasureError:
            return None
        fp32_lanes = 64 if capability in _HALF_WIDTH else 128
        fp16_lanes = 128 if capability < (8, 0) else 256
        return Card(bandwidth, 2 * fp32_lanes * cycles, 2 * fp16_lanes * cycles) if cycles and bandwidth else None

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        return address.value

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", c_uint64(address))

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            self._call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
            self.synchronize()  # the copy can return early, and our stream does not wait for the default one

    def download(self, array: Array, address: int) -> None:
        if array.nbytes:
            self._call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))

    def synchronize(self) -> None:
        """Wait for all work. After a kernel's fault this fails for the rest of the process's life."""
        self._call("cuCtxSynchronize")

    def capture(self, enqueue: Callable[[], None]) -> c_void_p:
        """An executable graph of what `enqueue` puts on the stream."""
        graph, executable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        try:
            try:
                enqueue()
            finally:
                self._call("cuStreamEndCapture", self._stream, byref(graph))
            self._call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        finally:
            if graph:
                with suppress(MeasureError):
                    self._call("cuGraphDestroy", graph)
        return executable

    def replay(self, executable: c_void_p) -> None:
        self._call("cuGraphLaunch", executable, self._stream)

    def destroy(self, executable: c_void_p) -> None:
        self._call("cuGraphExecDestroy", executable)

    def time(self, launch: Callable[[], None], count: int) -> float:
        """The device's microseconds for one of `count` launches in a row."""
        milliseconds = c_float()
        self._call("cuEventRecord", self._start, self._stream)
        for _ in range(count):
            launch()
        self._call("cuEventRecord", self._end, self._stream)
        self._call("cuEventSynchronize", self._end)
        self._call("cuEventElapsedTime", byref(milliseconds), self._start, self._end)
        return max(milliseconds.value * 1e3 / count, 1e-3)
