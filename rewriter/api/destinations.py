"""The files that a run writes, and those that it must leave alone."""

from __future__ import annotations

import os
from pathlib import Path

from rewriter.api.settings import Settings
from rewriter.errors import InputError
from rewriter.files import PathLike, entry, is_same_file, require_apart, require_writable
from rewriter.graph.data_files import is_our_data, is_unused, written_for
from rewriter.graph.model import Model
from rewriter.report.report import require_report_path

_IN_PLACE = (("-o", "MODEL"), ("--save-plan", "--plan"))


def _paths(values: dict[str, object]) -> dict[str, PathLike]:
    return {flag: value for flag, value in values.items() if isinstance(value, str | os.PathLike)}


def _written(settings: Settings) -> dict[str, PathLike]:
    return _paths(
        {
            "-o": settings.output,
            "--report": settings.report,
            "--save-plan": settings.save_plan,
            "--calibration-cache": settings.calibration_cache,
            "--save-engine": settings.save_engine,
        }
    )


def data_files(model: Model) -> dict[Path, str]:
    """The files of a model's external data, in the form that `require_apart` takes."""
    return dict.fromkeys(model.storage.stamps, "the external data of the input model")


def input_files(model: Model) -> dict[Path, str]:
    """Those, and the model's own file."""
    own = {} if model.path is None else {model.path: "the input model"}
    return own | data_files(model)


def unused_data(output: PathLike, source: Model) -> list[Path]:
    """The data files of ours, written for the output's name or read by this run, that no model beside it needs."""
    target = entry(output)
    read = (file for file in source.storage.stamps if file.parent == target.parent and is_our_data(file))
    return sorted(filter(is_unused, {*written_for(target), *read}))


def require_distinct(source: object, settings: Settings) -> None:
    """Refuse, before any work, what could not be written or would overwrite another file of this run."""
    written = _written(settings)
    others = {"MODEL": source, "--inputs": settings.inputs, "--plan": settings.plan}
    named = _paths({**others, "--tune-cache": settings.tune_cache}) | written
    for flag, path in written.items():
        if flag == "--report":
            require_report_path(path)
        require_writable(path)
        for other, taken in named.items():
            if other != flag and (flag, other) not in _IN_PLACE and is_same_file(path, taken):
                raise InputError(f"{flag} and {other} both name {path}")


def require_data_kept(model: Model, settings: Settings) -> None:
    for path in _written(settings).values():
        require_apart(path, data_files(model))
