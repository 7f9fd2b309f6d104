"""The settings that a plan records, and how they decide a replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rewriter.api import calibration
from rewriter.api.settings import Settings
from rewriter.config import borders
from rewriter.engine import discovery
from rewriter.engine.plan import Recording
from rewriter.errors import InputError
from rewriter.graph.inputs import shape_sets
from rewriter.graph.model import Model

_DECIDED = (
    "target",
    "precision",
    "multiple",
    "tensorrt_version",
    "dla_limits",
    "static",
    "outputs",
    "constant_weights",
    "fit_int8",
    "opset",
    *borders.KEYS,
)
_DEFAULTS = Settings()


def recorded(settings: Settings, model: Model) -> dict[str, Any]:
    """What a plan must keep for the passes to offer the same candidates again."""
    values: dict[str, Any] = {"target": settings.target, "precision": settings.precision, "revision": settings.revision}
    for key in ("multiple", "tensorrt_version", "dla_limits", "opset", "keep_fp32", *borders.KEYS):
        if getattr(settings, key):
            values[key] = getattr(settings, key)
    if settings.shapes:
        values["shapes"] = {name: list(shape) for name, shape in shape_sets(model, settings.shapes)[0].items() if shape}
    if settings.outputs:
        values["outputs"] = list(settings.outputs)
    for key in ("static", "constant_weights", "to_fp16", "to_bf16", "calibration_cache", "fit_int8"):
        if getattr(settings, key):
            values[key] = True
    return values


def overridden(asked: Settings, plan: Recording) -> list[str]:
    """The settings that were given, and that the plan decides otherwise."""
    given = {key: getattr(asked, key) for key in _DECIDED if getattr(asked, key)}
    return [key for key, value in given.items() if value not in (getattr(_DEFAULTS, key), plan.settings.get(key))]


def replaying(asked: Settings, plan: Recording) -> Settings:
    """The settings under which the plan was made. Its passes are taken from the given objects, or else installed."""
    calibration.require_as_planned(asked, plan)
    decided = {key: plan.settings.get(key, getattr(_DEFAULTS, key)) for key in _DECIDED}
    given = discovery.objects(asked.passes)
    decided |= {key: borders.read(key, decided[key]) for key in borders.KEYS}
    converted = {
        key: getattr(asked, key) if asked.narrowing else plan.settings.get(key, False) for key in ("to_fp16", "to_bf16")
    }
    kept = [*borders.texts("keep_fp32", plan.settings.get("keep_fp32", ())), *asked.keep_fp32]
    if kept and not any(converted.values()):
        raise InputError(
            "--keep-fp32 spares nodes from a conversion, and the plan has none; give --to-fp16 or --to-bf16"
        )
    return replace(
        asked,
        **decided,
        **converted,
        keep_fp32=list(dict.fromkeys(kept)),
        passes=[given.get(step.pass_name, step.pass_name) for step in plan.steps],
        skip=(),
        revision=plan.settings.get("revision", 1),
        shapes=plan.settings.get("shapes"),
    )
