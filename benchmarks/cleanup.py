"""The nodes that `--passes cleanup` leaves, against those that onnxslim leaves without its fusions.

python benchmarks/cleanup.py [--no-verify] [NAME ...]

onnxslim runs with its defaults, except that `skip_fusion_patterns` names its patterns that begin with "Fusion".
Its constant folding, its removal of dead and doubled nodes, and its patterns that begin with "Elimination" stay on.
The status is 1 if a model is left with over 5% more nodes than that, or is not verified.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import sys

import models
import onnx

import rewriter

_MOST = 1.05


def nodes(model: onnx.ModelProto) -> int:
    """With those of subgraphs and functions."""
    pending, count = [model.graph.node, *(function.node for function in model.functions)], 0
    while pending:
        count += len(listed := pending.pop())
        pending += [attribute.g.node for node in listed for attribute in node.attribute if attribute.HasField("g")]
    return count


def after_onnxslim(name: str) -> int:
    """The count is kept beside the model, as onnxslim takes long on some."""
    path = models.fetch(name)
    kept, key = (
        path.with_suffix(".onnxslim.json"),
        f"{importlib.metadata.version('onnxslim')} {path.stat().st_mtime_ns}",
    )
    counts = json.loads(kept.read_text()) if kept.exists() else {}
    if key not in counts:
        import onnxslim
        from onnxslim.core.pattern.registry import get_fusion_patterns

        fusions = [pattern for pattern in get_fusion_patterns() if pattern.startswith("Fusion")]
        counts = {key: nodes(onnxslim.slim(onnx.load(path), skip_fusion_patterns=fusions))}
        kept.write_text(json.dumps(counts))
    return int(counts[key])


def row(name: str, verify: bool) -> tuple[str, bool]:
    """The line of the table, and whether the model meets the target."""
    theirs = after_onnxslim(name)
    try:
        result = rewriter.optimize(models.fetch(name), passes=["cleanup"], verify=verify)
    except rewriter.RewriterError as error:
        return f"| {name} | | | {theirs} | | {error} |", False
    report, ours = result.report.to_dict(), nodes(result.model)
    outcome = "not run"
    if verify:
        steps = report["rewrites"]
        alone = sum("region" in step["evidence"] for step in steps)
        outcome = f"{report['verification']['outcome']}; {alone} of {len(steps)} steps also alone"
    cells = [name, report["counts"]["nodes"][0], ours, theirs, f"{ours / theirs:.2f}", outcome]
    return f"| {' | '.join(map(str, cells))} |", ours <= _MOST * theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.SOURCES))
    parser.add_argument("--no-verify", action="store_true")
    args = parser.parse_args()
    print("| Model | Nodes | After cleanup | After onnxslim | Ratio | Verification |\n|---|---|---|---|---|---|")
    missed = 0
    for name in models.named(",".join(args.names)):
        line, is_met = row(name, not args.no_verify)
        print(line, flush=True)
        missed += not is_met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
