"""The tolerances that a user sets for outputs, as in Polygraphy."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from rewriter.errors import InputError, unknown

Tolerance: TypeAlias = float | Mapping[str, float]  # the key "" stands for every output that is not named
_DEFAULT = 1e-5  # Polygraphy's, for whichever of the two is not given


def parse_tolerances(texts: Iterable[str]) -> dict[str, float]:
    """From flags of the form X or NAME:X. The name may contain colons."""
    found = {}
    for text in texts:
        name, _, number = text.rpartition(":")
        try:
            found[name] = float(number)
        except ValueError as error:
            raise InputError(f"cannot read the tolerance '{text}': write 1e-3, or NAME:1e-3 for one output") from error
    return found


def _by_name(kind: str, given: Tolerance | None) -> dict[str, float]:
    if given is None:
        return {}
    values = dict(given) if isinstance(given, Mapping) else {"": given}
    for name, value in values.items():
        if not isinstance(name, str):
            raise InputError(f"the keys of {kind} must be names of outputs, not {name!r}")
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"{kind} must be a finite number of at least 0, not {value!r}")
    return {name: float(value) for name, value in values.items()}


@dataclass(frozen=True)
class Tolerances:
    """An element agrees if it is within `atol` of the reference's, or within `rtol` times its size."""

    rtol: Mapping[str, float] = field(default_factory=dict)
    atol: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def checked(rtol: Tolerance | None, atol: Tolerance | None, outputs: Collection[str]) -> Tolerances:
        found = Tolerances(_by_name("rtol", rtol), _by_name("atol", atol))
        for name in (*found.rtol, *found.atol):
            if name and name not in outputs:
                raise unknown("output", name, outputs)
        return found

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def of(self, output: str) -> tuple[float, float] | None:
        """The relative and the absolute tolerance; None if the user set neither for this output."""
        rtol = self.rtol.get(output, self.rtol.get(""))
        atol = self.atol.get(output, self.atol.get(""))
        if rtol is None and atol is None:
            return None
        return _DEFAULT if rtol is None else rtol, _DEFAULT if atol is None else atol
