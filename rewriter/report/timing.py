"""A benchmark as text for the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rewriter.report.terminal import plain, table

_LAYERS_SHOWN = 25
_NAME_WIDTH = 56
_KINDS = {
    "yes": "on Tensor Cores",
    "no": "in kernels without Tensor Cores",
    "copy": "in reformats and copies",
    "unknown": "in other layers",
}


def duration(us: float, micro: str = "u") -> str:
    return f"{us:.1f} {micro}s" if us < 1000 else f"{us / 1000:.3f} ms"


def _rate(value: float | None, unit: float) -> str:
    return "-" if value is None else f"{value / unit:.{0 if value >= 100 * unit else 2}f}"


def run_cells(run: Mapping[str, Any], micro: str = "u") -> list[str]:
    """The shapes, each model's time and, of two, the speedup and its interval."""
    shapes = " ".join(f"{name}:{'x'.join(map(str, shape)) or 'scalar'}" for name, shape in run["shapes"].items())
    cells = [shapes or "-", *(duration(us, micro) for us in run["median_us"])]
    if speedup := run["speedup"]:
        cells += [f"{speedup['value']:.2f}x", f"{speedup['low']:.3f} to {speedup['high']:.3f}"]
    return cells


def _runs(runs: list[Mapping[str, Any]]) -> str:
    rows = map(run_cells, runs)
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
    if len(nodes) > 1 and not layer["reformat"]:
        return f"{text} and {len(nodes) - 1} more"
    return text


def _is_judged_by_rate(layer: Mapping[str, Any]) -> bool:
    return layer["tensor_cores"] == "yes" and not layer["evidence"].startswith("kernel ")


def _tensor_cores(layer: Mapping[str, Any]) -> str:
    if layer["reformat"]:
        return "copy"
    if _is_judged_by_rate(layer):
        return "yes*"
    return "-" if layer["tensor_cores"] == "unknown" else str(layer["tensor_cores"])


def _shares(layers: Sequence[Mapping[str, Any]]) -> str:
    shares = dict.fromkeys(_KINDS.values(), 0.0)
    for layer in layers:
        shares[_KINDS["copy" if layer["reformat"] else layer["tensor_cores"]]] += layer["share"]
    return ", ".join(f"{share:.1%} {kind}" for kind, share in shares.items() if share)


def _profile(profile: Mapping[str, Any], title: str) -> list[str]:
    layers = profile["layers"]
    if not any(layer["share"] for layer in layers):
        return [f"{title}: no times."]
    shown, rest = layers[:_LAYERS_SHOWN], layers[_LAYERS_SHOWN:]
    rows = [
        [
            _label(layer),
            duration(layer["us"]),
            f"{layer['share']:.1%}",
            _rate(layer["flops_per_s"], 1e12),
            _rate(layer["bytes_per_s"], 1e9),
            _tensor_cores(layer),
        ]
        for layer in shown
    ]
    if rest:
        us, share = sum(layer["us"] for layer in rest), sum(layer["share"] for layer in rest)
        rows.append([f"({len(rest)} more)", duration(us), f"{share:.1%}", "", "", ""])
    return [f"{title}: {_shares(layers)}.", table(["layer", "time", "share", "TFLOP/s", "GB/s", "Tensor Cores"], rows)]


def _footnotes(profiles: Sequence[Mapping[str, Any]]) -> list[str]:
    """What holds for all the tables, said once."""
    shown = [layer for profile in profiles for layer in profile["layers"][:_LAYERS_SHOWN]]
    legend = "Tensor Cores are told by the kernel's name"
    if any(map(_is_judged_by_rate, shown)):
        legend += ", or (*) by a rate that the card cannot reach without them"
    lines = [f"{legend}. --report FILE.json has every layer, with its evidence."]
    for profile, name in zip(profiles, "AB", strict=False):
        prefix = f"hint for {name}" if len(profiles) > 1 else "hint"
        lines += [f"{prefix}: {_label(layer)}: {layer['hint']}" for layer in profile["layers"] if layer["hint"]]
    return lines


def render(benchmark: Mapping[str, Any]) -> str:
    """`benchmark` is the result of `Benchmark.to_dict`."""
    backend, runs, profiles = benchmark["backend"], benchmark["runs"], benchmark["profiles"]
    if backend["version"] == "unknown":
        lines = [f"From {backend['engine']}'s files"]
    else:
        lines = [plain(f"{backend['gpu']}, {backend['engine']} {backend['version']}, {benchmark['precision']}")]
    if runs:
        lines.append(_runs(runs))
        if runs[0]["speedup"]:
            lines.append(_outputs(benchmark))
    for profile, name in zip(profiles, "AB", strict=False):
        lines += ["", *_profile(profile, f"Time of {name}" if len(profiles) > 1 else "Time")]
    if profiles:
        lines += ["", *_footnotes(profiles)]
    return "\n".join([*lines, *(f"note: {plain(note)}" for note in benchmark["notes"])])
