"""Findings, as `Findings.to_dict` gives them, for a terminal and as GitHub's workflow annotations."""

from __future__ import annotations

from rewriter.report import outcome
from rewriter.report.outcome import Record
from rewriter.report.terminal import percent, plain, table
from rewriter.report.text import advice_lines, finding_lines
from rewriter.text import counted

_LITTLE = 0.5  # of the FLOPs on the DLA or in INT8, below which "passed" would mislead


def _verdict(result: Record) -> str:
    errors = [finding for finding in result["findings"] if finding["severity"] == "error"]
    if fixable := sum(finding["fixable"] for finding in errors):
        return f"{counted(len(errors), 'error')}; `optimize` or `check --fix` fixes {fixable}"
    if errors:
        return counted(len(errors), "error")
    for key, place in (("dla", "on the DLA"), ("int8", "in INT8")):
        if result[key] and (share := result[key]["flops_share"]) is not None and share < _LITTLE:
            amount = f"only {percent(share)}" if share else "none"
            return f"passed, but {amount} of its FLOPs is predicted {place}"
    if any(finding["code"] == "worth-tuning" for finding in result["findings"]):
        return "passed, but it is worth tuning"
    return "passed"


def _placements(result: Record) -> list[str]:
    if (dla := result["dla"]) is None:
        return []
    setting = f"{result['target']}, TensorRT {dla['tensorrt_version']}, {result['precision']}"
    now = f"predicted for {setting}: {outcome.placement_text(dla)}; the limit is {dla['subgraph_limit']} subgraphs"
    later = {"optimize": dla["optimized"], "optimize --static": dla["optimized_static"]}
    return [now, *(f"predicted after {how}: {outcome.placement_text(then)}" for how, then in later.items() if then)]


def _precisions(result: Record) -> list[str]:
    if (int8 := result["int8"]) is None:
        return []
    now, later = outcome.int8_text(int8), outcome.int8_text(int8["optimized"] or int8)
    return [f"predicted: {now}", *([f"predicted after optimize: {later}"] if later != now else [])]


def _estimates(result: Record) -> list[str]:
    lines, span = [], outcome.estimated_range(result["estimate"])
    if span and any(finding["fixable"] for finding in result["findings"]):
        setting = result["target"] + (outcome.once_converted(result) or f", {result['precision']}")
        part = f" of {outcome.estimated_part(result)}" if result["estimate"].get("unknown") else ""
        lines.append(f"estimated speedup{part} after optimize for {setting}: {span} (cost model, not measured)")
    needs_the_user = any(each["severity"] == "error" and not each["fixable"] for each in result["findings"])
    if not needs_the_user and (slowest := outcome.slowest_line(result["estimate"])):
        lines.append(f"then {slowest}" if lines else slowest)
    return lines


def _is_settled(finding: Record) -> bool:
    """Whether it is a DLA's note that a rewrite elsewhere removes."""
    return bool(finding["severity"] == "note" and finding["fixable"] and finding["code"].startswith("dla-"))


def as_text(result: Record, verbose: bool = False) -> str:
    """The verdict, the outlook and the next commands come first, and then the findings."""
    outlook = [*_placements(result), *_precisions(result), *_estimates(result), *advice_lines(result["next"])]
    lines = [f"{result['model']}: {_verdict(result)}", *(f"  {line}" for line in outlook)]
    shown = [each for each in result["findings"] if verbose or not _is_settled(each)]
    lines += finding_lines(shown, verbose, f"{result['model']}: ")
    if mended := len(result["findings"]) - len(shown):
        lines.append(f"{result['model']}: note: the rewrites also settle {counted(mended, 'note')}; -v lists them")
    text = "\n".join(map(plain, lines))
    if verbose and result["int8"]:
        layers = ([each["node"], each["op"], each["precision"]] for each in result["int8"]["layers"])
        return f"{text}\n{table(['node', 'operator', 'predicted precision'], layers)}"
    if not verbose or not result["dla"]:
        return text
    rows = ([each["node"], each["op"], each["place"], ", ".join(each["codes"])] for each in result["dla"]["nodes"])
    return f"{text}\n{table(['node', 'operator', 'predicted place', 'why'], rows)}"


def annotation(level: str, path: str, title: str, message: str) -> str:
    """One workflow command. Nothing that a model names can end it or begin another."""

    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in plain(text))

    return f"::{level} file={escaped(path, '%:,')},title={escaped(title, '%:,')}::{escaped(message, '%')}"


def as_annotations(result: Record) -> str:
    levels, path = {"error": "error", "note": "notice"}, result["model"]
    lines = [annotation(levels[f["severity"]], path, f["code"], outcome.sentence(f)) for f in result["findings"]]
    return "\n".join(lines + [annotation("notice", path, "dla", line) for line in _placements(result)])
