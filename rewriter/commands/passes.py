"""`trt-rewriter passes`: what is installed, and what each pass does."""

from __future__ import annotations

import argparse
import itertools
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rewriter.errors import PassError, unknown
from rewriter.report.terminal import plain

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from rewriter.pass_api import Pass

_WIDEST = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a pass to show with its example, or a phase to list")
    parser.epilog = "Passes are listed in the order in which they run."


def _summary(entry: EntryPoint, rewrite: Pass) -> str:
    """With the package of a pass that is not built in."""
    is_outside = entry.dist is not None and entry.dist.name != "trt-rewriter"
    return f"{rewrite.summary} (from {entry.dist.name})".lstrip() if entry.dist and is_outside else rewrite.summary


def _wrapped(text: str, indent: str = "", hanging: int = 0) -> list[str]:
    width = max(40, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))
    later = indent + " " * hanging
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=later, break_on_hyphens=False)


def _pass_lines(name: str, entry: EntryPoint) -> Iterator[str]:
    from rewriter.api.descriptions import describe
    from rewriter.engine import discovery

    rewrite = discovery.load_pass(entry)
    found = describe(name, rewrite)
    yield from _wrapped(f"{name}: {_summary(entry, rewrite)}")
    for paragraph in found.text:
        is_item = paragraph.startswith("- ")
        yield from _wrapped(paragraph, hanging=2) if is_item else ["", *_wrapped(paragraph)]
    if found.example:
        yield from ["", *found.example]
    yield ""
    for label, fact in found.facts.items():
        yield from _wrapped(f"{label}: {fact}".replace("`", ""), hanging=2)
    if found.refusals:
        yield "Refusals:"
    for code, meaning in found.refusals.items():
        yield from _wrapped(f"{code}: {meaning}", "  ", hanging=2)


def _list(entries: Mapping[str, EntryPoint], only: str | None) -> int:
    """Print the passes under their phases, or those of one phase."""
    from rewriter.engine import discovery, phases

    rows, broken = [], []
    for name, entry in entries.items():
        try:
            found = discovery.load_pass(entry)
            rows.append((phases.place_of(name, found), phases.phase_of(name, found), name, _summary(entry, found)))
        except PassError as error:
            broken.append(str(error))
    rows = [row for row in sorted(rows) if only in (None, row[1])]
    width = max((len(name) for _, _, name, _ in rows), default=0)
    blocks = []
    for phase, members in itertools.groupby(rows, key=lambda row: row[1]):
        title = f"{phase}: {phases.phases()[phase].summary}" if phase else "In no phase, by their order"
        blocks.append([title, *(f"  {name.ljust(width)}  {summary}" for _, _, name, summary in members)])
    if not rows:
        blocks.append([f"No installed pass is in the phase {only}." if only else "No pass can be loaded."])
    blocks.append(broken or ["`trt-rewriter passes NAME` shows a pass with an example."])
    print("\n\n".join("\n".join(map(plain, block)) for block in blocks))
    return PassError.status if broken else 0


def run(args: argparse.Namespace) -> int:
    from rewriter.engine import discovery, phases

    entries = discovery.installed()
    if args.name in entries:
        print("\n".join(map(plain, _pass_lines(args.name, entries[args.name]))))
        return 0
    if args.name is not None and args.name not in phases.phases():
        raise unknown("pass", args.name, [*entries, *phases.phases()])
    return _list(entries, args.name)
