"""What a run came to, in the sentences with which the terminal and the page both begin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rewriter.report.terminal import percent, shortened
from rewriter.text import counted, first_few

Record = Mapping[str, Any]
# The remarks that leave the user something to do. Any other says that a place is fine, or that a pass is not for it.
_OPEN = {
    "worth-tuning": "may be faster; --tune tells",
    "unknown-cost": "could not be judged, as sizes are unknown; give --shape",
    "unknown-layer": "could not be judged, as the time of a layer is unknown; --tune tells",
    "loses-at-a-shape": "would be faster at the first or the assumed shapes, but slower at others",
    "dla-subgraph-limit": "would need more DLA subgraphs than the limit",
}
INT8_LOST, RUNS_IN_FP32, ENGINE = "int8-lost", "runs-in-fp32", "engine"
_WARNINGS = {
    INT8_LOST: "INT8 is gone from layers that had it; see what is left",
    RUNS_IN_FP32: "The file is FP32, and this TensorRT will run it in FP32; --to-fp16 converts it",
}
_MUCH_LARGER, _MANY_BYTES = 1.2, 100_000  # a growth is named if it reaches both
_LOSSY = ("--to-fp16", "--to-bf16", "--calibration-cache", "--fit-int8")
_LEAST_SHARE = 0.05  # of the time, for a kind of work to be named
_KINDS = 3  # of operators, that are named for one reason
_REASONS = 3  # for falling back, that are named


def is_open(remark: Record) -> bool:
    return remark["code"] in _OPEN


def rewrites(report: Record) -> list[Record]:
    """The steps that do more than tidy."""
    return [step for step in report["rewrites"] if not step.get("tidies")]


def headline(report: Record) -> str:
    setting = f"{report['target']}, {report['precision']}"
    if applied := rewrites(report):
        return f"{counted(len(applied), 'rewrite')} applied for {setting}"
    if report["conversions"]:
        return f"No rewrite was applied for {setting}, but flags changed the model"
    return f"No rewrite was applied for {setting}{', but the model was cleaned up' if report['rewrites'] else ''}"


def blocked_line(report: Record) -> str:
    errors = [finding["code"] for finding in report["findings"] if finding["severity"] == "error"]
    if any(code == "parser" or code.startswith("build-") for code in errors):
        return "TensorRT cannot build the result as it is; see what is left"
    return ""


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e6:.2g} MB"


def growth_line(report: Record) -> str:
    before, after = report["bytes"]
    if after < max(before * _MUCH_LARGER, before + _MANY_BYTES):
        return ""
    return f"the model grows from {_megabytes(before)} to {_megabytes(after)}"


def warning_lines(report: Record) -> list[str]:
    """What a user would not expect of the result."""
    lines = [*(_WARNINGS.get(finding["code"], "") for finding in report["findings"]), growth_line(report)]
    lines += interface_lines(report)
    return [line for line in lines if line]


def changes(report: Record) -> list[tuple[str, str]]:
    """Each flag and pass that changed the model, and what it did."""
    summaries: dict[str, list[str]] = {}
    for step in rewrites(report):
        summaries.setdefault(step["pass"], []).append(step["summary"])
    required = {remark["pass"] for remark in report["remarks"] if remark["code"] == "required"}
    found = list(report["conversions"].items())
    if cleanup := report.get("cleanup"):
        before, after = cleanup["nodes"]
        first = next(step["summary"] for step in report["rewrites"] if step["tidies"])
        found.append(("cleanup", f"{before:,} to {after:,} nodes" if after != before else first))
    for name, listed in summaries.items():
        what = f"{len(listed)} places, the first: {listed[0]}" if listed[1:] else listed[0]
        found.append((name, f"{what}; TensorRT needs this to build the model" if name in required else what))
    return found


def measured_speedup(report: Record) -> Record | None:
    benchmark = report["benchmark"]
    return benchmark["runs"][0]["speedup"] if benchmark and benchmark["runs"] else None


def estimated_speedup(estimate: Record | None) -> float | None:
    before, after = estimate["us"] if estimate else (None, None)
    return before / after if before and after else None


def estimated_range(estimate: Record | None) -> str:
    """Such as "1.21x to 1.57x"; empty if there is no estimate. A stored report may have only the times."""
    if estimate is None or (middle := estimated_speedup(estimate)) is None:
        return ""
    speedup = estimate.get("speedup") or {}
    return " to ".join(dict.fromkeys(f"{speedup.get(end, middle):.2f}x" for end in ("low", "high")))


def whole_speedup(estimate: Record | None) -> float | None:
    """None if an unknown layer may take most of the time."""
    return None if estimate and estimate.get("unknown") else estimated_speedup(estimate)


def estimated_part(result: Record) -> str:
    """What the estimate covers."""
    unknown = result["estimate"].get("unknown")
    return f"all but {counted(len(unknown), 'unknown layer')}" if unknown else "the whole model"


def once_converted(result: Record) -> str:
    """The times of an FP32 file for a strongly typed engine are those after its conversion."""
    return " once it is converted to FP16" if result["precision"] == "fp32" else ""


def speed_line(report: Record) -> str:
    """A measurement if there is one, and else the estimate; empty if there is neither."""
    if speedup := measured_speedup(report):
        return f"measured speedup{once_converted(report)}: {speedup['value']:.2f}x"
    if report["tuning"]:
        return f"tuning: {report['tuning']['message']}"
    span = estimated_range(report["estimate"])
    if not span or not rewrites(report):
        return ""
    what = estimated_part(report) + once_converted(report)
    if report.get("interface"):
        what += ", against the new borders as plain nodes"
    return f"estimated speedup of {what}: {span} (from the cost model, not measured)"


def slowest_line(estimate: Record | None) -> str:
    parts = [each for each in (estimate["slowest"] if estimate else ()) if each["share"] >= _LEAST_SHARE]
    shares = "; ".join(f"{each['share']:.0%} {shortened(each['what'], 80)}" for each in parts)
    unknown = [f"{each['op']} '{shortened(each['node'], 40)}'" for each in (estimate or {}).get("unknown", ())]
    clauses = [f"the estimated time goes to: {shares}"] if shares else []
    if unknown:
        clauses.append(f"the time of {first_few(unknown)} is unknown, and is left out")
    return "; ".join(clauses)


def placement_text(placement: Record) -> str:
    return (
        f"{percent(placement['flops_share'])} of FLOPs on the DLA, {counted(placement['subgraphs'], 'DLA subgraph')}, "
        f"{counted(placement['fallbacks'], 'node')} on the GPU"
    )


def placements(report: Record) -> list[Record]:
    """The predicted placement before and after; none for a GPU."""
    dla = report["dla"]
    return [{key: values[side] for key, values in dla.items()} for side in (0, 1)] if dla else []


def int8_text(prediction: Record) -> str:
    layers = [each["precision"] == "int8" for each in prediction["layers"]]
    share = "" if prediction["flops_share"] is None else f", with {percent(prediction['flops_share'])} of the FLOPs"
    return f"{sum(layers)} of {counted(len(layers), 'layer')} in INT8{share}"


def effect_lines(report: Record) -> list[str]:
    if not (found := placements(report)):
        int8 = report.get("int8")
        return list(filter(None, [speed_line(report), int8 and f"predicted: {int8_text(int8)}"]))
    before, after = map(placement_text, found)
    if before == after:
        return [f"predicted: {after}"]
    return [f"predicted before: {before}", f"predicted after:  {after}"]


def _work(records: Iterable[Record]) -> int:
    return sum(each["flops"] for each in records)


def _fallback_line(nodes: Sequence[Record], total: int) -> str:
    """Nodes that break one rule, with the reason of the heaviest."""
    kinds = [f"{count} {op}" for op, count in Counter(node["op"] for node in nodes).most_common()]
    if kinds[_KINDS:]:
        kinds[_KINDS:] = ["others"]
    share = f" ({percent(_work(nodes) / total)} of FLOPs)" if _work(nodes) else ""
    why = max(nodes, key=lambda node: node["flops"])["reasons"][0]
    example = "" if all(node["reasons"][0] == why for node in nodes) else "for example, "
    fix = f"; fix: {why['advice']}" if why["advice"] else ""
    return f"on the GPU: {', '.join(kinds)}{share}: {example}{why['message']}{fix} [{why['code']}]"


def fallback_lines(placement: Record) -> list[str]:
    """The reasons for falling back that hold the most work."""
    by_code: dict[str, list[Record]] = {}
    for node in placement["fallback_nodes"]:
        by_code.setdefault(node["reasons"][0]["code"], []).append(node)
    ranked = sorted(by_code.values(), key=lambda nodes: (_work(nodes), len(nodes)), reverse=True)
    total = max(_work(placement["partition"]), _work(placement["fallback_nodes"]))
    lines = [_fallback_line(nodes, total) for nodes in ranked[:_REASONS]]
    if rest := sum(map(len, ranked[_REASONS:])):
        lines.append(f"on the GPU: {counted(rest, 'more node')}; -v and the HTML report list them all")
    return lines


def open_lines(remarks: Iterable[Record]) -> list[str]:
    """A line for each reason why rewrites were left that may be worth having."""
    places: dict[str, Counter[str]] = {}
    for remark in filter(is_open, remarks):
        places.setdefault(remark["code"], Counter())[remark["pass"]] += 1
    lines = []
    for code, counts in places.items():
        listed = ", ".join(f"{name} at {counted(count, 'place')}" for name, count in counts.most_common())
        lines.append(f"{listed} {_OPEN[code]} [{code}]")
    return lines


def sentence(finding: Record, whole: bool = True) -> str:
    node = finding["node"] if whole else shortened(finding["node"])
    where = f"{node}: " if node else ""
    fix = f"; fix: {finding['fix']}" if finding["fix"] else ""
    return f"{where}{finding['message']}{fix}"


def left_lines(report: Record) -> list[str]:
    """What still slows the model, beside the findings."""
    lines = [line for after in placements(report)[1:] for line in fallback_lines(after)]
    lines += [slowest_line(report["estimate"]), *open_lines(report["remarks"])]
    return [line for line in lines if line]


def notes(report: Record) -> list[str]:
    """Those that no finding says already."""
    said = {finding["message"] for finding in report["findings"]}
    return [note for note in report["notes"] if note not in said]


def comparison_rows(report: Record) -> list[list[object]]:
    """What, before, after."""
    rows: list[list[object]] = [[name.replace("_", " "), *pair] for name, pair in report["counts"].items()]
    if parser := report["parser"]:
        rows.append([f"parsed by {parser['engine']}", *("yes" if ok else "no" for ok in parser["parses"])])
        rows.append(["reshape layers", *("-" if n is None else n for n in parser["reshapes"])])
    if dla := report["dla"]:
        rows.append(["FLOPs on the DLA (predicted)", *map(percent, dla["flops_share"])])
        rows.append(["DLA subgraphs (predicted)", *dla["subgraphs"]])
    return rows


def is_lossy(report: Record) -> bool:
    return any(flag in report["conversions"] for flag in _LOSSY)


def verification_line(report: Record) -> str:
    if not (found := report["verification"]):
        return "not verified"
    scope = ", apart from the lossy conversion" if is_lossy(report) else ""
    return f"{found['outcome']}{scope}: {found['message']}"


def written_line(report: Record) -> str:
    written = report["written"]
    if not written:
        return ""
    if not (data := written["data"]):
        return f"wrote {written['model']}"
    needed = counted(len(data), "data file") if data[1:] else data[0]
    return f"wrote {written['model']}, which needs {needed} beside it"


def _border(entry: Record) -> str:
    shape = "x".join("?" if size is None else str(size) for size in entry["shape"] or ())
    order = ["NHWC"] * bool(entry.get("layout")) + ["BGR"] * bool(entry.get("bgr"))
    return " ".join(filter(None, [f"'{entry['name']}' is now {entry['type']}", shape, *order]))


def interface_lines(report: Record) -> list[str]:
    """The inputs and outputs that are no longer the original's."""
    interface, lines = report.get("interface") or {"inputs": [], "outputs": []}, []
    for entry in (each for each in interface["inputs"] if each["is_changed"]):
        numbers = [f"{key} {', '.join(f'{each:g}' for each in entry[key])}" for key in ("mean", "std") if entry[key]]
        lines.append(f"input {_border(entry)}" + (f"; the model applies {' and '.join(numbers)}" if numbers else ""))
    return lines + [f"output {_border(entry)}" for entry in interface["outputs"] if entry["is_changed"]]


def engine_line(report: Record) -> str:
    if not (engine := report.get("engine")):
        return ""
    where = f" on {engine['gpu']}" if engine["gpu"] else ""
    written = f"wrote {engine['file']} with {engine['engine']} {engine['version']}{where}; " if engine["file"] else ""
    return written + str(engine["message"])


def unused_line(report: Record) -> str:
    names = report["unused_data"]
    return f"safe to delete, as no model in the folder uses it any more: {', '.join(names)}" if names else ""
