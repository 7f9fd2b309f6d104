"""The errors that the library raises, each with the exit status that the command gives for it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress


class RewriterError(Exception):
    """Base of every error that the library raises on purpose."""

    status = 2


class InputError(RewriterError):
    """A model, file or option cannot be used."""


class PassError(RewriterError):
    """A pass raised an exception or broke the graph."""


class NotEquivalentError(RewriterError):
    """The rewritten model computes something else than the original."""

    status = 1


class UnverifiedError(RewriterError):
    """Equivalence could be neither shown nor disproved."""

    status = 3


class UnverifiedCleanupError(UnverifiedError):
    """Only steps that tidy lack evidence, so a run without their `passes` may do."""

    def __init__(self, message: str, passes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.passes = list(dict.fromkeys(passes))


class MeasureError(RewriterError):
    """No timing could be taken."""

    status = 3


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name outside a known set, suggesting the nearest one."""
    import difflib  # here, so that the command starts sooner

    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return InputError(f"unknown {kind} '{name}'; {hint}known: {', '.join(names) or 'none'}")


def without_folders(text: str) -> str:
    """Another program's message without this machine's folders, since reports are passed around.

    Only known folders go, as the names of nodes look like paths too.
    """
    import re
    import tempfile

    start = r"(?<![\w.~/:])"
    with suppress(OSError):  # there is no temporary folder, or the current one was deleted
        text = re.sub(rf"{re.escape(tempfile.gettempdir())}[/\\]trt-rewriter-\w+[/\\]?", "", text)
        for folder, short in ((os.getcwd(), ""), (os.path.expanduser("~"), "~/")):
            text = re.sub(start + re.escape(folder + os.sep), short, text)
    return re.sub(rf"{start}/\S*/(site-packages/|(?=[\w-]+\.(cc|cpp|cu|h|py)\b))", "", text)  # of the program itself


def brief(error: BaseException) -> str:
    """Another library's exception as one line."""
    text = " ".join(without_folders(str(error)).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


@contextmanager
def restated(
    caught: type[Exception] | tuple[type[Exception], ...], what: str, kind: type[Exception] = InputError
) -> Iterator[None]:
    """Raise another library's exception as ours: `what` went wrong, and then its cause."""
    try:
        yield
    except caught as error:
        raise kind(f"{what}: {getattr(error, 'strerror', None) or brief(error)}") from error
