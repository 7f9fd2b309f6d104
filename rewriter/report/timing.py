"""A benchmark as text for the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rewriter.report.terminal import plain, table

_LAYERS_SHOWN = 25
_NAME_WIDTH = 56


def _duration(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.3f} ms"


def _rate(value: float | None, unit: float) -> str:
    return "-" if value is None else f"{value / unit:.{0 if value >= 100 * unit else 2}f}"


def _runs(runs: list[Mapping[str, Any]]) -> str:
    rows = []
    for run in runs:
        shapes = " ".join(f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in run["shapes"].items())
        row = [plain(shapes) or "-", *map(_duration, run["median_us"])]
        if speedup := run["speedup"]:
            row += [f"{speedup['value']:.2f}x", f"{speedup['low']:.3f} to {speedup['high']:.3f}"]
        rows.append(row)
    return table(["shapes", "A", "B", "speedup", "95% interval"] if runs[0]["speedup"] else ["shapes", "median"], rows)


def _outputs(benchmark: Mapping[str, Any]) -> str:
    if benchmark["outputs_agree"] is None:
        return "The engines' outputs were not compared."
    if benchmark["mismatch"] is None:
        return "The engines' outputs DIFFER: in names or shapes, or B's are not finite where A's are."
    verdict = "agree" if benchmark["outputs_agree"] else f"DIFFER by more than {benchmark['precision']} explains"
    return f"The engines' outputs {verdict}: relative L2 error {benchmark['mismatch']:.2g}."


def _label(layer: Mapping[str, Any]) -> str:
    nodes = layer["nodes"]
    text = plain(layer["name"] if layer["reformat"] or not nodes else nodes[0])
    text = text if len(text) <= _NAME_WIDTH else f"...{text[3 - _NAME_WIDTH :]}"
    return text + (f" and {len(nodes) - 1} more" if len(nodes) > 1 and not layer["reformat"] else "")


def _profile(profile: Mapping[str, Any], title: str) -> list[str]:
    layers = profile["layers"]
    if not layers:
        return [f"{title}: no times."]
    shown, rest = layers[:_LAYERS_SHOWN], layers[_LAYERS_SHOWN:]
    rows = [
        [
            str(number),
            _label(layer),
            _duration(layer["us"]),
            f"{layer['share']:.1%}",
            _rate(layer["flops_per_s"], 1e12),
            _rate(layer["bytes_per_s"], 1e9),
            "no (copy)" if layer["reformat"] else layer["tensor_cores"],
        ]
        for number, layer in enumerate(shown, 1)
    ]
    lines = [
        f"{title}, slowest first:",
        table(["#", "layer", "time", "share", "TFLOP/s", "GB/s", "Tensor Cores"], rows),
    ]
    if rest:
        lines.append(f"{len(rest)} more take {sum(layer['share'] for layer in rest):.1%}; --report FILE.json has all.")
    lines.append(f"Reformats and copies take {profile['reformat_share']:.1%} of the time.")
    evidence: dict[str, list[str]] = {}
    for number, layer in enumerate(shown, 1):
        if not layer["reformat"] and (layer["flops_per_s"] or layer["tensor_cores"] != "unknown"):
            evidence.setdefault(f"{layer['tensor_cores']}: {plain(layer['evidence'])}", []).append(str(number))
    lines += [f"Tensor Cores in #{', #'.join(numbers)}? {text}" for text, numbers in evidence.items()]
    return lines + [f"hint: {_label(layer)}: {layer['hint']}" for layer in layers if layer["hint"]]


def render(benchmark: Mapping[str, Any]) -> str:
    """`benchmark` is the result of `Benchmark.to_dict`."""
    backend, runs, profiles = benchmark["backend"], benchmark["runs"], benchmark["profiles"]
    if backend["version"] == "unknown":
        lines = [f"From {backend['engine']}'s files"]
    else:
        lines = [plain(f"{backend['gpu']}, {backend['engine']} {backend['version']}, {benchmark['precision']}")]
    if runs:
        lines.append(_runs(runs))
        lines += [_outputs(benchmark)] if runs[0]["speedup"] else []
    for profile, name in zip(profiles, "AB", strict=False):
        lines += ["", *_profile(profile, f"Layers of {name}" if len(profiles) > 1 else "Layers")]
    return "\n".join([*lines, *(f"note: {plain(note)}" for note in benchmark["notes"])])
