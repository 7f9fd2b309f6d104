"""Builds HTML in which every value is text, unless it was built here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from rewriter.report.terminal import plain

SHOWN = 12  # rows of a long table; the rest are folded


class Markup(str):
    """HTML that needs no escaping."""


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(plain(part)) for part in parts))


def tag(selector: str, *content: object, style: str = "") -> Markup:
    """`selector` is an element's name, and its classes after dots."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(classes), "style": style}
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in given.items() if value)
    return Markup(f"<{name}{attributes}>{join(content)}</{name}>")


def folded(title: str, *content: object) -> Markup:
    return tag("details", tag("summary", title), *content)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], kind: str, shown: int | None = None) -> Markup:
    if shown is not None and len(rows) > shown + 3:
        rest = folded(f"{len(rows) - shown} more", table(header, rows[shown:], kind))
        return join([table(header, rows[:shown], kind), rest])
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def section(title: str, *content: object) -> Markup:
    return tag("section", tag("h2", title), *content)
