"""Building apart from timing, for speed.py: engines are kept as WORK/engines/SHA256.engine, by their model's hash.

Run as a module, this is the worker that times them.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from variants import Cell

from rewriter.errors import MeasureError, brief
from rewriter.files import replacing
from rewriter.measure import worker
from rewriter.measure.channel import Channel, serve
from rewriter.measure.cuda import Cuda
from rewriter.measure.jobs import Job
from rewriter.measure.process import installed_engines


def engine_path(work: Path, sha256: str) -> Path:
    return work / "engines" / f"{sha256}.engine"


def _own_cache(cell: Cell) -> Path:
    """This process's timing cache for a model. It starts as a copy of the fullest that the model has so far."""
    own = cell.folder / "caches" / f"{os.getpid()}.cache.gz"
    earlier = list(own.parent.glob("*.cache.gz"))
    if earlier and not own.exists():
        shutil.copy(max(earlier, key=lambda path: path.stat().st_size), own)
    return own


def _build(builder: Any, cell: Cell, variant: str) -> str:
    """Returns what became of it."""
    facts = cell.variants().get(variant, {})
    if "sha256" not in facts:
        return "was not prepared"
    stored, sets = engine_path(cell.work, facts["sha256"]), cell.shape_sets()
    if stored.exists():
        return "is built already"
    if builder.cache_file:
        builder.cache_file.path = _own_cache(cell)
    started = time.monotonic()
    try:
        serialized = builder.build(cell.path(variant), Job((), tuple(sets)), [{} for _ in sets])
    except Exception as error:
        return f"failed after {time.monotonic() - started:.0f} s: {brief(error)}"
    with replacing(stored) as stream:
        stream.write(bytes(serialized))
    cached = len(builder.cache_file.read()) if builder.cache_file else 0
    return f"built in {time.monotonic() - started:.0f} s; the timing cache has {cached} bytes"


def build_queue(work: Path, queue: list[str], level: int | None = None) -> None:
    """Builds, in this process, each entry COLUMN/MODEL:VARIANT,... that no other has claimed in WORK/claims."""
    engine = next(iter(installed_engines()), None)
    if engine is None:
        raise MeasureError("TensorRT is not installed")
    if engine == "tensorrt-rtx":
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    from rewriter.measure.builder import Builder  # Polygraphy reads that variable as it is imported

    builder = Builder(engine, "any GPU", level)  # `_build` chooses the cache's file
    (work / "engines").mkdir(parents=True, exist_ok=True)
    for entry in queue:
        try:
            (work / "claims" / entry).mkdir(parents=True)
        except FileExistsError:
            continue
        place, _, names = entry.partition(":")
        column, _, model = place.partition("/")
        cell = Cell(work, model, column)
        for variant in names.split(",") if names else cell.variants():
            print(f"{model} {column} {variant} {_build(builder, cell, variant)}")


def load(path: Path, *_: object) -> bytes:
    """Stands in for `Builder.build`. `path` is WORK/COLUMN/MODEL/VARIANT.onnx."""
    return engine_path(path.parents[2], hashlib.sha256(path.read_bytes()).hexdigest()).read_bytes()


def _time_stored(channel: Channel) -> None:
    cuda = Cuda()
    from rewriter.measure.builder import Builder

    builder: Any = Builder(sys.argv[1])
    builder.build = load
    worker.work(channel, builder, cuda)


if __name__ == "__main__":
    serve(_time_stored)
