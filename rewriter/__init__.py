"""Exact, verified rewrites that make ONNX models faster under TensorRT.

The names here and in `rewriter.pass_api` are the public interface; every other module may change.
"""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType

from rewriter.errors import InputError, MeasureError, NotEquivalentError, PassError, RewriterError, UnverifiedError
from rewriter.version import __version__

TYPE_CHECKING = False  # importing `typing` would widen the moment in which Ctrl-C gives a traceback
if TYPE_CHECKING:
    from typing import Any

    from rewriter.api.check import check
    from rewriter.api.optimize import optimize
    from rewriter.api.result import Result
    from rewriter.engine.plan import Plan
    from rewriter.measure.bench import bench
    from rewriter.verify.models import verify

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "MeasureError",
    "NotEquivalentError",
    "PassError",
    "Plan",
    "Result",
    "RewriterError",
    "UnverifiedError",
    "__version__",
    "bench",
    "check",
    "optimize",
    "verify",
]
# Imported on first use, so that `--help` and the hook load only what they need.
_LAZY = {
    "Plan": "engine.plan",
    "Result": "api.result",
    "bench": "measure.bench",
    "check": "api.check",
    "optimize": "api.optimize",
    "verify": "verify.models",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rewriter' has no attribute '{name}'")
        return getattr(importlib.import_module(f"rewriter.{_LAZY[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the subpackage `verify` must not hide the function of that name."""
        if not (name in _LAZY and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
