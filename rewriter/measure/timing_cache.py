"""The times of the kernels that TensorRT's builder has tried, kept between builds and between runs."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from polygraphy.util import LockFile

from rewriter.errors import InputError
from rewriter.files import replacing
from rewriter.measure.process import cache_folder


class TimingCache:
    """One file for each GPU and TensorRT version, which several processes may share. Its loss only costs time.

    The file is gzipped for the checksum, so that TensorRT never sees damaged data.
    """

    def __init__(self, gpu: str, version: str) -> None:
        name = re.sub(r"[^\w.]+", "-", f"{gpu} {version}")
        self.path = cache_folder() / "timing" / f"{name}.cache.gz"
        self._cache: Any = None  # outlives a build, since TensorRT 8.6 cannot read back all that it writes

    @contextmanager
    def used_by(self, config: Any) -> Iterator[None]:
        """Give the cache to a builder's configuration, and store what the block adds to it."""
        if self._cache is None:
            self._cache = self._stored(config)
        if self._cache is None or not config.set_timing_cache(self._cache, False):
            self._cache = config.create_timing_cache(b"")
            config.set_timing_cache(self._cache, False)
        yield
        with suppress(OSError, InputError):  # a full or read-only disk
            self._store(config)

    def _stored(self, config: Any) -> Any:
        """None if there is no usable file."""
        try:
            data = gzip.decompress(self.path.read_bytes())
        except (OSError, EOFError, zlib.error):
            return None
        return config.create_timing_cache(data)

    def _store(self, config: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with LockFile(str(self.path)):
            stored = self._stored(config)
            if stored is not None:
                self._cache.combine(stored, False)
            with replacing(self.path) as stream:
                stream.write(gzip.compress(bytes(self._cache.serialize()), compresslevel=1))
