"""A line on the terminal that shows that a long build is alive."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def counting(label: str, total: int, shown: bool) -> Iterator[tqdm]:
    """A count of finished steps, with a clock that runs between them."""
    done = threading.Event()
    line = "{desc}: {n} of {total} done [{elapsed}]"
    with tqdm(desc=label, total=total, bar_format=line, leave=False, disable=not shown) as bar:

        def tick() -> None:
            while not done.wait(1):
                bar.refresh()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            done.set()
            clock.join()
