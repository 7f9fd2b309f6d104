"""Whether a commit of a model would hold its external data too."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rewriter.files import entry, from_here
from rewriter.graph.data_files import is_our_data
from rewriter.graph.model import Model
from rewriter.report.records import Finding

CODE = "untracked-data"


def _staged(paths: Sequence[Path]) -> list[bool]:
    """Which files Git's index holds with their content; `git add -N` gives none. Nothing, outside a repository."""
    # A hook may be given GIT_DIR, and Git then takes the current folder for the top of the working tree.
    folder = Path.cwd() if "GIT_DIR" in os.environ else paths[0].parent
    try:
        names = "".join(f":./{Path(os.path.relpath(path, folder)).as_posix()}\n" for path in paths)
        command = ["git", "cat-file", "--batch-check=%(objectsize)"]
        done = subprocess.run(command, input=os.fsencode(names), cwd=folder, capture_output=True, check=True)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return []
    return [size.isdigit() and int(size) > 0 for size in done.stdout.splitlines()]


def untracked_data(model: Model, fixing: bool) -> list[Finding]:
    """A finding for each data file that Git lacks though it has the model.

    Another tool's data may be kept outside Git on purpose, so that is an error only where models are being fixed.
    """
    files = list(model.storage.stamps)
    if model.path is None or not files:
        return []
    staged = _staged([entry(model.path), *files])
    if not staged or not staged[0]:
        return []
    found = []
    for file, is_staged in zip(files, staged[1:], strict=False):
        if not is_staged:
            name = str(from_here(file))
            severity = "error" if fixing or is_our_data(file) else "note"
            message = f"Git has the model but not its data file {name}, without which it cannot be loaded"
            found.append(Finding(CODE, severity, "", message, shlex.join(["git", "add", "-f", "--", name])))
    return found
