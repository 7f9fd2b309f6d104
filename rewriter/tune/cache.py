"""Timings of candidates, kept one to a line so that an interrupted run loses none."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rewriter.errors import InputError
from rewriter.files import PathLike, cache_folder, is_linked, read_text, write_text

_HEADER = json.dumps({"format": "trt-rewriter-tuning-cache", "version": 1})


@dataclass(frozen=True)
class Trial:
    before_us: float = 0
    after_us: float = 0
    low: float = 0  # the lower end of the speedup's 95% interval
    problem: str = ""  # a remark's code, if there are no times
    detail: str = ""


def default_path() -> Path:
    return cache_folder() / "tuning-1.jsonl"


class Cache:
    """`setting` is all else that a time depends on: the GPU, the TensorRT version and the precision."""

    def __init__(self, path: PathLike | None, setting: Mapping[str, str]) -> None:
        self._path, self._setting = Path(path or default_path()), json.dumps(setting, sort_keys=True)
        self._trials: dict[str, Trial] = {}
        lines = read_text(self._path, errors="replace").splitlines() if self._path.exists() else []
        if lines and lines[0] != _HEADER:
            raise InputError(f"{self._path} is not a tuning cache of this release; name another with --tune-cache")
        for line in lines[1:]:
            with suppress(ValueError, TypeError):  # a line that an interruption cut short
                key, before, after, low = json.loads(line)
                self._trials[key] = Trial(float(before), float(after), float(low))
        if is_linked(self._path):  # what is appended must not reach the file's other names
            write_text(self._path, "\n".join(lines))
        self._append("" if lines else _HEADER)

    def key(self, before: str, after: str) -> str:
        return hashlib.sha256(f"{self._setting}{before}{after}".encode()).hexdigest()[:24]

    def get(self, key: str) -> Trial | None:
        return self._trials.get(key)

    def update(self, trials: Mapping[str, Trial]) -> None:
        """Failures are remembered for this run only: their cause may pass."""
        self._trials.update(trials)
        timed = [(key, t.before_us, t.after_us, t.low) for key, t in trials.items() if not t.problem]
        self._append("".join(f"\n{json.dumps(entry)}" for entry in timed))

    def _append(self, text: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        except OSError as error:
            raise InputError(
                f"cannot write the tuning cache {self._path}: {error.strerror}; use --tune-cache"
            ) from error
