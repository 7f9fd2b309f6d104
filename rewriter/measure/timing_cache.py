"""The times of the kernels that TensorRT's builder has tried, kept between builds and between runs."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewriter.errors import InputError
from rewriter.files import cache_folder, locked, replacing


class CacheFile:
    """One file for each GPU and TensorRT version. Its loss only costs time, so no failure is an error.

    A builder `level` has a file of its own, or the kernels of a cheap build would end up in the engines of later ones.
    It is gzipped for the checksum, so that TensorRT never sees damaged data.
    """

    def __init__(self, gpu: str, version: str, level: int | None = None, path: Path | None = None) -> None:
        name = re.sub(r"[^\w.]+", "-", f"{gpu} {version}" if level is None else f"{gpu} {version} level {level}")
        self.path = path or cache_folder() / "timing" / f"{name}.cache.gz"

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
            with locked(self.path.parent), replacing(self.path) as stream:
                stream.write(gzip.compress(merged(self.read()), compresslevel=1))


class TimingCache:
    """One build's use of the file.

    The cache is attached only by Polygraphy, from `copy`, and is read back from the configuration. With TensorRT 8.6,
    a cache that was attached after Polygraphy's own stayed empty.
    """

    def __init__(self, file: CacheFile, folder: Path) -> None:
        self._file, self._loaded = file, file.read()
        self.copy: str | None = None  # for `CreateConfig(load_timing_cache=...)`
        if self._loaded:
            self.copy = str(folder / "timing.cache")
            Path(self.copy).write_bytes(self._loaded)

    def store(self, config: Any) -> None:
        """Keep what the finished build has added."""
        self._file.update(lambda stored: self._merged(config, stored))

    def _merged(self, config: Any, stored: bytes) -> bytes:
        cache = config.get_timing_cache()
        if cache is None:  # TensorRT rejected the file; the next build starts afresh
            return b""
        if stored and stored != self._loaded:  # another process has written meanwhile
            other = config.create_timing_cache(stored)
            if other is not None:
                cache.combine(other, False)
        return bytes(cache.serialize())
