"""What rewriting costs in time and memory; docs/benchmarks.md has the results.

    python benchmarks/scale.py [--repeat N] [--peers | --peer NAME] [MODEL ...]

Each tool loads, rewrites and saves a model in a fresh process, without verification and without TensorRT's parser.
Time is the process's CPU time. Memory is its peak resident size, less that of the same tool on a model of four nodes.
Linux only.
"""

from __future__ import annotations

import argparse
import importlib
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

OURS, PEERS = "trt-rewriter", ("onnxslim", "onnxsim")
_NODES = (2_000, 20_000)
_PEER_SECONDS = 120


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    import_seconds: float
    written_bytes: int


def _job(tool: str) -> Callable[[str, str], object]:
    """Import a tool, and return its main job."""
    if tool == OURS:
        sys.modules.update(dict.fromkeys(("tensorrt", "tensorrt_rtx")))  # type: ignore[arg-type]  # as if not installed
        import rewriter
        from rewriter.engine import discovery

        discovery.select()
        optimize = rewriter.optimize
        return lambda source, output: optimize(source, verify=False).save(output)
    peer = importlib.import_module(tool)
    if tool == "onnxslim":
        return lambda source, output: peer.slim(source, output)
    return lambda source, output: onnx.save(peer.simplify(source)[0], output)


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _measure_here(tool: str, source: str, folder: str) -> None:
    job = _job(tool)
    start = time.process_time()
    job(source, f"{folder}/out.onnx")
    cost = [time.process_time(), _memory("VmHWM"), start, _size(Path(folder, "out.onnx"))]
    Path(folder, "cost.json").write_text(json.dumps(cost))


def _once(tool: str, source: Path) -> Cost | None:
    """None if a peer fails."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--child", tool, str(source), folder]
        try:
            subprocess.run(command, check=True, capture_output=tool != OURS, timeout=_PEER_SECONDS)
        except subprocess.SubprocessError:
            if tool == OURS:
                raise
            return None
        return Cost(*json.loads(Path(folder, "cost.json").read_text()))


def measure(tools: Iterable[str], source: Path, repeat: int) -> dict[str, Cost | None]:
    """Each tool's run with the median time. The tools take turns, so that a drift in speed meets them all."""
    runs: dict[str, list[Cost]] = {tool: [] for tool in tools}
    for turn in range(repeat):
        for tool, costs in runs.items():
            if len(costs) == turn and (cost := _once(tool, source)):
                costs.append(cost)
    return {
        tool: sorted(costs, key=lambda cost: cost.seconds)[repeat // 2] if len(costs) == repeat else None
        for tool, costs in runs.items()
    }


def chain(nodes: int) -> onnx.ModelProto:
    """Residual blocks of unaligned 1D convolutions: one region, as long as the model, for both lifting and padding."""
    random, made, weights = np.random.default_rng(0), [], []
    for i in range(nodes // 4):
        weights.append(numpy_helper.from_array(random.normal(0, 0.1, (45, 45, 3)).astype(np.float32), f"w{i}"))
        made += [
            helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[1, 1]),
            helper.make_node("Relu", [f"c{i}"], [f"r{i}"]),
            helper.make_node("Add", [f"r{i}", f"x{i}"], [f"a{i}"]),
            helper.make_node("Tanh", [f"a{i}"], [f"x{i + 1}"]),
        ]
    return _model(made, weights, [8, 45, 4096])


def region(nodes: int) -> onnx.ModelProto:
    """Thin 1D convolutions and Tanh in turn. Padding and both folds offer to rewrite all of it, in many ways."""
    random, made, weights = np.random.default_rng(0), [], []
    for i in range(nodes // 2):
        weights.append(numpy_helper.from_array(random.normal(0, 0.1, (12, 12, 3)).astype(np.float32), f"w{i}"))
        made += [
            helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[1, 1]),
            helper.make_node("Tanh", [f"c{i}"], [f"x{i + 1}"]),
        ]
    return _model(made, weights, [1, 12, 8])


def _model(nodes: list[NodeProto], weights: list[TensorProto], shape: list[int]) -> onnx.ModelProto:
    ends = nodes[0].input[0], nodes[-1].output[0]
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ends)
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


_MADE = {"chain": chain, "region": region}


def _row(name: str, path: Path, idle: Mapping[str, Cost], repeat: int) -> Cost:
    """Print a model's figures, and return our cost."""
    costs = measure(idle, path, repeat)
    used = {tool: cost.peak_bytes - idle[tool].peak_bytes for tool, cost in costs.items() if cost}
    ours = costs[OURS]
    assert ours is not None
    cells = [
        f"{c.seconds:.2f} ({c.seconds - c.import_seconds:.2f}) s, {used[tool] / 1e6:.0f} MB" if c else "fails"
        for tool, c in costs.items()
    ]
    ratio = used[OURS] / max(_size(path), ours.written_bytes)
    sizes = f"{_size(path) / 1e6:.1f} → {ours.written_bytes / 1e6:.1f}"
    print(f"| {name} | {sizes} | {ratio:.1f}x | {' | '.join(cells)} |", flush=True)
    return ours


def main() -> None:
    import models

    parser = argparse.ArgumentParser(description="What rewriting costs in time and memory.")
    parser.add_argument("names", metavar="MODEL", nargs="*", help="from models.py, 'chain' or 'region' (default: all)")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--peers", action="store_true", help="also measure onnxslim and onnxsim")
    parser.add_argument("--peer", choices=PEERS, help="also measure this one alone")
    args = parser.parse_args()
    tools = [OURS, *(peer for peer in PEERS if args.peers or peer == args.peer)]
    print(f"Python {platform.python_version()},", ", ".join(f"{name} {version(name)}" for name in (*tools, "onnx")))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(chain(4), Path(folder, "tiny.onnx"))
        idle = {tool: cost for tool, cost in measure(tools, Path(folder, "tiny.onnx"), args.repeat).items() if cost}
    print("On four nodes:", ", ".join(f"{t} {c.seconds:.2f} s, {c.peak_bytes / 1e6:.0f} MB" for t, c in idle.items()))
    print(f"\n| Model | MB in → out | Our memory | {' | '.join(idle)} |\n|---|--:|--:|{'--:|' * len(idle)}")
    growth = []
    for name in args.names or [*models.SOURCES, *_MADE]:
        if name not in _MADE:
            _row(name, models.fetch(name), idle, args.repeat)
            continue
        times = []
        for nodes in _NODES:
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(_MADE[name](nodes), path := Path(folder, f"{name}.onnx"))
                cost = _row(f"{name} of {nodes:,} nodes", path, idle, args.repeat)
            times.append((cost.seconds, cost.seconds - cost.import_seconds))
        whole, work = (large / small for small, large in zip(*times, strict=True))
        growth.append(
            f"A {name} of ten times the nodes takes {whole:.1f} times as long, or {work:.1f} without imports."
        )
    print("", *growth, sep="\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        _measure_here(*sys.argv[2:])
    else:
        main()
