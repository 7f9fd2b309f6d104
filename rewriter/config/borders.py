"""Reads what is asked of a model's inputs and outputs, as flags, settings and keywords give it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rewriter.errors import InputError

INPUT_TYPES, OUTPUT_TYPES, LAYOUTS = ("fp16", "bf16", "uint8"), ("fp16", "bf16", "int32"), ("nhwc",)
_CHOICES = {"input_type": INPUT_TYPES, "output_type": OUTPUT_TYPES, "input_layout": LAYOUTS}
KEYS = (*_CHOICES, "bgr", "mean", "std")


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def texts(key: str, value: Any) -> list[str]:
    """One text, or several."""
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, Sequence) or not all(isinstance(each, str) for each in listed):
        raise InputError(f"{flag(key)} takes text, or a list of texts, not {value!r}")
    return [each.strip() for each in listed]


def _parts(key: str, value: Any) -> list[str]:
    return [part.strip() for text in texts(key, value) for part in text.split(",") if part.strip()]


def _by_name(key: str, entries: Iterable[str], form: str) -> list[tuple[str, Any]]:
    """A name may contain colons, and may be in quotes as trtexec wants it then."""
    found = []
    for entry in entries:
        name, _, value = entry.rpartition(":")
        if not name.strip():
            raise InputError(f"cannot read {flag(key)} '{entry}': write NAME:{form}")
        found.append((name.strip().strip("'\""), value))
    return found


def _choice(key: str, name: str, value: Any) -> str:
    if not isinstance(value, str) or value.strip().lower() not in _CHOICES[key]:
        raise InputError(f"{flag(key)} cannot give '{name}' {value!r}; it takes {', '.join(_CHOICES[key])}")
    return value.strip().lower()


def _numbers(key: str, name: str, value: Any) -> list[float]:
    listed = value.strip(" []()").replace(",", " ").split() if isinstance(value, str) else value
    listed = listed if isinstance(listed, Iterable) else [listed]
    found = []
    for each in listed:
        try:
            number = float(each) if isinstance(each, str | numbers.Real) and not isinstance(each, bool) else math.nan
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (key == "std" and number <= 0):
            wanted = "numbers above 0" if key == "std" else "finite numbers"
            raise InputError(f"{flag(key)} takes {wanted} for '{name}', and {each!r} is none")
        found.append(number)
    if not found:
        raise InputError(f"{flag(key)} has no numbers for '{name}': write NAME:A,B,C")
    return found


def read(key: str, value: Any) -> Any:
    """The value of one of the `KEYS` as a plan stores it: a list of names for `bgr`, and else a mapping by name."""
    if key == "bgr":
        return list(dict.fromkeys(_parts(key, value)))
    convert: Callable[[str, str, Any], Any] = _choice if key in _CHOICES else _numbers
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif key in _CHOICES:
        pairs = _by_name(key, _parts(key, value), "|".join(_CHOICES[key]))
    else:
        pairs = _by_name(key, texts(key, value), "A,B,C")
    found: dict[str, Any] = {}
    for name, given in pairs:
        if found.setdefault(str(name), converted := convert(key, name, given)) != converted:
            raise InputError(f"{flag(key)} has two values for '{name}'")
    return found


def typed(key: str, value: Any, only: str | None = None) -> list[str]:
    """A value that `read` gave, as it follows its flag each time; or its part for one name."""
    names = [name for name in value if only in (None, name)]
    if key == "bgr":
        return names
    return [f"{name}:{value[name] if key in _CHOICES else ','.join(map(repr, value[name]))}" for name in names]
