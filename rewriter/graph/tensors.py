"""What is known of a tensor, and where the data of a constant one lives."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, TypeProto, helper, numpy_helper

from rewriter.errors import InputError, brief
from rewriter.files import from_here, is_linked
from rewriter.graph.dims import Dim, symbol
from rewriter.graph.limits import MAX_ELEMENTS

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Stored: TypeAlias = TensorProto | Array

FLOATS = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE})
SMALL = 64  # elements; the values of tensors up to this size are followed during shape inference
_CHUNK = 1 << 22


@dataclass(frozen=True, slots=True)
class Info:
    """A tensor's element type (0 if unknown), its shape (None if the rank is unknown) and, if small, its value.

    A value that depends on dynamic dimensions is an object array of `Dim`.
    """

    dtype: int = 0
    shape: tuple[Dim, ...] | None = None
    value: Array | None = None
    static: Shape | None = field(init=False, repr=False, compare=False)  # the shape, if all of it is known
    _key: Hashable = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        numbers = self.shape is not None and all(map(isinstance, self.shape, repeat(int)))
        object.__setattr__(self, "static", tuple(self.shape or ()) if numbers else None)
        object.__setattr__(self, "_key", (self.dtype, self.shape, _contents(self.value)))

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def size(self) -> int | None:
        shape = self.static
        return None if shape is None else math.prod(shape)

    @property
    def known(self) -> Array | None:
        """The value, if it depends on no dynamic dimension."""
        return None if self.value is None or self.value.dtype == object else self.value


def _contents(value: Array | None) -> Hashable:
    if value is None:
        return None
    return value.dtype, tuple(value.flat) if value.dtype == object else value.tobytes()


key_of: Callable[[Info], Hashable] = operator.attrgetter("_key")  # equal for infos that say the same


@functools.cache
def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


def info_of_array(array: Array) -> Info:
    return Info(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array if array.size <= SMALL else None)


def info_of_type(declared: TypeProto, name: str) -> Info:
    """A declared type. Dimensions share a symbol by name, but never within one tensor: exporters repeat '?'."""
    tensor = declared.tensor_type
    if not tensor.HasField("shape"):
        return Info(tensor.elem_type)
    shape: list[Dim] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif (label := str(dim.dim_param)).isidentifier() and label != "None" and symbol(label) not in shape:
            shape.append(symbol(label))
        else:
            shape.append(symbol(f"{name}[{axis}]"))
    return Info(tensor.elem_type, tuple(shape))


def type_of_info(info: Info) -> TypeProto:
    shape = None if info.shape is None else [d if isinstance(d, int) else str(d) for d in info.shape]
    return helper.make_tensor_type_proto(info.dtype, shape)


def is_external(tensor: Stored) -> bool:
    return isinstance(tensor, TensorProto) and tensor.data_location == TensorProto.EXTERNAL


@functools.cache
def _bits(dtype: int) -> int:
    packed = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
    return packed.get(TensorProto.DataType.Name(dtype), 8 * numpy_type(dtype).itemsize)


def byte_size(tensor: Stored) -> int:
    if not isinstance(tensor, TensorProto):
        return -(-tensor.size * _bits(helper.np_dtype_to_tensor_dtype(tensor.dtype)) // 8)
    return -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)


@dataclass(frozen=True)
class Storage:
    """Reads tensors, whose external data must lie in `folder`, or be linked from there into one of the `stores`.

    `stamps` has each data file under the name that the model uses, with its size and time when first seen.
    """

    folder: Path | None = None
    stores: tuple[Path, ...] = ()
    stamps: dict[Path, tuple[int, int]] = field(default_factory=dict, compare=False)

    @staticmethod
    def beside(model: Path) -> Storage:
        """For a model's file. As in ONNX Runtime, a model that is a link may have its data beside the real file.

        In a Hugging Face cache, snapshots link to the blobs of their repository, and those to the blobs of all.
        """
        folder = model.parent.resolve()
        repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
        caches = [each.parent for each in repositories if each.name.startswith("models--")]
        return Storage(folder, (model.resolve().parent, *(each / "blobs" for each in (*repositories, *caches))))

    def has_linked_data(self) -> bool:
        """`onnx.load` refuses a data file that is reached through a link, or has a second name."""
        return any(file.resolve() != file or is_linked(file) for file in self.stamps)

    def locate(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of an external tensor."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"the external data '{location}' of tensor '{tensor.name}'"
        if self.folder is None:
            raise InputError(f"{what} is not loaded; pass the model's path instead of a ModelProto")
        try:
            path = self.folder / location
            real = path.resolve()
            offset, length = int(entries.get("offset", 0)), byte_size(tensor)
            declared = int(entries.get("length", length))
            status = path.stat() if path.is_file() else None
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{what} has a malformed location, offset or length") from error
        except OSError as error:
            raise InputError(f"{what} cannot be read: {error.strerror}") from error
        if not real.is_relative_to(self.folder):
            if ".." in Path(location).parts or Path(location).is_absolute():
                raise InputError(f"{what} points outside the model's folder; export the model with its data beside it")
            if not any(map(real.is_relative_to, self.stores)):
                remedy = "if you trust that file, copy it in place of the link"
                raise InputError(f"{what} is a link that leads outside the model's folder; {remedy}")
        if status is None:
            raise InputError(f"{what} is missing: no file {from_here(path)}")
        if self.stamps.setdefault(path, stamp := (status.st_size, status.st_mtime_ns)) != stamp:
            raise InputError(f"{what} has changed since the model was loaded")
        if offset < 0 or declared < length or offset + length > status.st_size:
            raise InputError(f"{what} is truncated: {length} bytes are needed at offset {offset}")
        return path, offset, length

    def check(self, tensor: TensorProto) -> None:
        """Refuse a tensor whose data does not match what it declares."""
        count = math.prod(tensor.dims)
        if count > MAX_ELEMENTS or any(d < 0 for d in tensor.dims):
            raise InputError(
                f"tensor '{tensor.name}' declares the shape {list(tensor.dims)}; the limit is {MAX_ELEMENTS} elements"
            )
        if tensor.data_type not in helper.get_all_tensor_dtypes():
            raise InputError(f"tensor '{tensor.name}' has the unknown element type {tensor.data_type}")
        if is_external(tensor):
            self.locate(tensor)
        elif tensor.HasField("raw_data"):
            if len(tensor.raw_data) != byte_size(tensor):
                raise InputError(f"tensor '{tensor.name}' declares {count} elements but holds another amount of data")
        elif len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))) < min(count, byte_size(tensor)):
            raise InputError(f"tensor '{tensor.name}' declares {count} elements but holds fewer")

    def chunks(self, tensor: Stored) -> Iterator[bytes]:
        """The raw bytes of a tensor, streamed if it is external."""
        if not isinstance(tensor, TensorProto):
            if tensor.dtype in (np.float32, np.float16, np.int8) and np.little_endian:
                flat, count = tensor.reshape(-1), _CHUNK // tensor.itemsize
                yield from (flat[start : start + count].tobytes() for start in range(0, flat.size, count))
            else:
                yield numpy_helper.from_array(tensor).raw_data
        elif is_external(tensor):
            path, offset, length = self.locate(tensor)
            with path.open("rb") as stream:
                stream.seek(offset)
                for start in range(0, length, _CHUNK):
                    yield stream.read(min(_CHUNK, length - start))
        else:
            yield tensor.raw_data or numpy_helper.from_array(self.array(tensor)).raw_data

    def loaded(self, tensor: TensorProto) -> TensorProto:
        """The tensor with its data inside it."""
        if not is_external(tensor):
            return tensor
        copy = TensorProto()
        copy.CopyFrom(tensor)
        copy.ClearField("external_data")
        copy.ClearField("data_location")
        copy.raw_data = b"".join(self.chunks(tensor))
        return copy

    def array(self, tensor: Stored) -> Array:
        if not isinstance(tensor, TensorProto):
            return tensor
        try:
            return numpy_helper.to_array(self.loaded(tensor))
        except (ValueError, TypeError) as error:
            raise InputError(f"tensor '{tensor.name}' cannot be read: {brief(error)}") from error

    def info(self, tensor: Stored) -> Info:
        if not isinstance(tensor, TensorProto):
            return info_of_array(tensor)
        readable = math.prod(tensor.dims) <= SMALL and tensor.data_type != TensorProto.STRING
        return Info(tensor.data_type, tuple(tensor.dims), self.array(tensor) if readable else None)
