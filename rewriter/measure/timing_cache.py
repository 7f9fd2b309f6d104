"""The times of the kernels that TensorRT's builder has tried, kept between builds and between runs."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from polygraphy.util import LockFile

from rewriter.errors import InputError
from rewriter.files import replacing
from rewriter.measure.process import cache_folder


class CacheFile:
    """One file for each GPU and TensorRT version. Its loss only costs time, so no failure is an error.

    It is gzipped for the checksum, so that TensorRT never sees damaged data.
    """

    def __init__(self, gpu: str, version: str) -> None:
        name = re.sub(r"[^\w.]+", "-", f"{gpu} {version}")
        self.path = cache_folder() / "timing" / f"{name}.cache.gz"

    def read(self) -> bytes:
        """Empty if there is no usable file."""
        try:
            return gzip.decompress(self.path.read_bytes())
        except (OSError, EOFError, zlib.error):
            return b""

    def update(self, merged: Callable[[bytes], bytes]) -> None:
        """Replace the content by what `merged` makes of it, while no other process does."""
        with suppress(OSError, InputError):  # a full or read-only disk
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with LockFile(str(self.path)), replacing(self.path) as stream:
                stream.write(gzip.compress(merged(self.read()), compresslevel=1))


class TimingCache:
    """The cache of a process that builds. It is merged into the file after each build."""

    def __init__(self, gpu: str, version: str) -> None:
        self._file = CacheFile(gpu, version)
        self._cache: Any = None  # outlives a build, since TensorRT 8.6 cannot read back all that it writes

    @contextmanager
    def used_by(self, config: Any) -> Iterator[None]:
        """Give the cache to a builder's configuration, and store what the block adds to it."""
        if self._cache is None:
            self._cache = config.create_timing_cache(self._file.read())
        if self._cache is None or not config.set_timing_cache(self._cache, False):
            self._cache = config.create_timing_cache(b"")
            config.set_timing_cache(self._cache, False)
        yield
        self._file.update(lambda stored: self._merged(config, stored))

    def _merged(self, config: Any, stored: bytes) -> bytes:
        other = config.create_timing_cache(stored) if stored else None
        if other is not None:
            self._cache.combine(other, False)
        return bytes(self._cache.serialize())
