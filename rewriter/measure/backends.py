"""Opens what does the timing."""

from __future__ import annotations

from collections.abc import Sequence

from rewriter.measure.jobs import Backend
from rewriter.measure.local import LocalBackend
from rewriter.measure.trtexec import TrtexecBackend


def open_backend(trtexec: Sequence[str] | None = None) -> Backend:
    """The installed TensorRT, or a trtexec command given as a list or as one string. Use it in a `with` block."""
    return LocalBackend() if trtexec is None else TrtexecBackend(trtexec)
