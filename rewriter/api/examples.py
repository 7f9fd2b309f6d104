"""Runs the example that a pass carries."""

from __future__ import annotations

import re
from typing import Any

from onnx import ModelProto

from rewriter.api.optimize import optimize
from rewriter.errors import PassError, RewriterError, brief
from rewriter.graph import notation
from rewriter.pass_api import Example, Pass

_SETTINGS = ("target", "precision", "tensorrt_version", "dla_limits", "multiple", "mean")


def settings_of(rewrite: Pass, example: Example) -> dict[str, Any]:
    """The keywords of `optimize` that the example needs."""
    given = {key: value for key in _SETTINGS if (value := getattr(example, key)) is not None}
    return {"target": next(iter(rewrite.targets), "tensorrt")} | given


def _matches(stated: str, actual: str) -> bool:
    stated, actual = (re.sub(r"[\s;]", "", text) for text in (stated, actual))
    return re.fullmatch(".*".join(map(re.escape, stated.split("..."))), actual) is not None


def run_example(name: str, rewrite: Pass, example: Example, verify: bool = True) -> tuple[ModelProto, ModelProto]:
    """The model before and after an installed pass is forced on it. Raises unless the result is the stated one."""
    subject = f"the example of pass '{name}'"
    if not all(isinstance(text, str) for text in (example.inputs, example.before, example.after)):
        raise PassError(f"{subject} cannot be read: its `inputs`, `before` and `after` must be text")
    try:
        before = notation.parse(example.inputs, example.before, example.opset)
    except Exception as error:  # ONNX's parser, its checker and NumPy each have errors of their own
        raise PassError(f"{subject} cannot be read: {brief(error)}") from error
    try:
        result = optimize(before, passes=[name], force=True, verify=verify, **settings_of(rewrite, example))
    except RewriterError as error:
        raise PassError(f"{subject} fails: {error}") from error
    if not result.changed:
        reasons = [f"{each.message} [{each.code}]" for each in result.report.remarks if each.pass_name == name]
        raise PassError(f"{subject} is not rewritten: {'; '.join(reasons) or 'the pass proposes nothing'}")
    actual = "; ".join(line for line, _ in notation.written(result.model))
    if not _matches(example.after, actual):
        raise PassError(f"{subject} states another `after` than the pass gives, which is: {actual}")
    return before, result.model
