"""The tuning cache: one trial to a line, so that an interrupted run loses none."""

from __future__ import annotations

import hashlib
import json
import math
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from rewriter.errors import InputError
from rewriter.files import PathLike, cache_folder, is_linked, read_text, write_text
from rewriter.tune.trials import MAY_PASS, Times, Trial

_HEADER = {"format": "trt-rewriter-tuning-cache", "version": 1}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def default_path() -> Path:
    return cache_folder() / "tuning-1.jsonl"


@dataclass(frozen=True)
class Setting:
    """All else that a time depends on. A trtexec `command` can name a host or a folder, so only its hash is kept."""

    gpu: str
    engine: str
    version: str
    target: str
    precision: str
    command: str

    @staticmethod
    def of(identity: Mapping[str, str], target: str, precision: str, trtexec: Sequence[str] | None) -> Setting:
        """The installed engine is its own target. Of a trtexec, only the run tells what it builds for."""
        gpu, engine, version = (identity[key] for key in ("gpu", "engine", "version"))
        if trtexec is None:
            return Setting(gpu, engine, version, engine, precision, "")
        return Setting(gpu, engine, version, target, precision, digest(list(trtexec)))

    def __str__(self) -> str:
        return f"{self.engine} {self.version} on {self.gpu} in {self.precision}"


def _times(values: Sequence[Any]) -> Times:
    times = Times(*map(float, values))
    if not all(0 < value < math.inf for value in times):
        raise ValueError("not a time")
    return times


def _is_header(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(json.loads(line) == _HEADER)
    return False


class Cache:
    """The whole file.

    A line is a trial with its setting, or one of the `listed` ones: a hash of setting and block, and three figures.
    """

    def __init__(self, path: PathLike | None) -> None:
        self.path = Path(path or default_path())
        self.trials: dict[Setting, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        self.listed: dict[str, Trial] = {}
        self._lock = threading.Lock()
        lines = read_text(self.path, errors="replace").split("\n") if self.path.exists() else []
        self._lines = [line for line in lines if line.strip()]
        if self._lines and not _is_header(self._lines[0]):
            raise InputError(f"{self.path} is not a tuning cache of this release; name another with --tune-cache")
        for line in self._lines[1:]:
            with suppress(ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError):  # it was cut short
                self._read(json.loads(line))

    def _read(self, record: Any) -> None:
        if isinstance(record, list):
            key, before, after, low = record
            self.listed[key] = Trial((_times((before, after, low, (before / after) ** 2 / low)),))
            return
        setting = Setting(*(str(record[each.name]) for each in fields(Setting)))
        key, times = str(record["key"]), tuple(map(_times, record["times"]))
        trial = Trial(times, float(record["seconds"]), str(record["problem"]), str(record["detail"]))
        if trial.times or trial.problem:
            earlier = self.trials[setting][key]
            earlier[:] = [*(each for each in earlier if each.problem not in MAY_PASS), trial]

    def open_to_add(self) -> None:
        """Writes the file afresh if it is new, is in another encoding, or has other names, which must not grow too."""
        if not self._lines or is_linked(self.path) or not self.path.read_bytes().startswith(b"{"):
            self._make_folder()
            write_text(self.path, "\n".join(self._lines or [json.dumps(_HEADER)]))
        self._append("")

    def add(self, setting: Setting, key: str, trial: Trial) -> None:
        with self._lock:
            self.trials[setting][key].append(trial)
            self._append("\n" + json.dumps({**asdict(setting), "key": key, **asdict(trial)}))

    def _make_folder(self) -> None:
        with suppress(OSError):  # writing the file then says why
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def _append(self, text: str) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        except OSError as error:
            raise InputError(
                f"cannot write the tuning cache {self.path}: {error.strerror}; use --tune-cache"
            ) from error


class Timings:
    """The cache's trials for one setting. `trtexec` is the command behind it, which the keys of lists depend on."""

    def __init__(self, cache: Cache, setting: Setting, trtexec: Sequence[str] | None = None) -> None:
        self._cache, self.setting = cache, setting
        self._trials = cache.trials[setting]
        hashed = {key: getattr(setting, key) for key in ("gpu", "engine", "version", "precision")}
        self._hashed = json.dumps({**hashed, "command": " ".join(trtexec or ())}, sort_keys=True)
        self.has_lists = bool(cache.listed)

    def get(self, key: str) -> list[Trial]:
        return list(self._trials.get(key, ()))

    def listed(self, before: str, after: str) -> list[Trial]:
        """By the signatures of a block with its real neighbours."""
        key = hashlib.sha256(f"{self._hashed}{before}{after}".encode()).hexdigest()[:24]
        return [self._cache.listed[key]] if key in self._cache.listed else []

    def add(self, key: str, trial: Trial) -> None:
        self._cache.add(self.setting, key, trial)

    def forget(self, *problems: str) -> None:
        """Have the trials that ended so made again."""
        for trials in self._trials.values():
            trials[:] = [trial for trial in trials if trial.problem not in problems]
