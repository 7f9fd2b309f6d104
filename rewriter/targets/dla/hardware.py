"""The DLA's numeric limits, and what each TensorRT release offers on each chip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rewriter.config.choices import release
from rewriter.errors import InputError, unknown
from rewriter.graph.operators import Release

# Each limit's default and meaning. The sources are those of the rules that use it.
LIMITS = {
    "batch": (4096, "the largest batch"),
    "cbuf_bank_bytes": (32768, "the size of one bank of the convolution buffer (CBUF)"),
    "cbuf_banks": (16, "the banks that a convolution's weights and data share"),
    "cbuf_element_bytes": (2, "the size of one element of data in that buffer"),
    "channels": (8192, "the most input or output channels of a layer"),
    "dilation": (32, "the largest dilation of a convolution"),
    "dimension": (8192, "the largest size of an axis other than the batch"),
    "kernel": (32, "the largest height or width of a convolution's kernel"),
    "pad": (31, "the most padding of a convolution, which must also be smaller than its kernel"),
    "pool_pad": (7, "the most padding of a pool"),
    "pool_stride": (16, "the largest stride of a pool"),
    "pool_window": (8, "the largest height or width of a pool's window"),
    "resize_linear": (4, "the largest scale of a linear Resize"),
    "resize_nearest": (32, "the largest scale of a nearest Resize"),
    "softmax_axis": (1024, "the longest axis of a Softmax, unless all other axes but the batch have the size 1"),
    "stride": (8, "the largest stride of a convolution"),
    "subgraphs": (16, "the most DLA subgraphs (loadables) in one engine"),
}
_LEAST = {"cbuf_bank_bytes": 128, "cbuf_banks": 2, "pad": 0, "pool_pad": 0, "pool_window": 2}
_MOST = 2**31

# The default release, and the ranges that support the chip's DLA (TensorRT's release notes).
_RELEASES: dict[str, tuple[str, list[tuple[Release, Release]]]] = {
    "orin-dla": ("10.3", [((8, 4), (8, 6)), ((10, 0), (10, 7)), ((11, 4), (11, 4))]),
    "xavier-dla": ("8.5", [((8, 2), (8, 5))]),
}


@dataclass(frozen=True)
class Hardware:
    """One chip under one TensorRT release, in one precision."""

    orin: bool
    version: Release
    int8: bool
    limits: Mapping[str, int]

    @property
    def release(self) -> str:
        return _show(self.version)

    @property
    def has_slice(self) -> bool:
        return self.version >= ((8, 6) if self.int8 else (8, 4))

    @property
    def has_shuffle(self) -> bool:
        return self.orin and self.version >= (8, 5)

    @property
    def has_later_operators(self) -> bool:
        """Those that NVIDIA lists from 8.6.12, a release for DRIVE. JetPack went from 8.6.2 to 10."""
        return self.orin and self.version >= (10, 0)

    @property
    def has_pad(self) -> bool:
        return self.version >= (10, 4)

    @property
    def strongly_typed(self) -> bool:
        return self.version >= (11, 0)


def _show(version: Release) -> str:
    return f"{version[0]}.{version[1]}"


def _version(name: str, text: str | None) -> Release:
    default, ranges = _RELEASES[name]
    major, *rest = release(default if text is None else text)
    earliest = next((first[1] for first, _ in ranges if first[0] == major), 0)  # for a bare major version
    version = major, rest[0] if rest else earliest
    is_newer = name == "orin-dla" and version > ranges[-1][1]  # it is taken to do what the last one does
    if not is_newer and not any(first <= version <= last for first, last in ranges):
        known = ", ".join(_show(a) if a == b else f"{_show(a)} to {_show(b)}" for a, b in ranges)
        raise InputError(f"TensorRT {_show(version)} is not known to support {name}; these releases do: {known}")
    if version == (11, 4) and rest[1:2] == [0]:
        raise InputError(f"TensorRT 11.4.0 does not support {name}; 11.4.1 does")
    return version


def hardware(name: str, precision: str, tensorrt_version: str | None, overrides: Mapping[str, int]) -> Hardware:
    if precision not in ("fp16", "int8"):
        raise InputError(f"the DLA runs fp16 or int8, not {precision}")
    version, int8 = _version(name, tensorrt_version), precision == "int8"
    limits = {key: default for key, (default, _) in LIMITS.items()}
    if int8:
        limits["cbuf_element_bytes"] = 1
    if version < (8, 5):
        limits["subgraphs"] = 8
    if not isinstance(overrides, Mapping):
        raise InputError("the DLA limits must map names to whole numbers")
    for given, value in overrides.items():
        key = str(given).replace("-", "_")
        if key not in limits:
            raise unknown("DLA limit", str(given), limits)
        least = _LEAST.get(key, 1)
        if type(value) is not int or not least <= value <= _MOST:
            raise InputError(f"the DLA limit {key} must be a whole number from {least} to {_MOST}, not {value!r}")
        limits[key] = value
    return Hardware(name == "orin-dla", version, int8, limits)
