"""Text that is safe and tidy in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    """Text from a model, with all that could steer a terminal spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def shortened(name: str, width: int = 60) -> str:
    """A long name without its middle. Converters join the names of fused nodes, up to hundreds of characters."""
    half = (width - 3) // 2
    return name if len(name) <= width else f"{name[:half]}...{name[-half:]}"


def percent(share: float) -> str:
    """Only the whole is shown as 100%."""
    return f"{share if share >= 1 else min(share, 0.9999):.2%}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)).rstrip() for row in cells)
