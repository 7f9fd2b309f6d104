"""A line on the terminal that shows that a long build or parse is alive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_TICK_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0
_SIZE = {"ncols": 80, "nrows": 24}  # tqdm shows nothing on a terminal that reports no size, as in a container


@contextmanager
def _ticking(tick: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def keep_time() -> None:
        while not done.wait(_TICK_SECONDS):
            tick()

    clock = threading.Thread(target=keep_time, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()


@contextmanager
def counting(label: str, total: int, shown: bool) -> Iterator[tqdm]:
    """A count of finished steps, with a clock that runs between them."""
    from tqdm import tqdm

    line = "{desc}: {n} of {total} done [{elapsed}]"
    bar = tqdm(desc=label, total=total, bar_format=line, leave=False, disable=not shown, **_SIZE)
    with bar, _ticking(bar.refresh):
        yield bar


@contextmanager
def waiting(label: str, shown: bool) -> Iterator[None]:
    """A clock for one step that cannot be counted. It appears only once the step has proved to be long."""
    if not shown:
        yield
        return
    from tqdm import tqdm

    bar = tqdm(desc=label, bar_format="{desc} [{elapsed}]", leave=False, delay=_PATIENCE_SECONDS, miniters=0, **_SIZE)
    with bar, _ticking(lambda: bar.update(0)):
        yield
