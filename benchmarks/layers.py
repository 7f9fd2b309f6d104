"""Time single layers and their rewrites on the GPU: the measurements behind rewriter/targets/gpu/rates.toml.

    python benchmarks/layers.py OUT.json [SWEEP ...]

Each case is a convolution between two 1x1 convolutions, so that it reads and writes TensorRT's own formats. It is timed
as it is, and with every candidate that a pass offers for it.
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import rewriter
from rewriter.api.settings import Settings
from rewriter.engine import discovery, driver
from rewriter.engine.fingerprint import fingerprint
from rewriter.engine.plan import Plan, Recording
from rewriter.engine.site import Site
from rewriter.graph.load import load
from rewriter.measure.backends import open_backend
from rewriter.measure.jobs import Backend, Job
from rewriter.report.records import Step


@dataclass(frozen=True)
class Case:
    inputs: int
    outputs: int
    kernel: tuple[int, ...]
    size: tuple[int, ...]  # the batch, then the spatial axes
    stride: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    rewrite: str = ""  # the pass whose candidates are timed too
    first: bool = False  # reads the model's input, as a stem does
    dilation: int = 1

    def model(self) -> onnx.ModelProto:
        random, rank = np.random.default_rng(0), len(self.kernel)
        strides, weights, nodes = self.stride or (1,) * rank, [], []

        def layer(op: str, name: str, source: str, shape: tuple[int, ...], outputs: int, **attributes: object) -> None:
            for suffix, dims in (("w", shape), ("b", (outputs,))):
                values = random.standard_normal(dims, np.float32) / math.sqrt(math.prod(shape[1:]))
                weights.append(numpy_helper.from_array(values.astype(np.float16), name + suffix))
            nodes.append(helper.make_node(op, [source, name + "w", name + "b"], [name + "c"], name, **attributes))
            nodes.append(helper.make_node("Relu", [name + "c"], [name]))

        ones = (1,) * rank
        if not self.first:
            layer("Conv", "before", "x", (self.inputs, 16, *ones), self.inputs)
        channels = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        spans = [(k - 1) * self.dilation + 1 for k in self.kernel]
        pads = [max(span - s + (not self.transposed), 0) // 2 for span, s in zip(spans, strides, strict=True)] * 2
        shape, op = (channels[0], channels[1] // self.groups, *self.kernel), "Conv" + "Transpose" * self.transposed
        layer(
            op,
            "layer",
            "x" if self.first else "before",
            shape,
            self.outputs,
            strides=strides,
            pads=pads,
            dilations=[self.dilation] * rank,
            group=self.groups,
        )
        layer("Conv", "after", "layer", (16, self.outputs, *ones), 16)
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT16, self.shape)
        y = helper.make_tensor_value_info("after", TensorProto.FLOAT16, [None] * (rank + 2))
        graph = helper.make_graph(nodes, "case", [x], [y], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size[0], self.inputs if self.first else 16, *self.size[1:])


def channels() -> Iterator[Case]:
    for size, kernel in (((8, 112, 112), (3, 3)), ((1, 28, 28), (3, 3)), ((8, 112, 112), (1, 1))):
        for c in (
            4,
            8,
            12,
            16,
            20,
            24,
            30,
            32,
            40,
            45,
            48,
            58,
            64,
            90,
            96,
            116,
            120,
            128,
            144,
            160,
            179,
            184,
            192,
            256,
        ):
            yield Case(c, c, kernel, size)
        for c in (1, 2, 3, 4, 6, 8, 12, 16, 24, 33, 45, 46):
            yield from (Case(c, 64, kernel, size), Case(64, c, kernel, size))
    for c in (8, 16, 30, 32, 45, 48, 64):
        yield Case(c, c, (3, 3, 3), (2, 16, 56, 56))


def kernels() -> Iterator[Case]:
    for c, k in itertools.product(
        (8, 64), ((1, 7), (1, 31), (1, 33), (1, 63), (1, 65), (5, 5), (7, 7), (9, 9), (3, 11))
    ):
        yield Case(c, c, k, (4, 64, 256))


def dilations() -> Iterator[Case]:
    for channels, length in ((32, 131072), (64, 32768), (128, 4096)):
        for k, d in ((7, 3), (7, 8), (7, 12), (5, 16), (3, 16), (3, 32), (3, 128)):
            yield Case(channels, channels, (k,), (1, length), rewrite="fold-dilation", dilation=d)


def groups() -> Iterator[Case]:
    for c, side in ((128, 56), (512, 14)):
        for width, batch in itertools.product((1, 4, 8, 16, 32, 64, c), (32, 1)):
            yield Case(c, c, (3, 3), (batch, side, side), groups=c // width)


def strides() -> Iterator[Case]:
    for batch in (32, 1):
        yield Case(3, 64, (7, 7), (batch, 224, 224), (2, 2), rewrite="fold-stride", first=True)
    for case in (
        (3, 16, (3, 3), (4, 640, 640), (2, 2)),
        (3, 384, (16, 16), (8, 224, 224), (16, 16)),
        (3, 48, (1, 7, 7), (4, 16, 112, 112), (1, 2, 2)),
        (1, 512, (512,), (4, 160000), (128,)),
        (1, 512, (10,), (4, 160000), (5,)),
    ):
        yield Case(*case, rewrite="fold-stride", first=True)
    for c in (16, 64):
        yield Case(c, 2 * c, (3, 3), (8, 112, 112), (2, 2), rewrite="fold-stride")


def widths() -> Iterator[Case]:
    for c, k in ((4, 3), (8, 3), (16, 3), (32, 3), (8, 7)):
        yield Case(c, c, (k, k), (8, 112, 112), rewrite="fold-width")
    for c in (8, 32):
        yield Case(c, c, (7,), (1, 131072), rewrite="fold-width")


def transposed() -> Iterator[Case]:
    for case in (
        (24, 24, (2, 2), (4, 160, 160), (2, 2)),
        (24, 1, (2, 2), (4, 320, 320), (2, 2)),
        (128, 64, (2, 2), (8, 56, 56), (2, 2)),
        (128, 64, (4, 4), (8, 56, 56), (2, 2)),
        (64, 3, (4, 4), (8, 112, 112), (2, 2)),
        (64, 32, (2, 2, 2), (1, 32, 32, 32), (2, 2, 2)),
        (1024, 1, (1024,), (1, 512), (256,)),
        (128, 64, (16,), (1, 4096), (8,)),
        (64, 32, (8,), (1, 32768), (4,)),
    ):
        yield Case(*case, transposed=True, rewrite="deconv-to-conv")


def audio() -> Iterator[Case]:
    yield Case(1, 1, (1, 256), (8, 1, 22050), (1, 2), rewrite="fold-stride", first=True)
    yield Case(1, 36, (1, 256), (8, 1, 600), (1, 2), rewrite="fold-stride", first=True)
    yield Case(8, 8, (3, 39), (8, 172, 264), rewrite="fold-width")
    yield Case(768, 768, (127,), (4, 500), groups=16, rewrite="fold-width")
    yield Case(1, 128, (3, 3), (4, 900, 161), rewrite="pad-channels", first=True)
    for inputs in (45, 48):
        yield Case(inputs, inputs, (4, 4), (8, 56, 56), (2, 2), transposed=True)


def depth() -> Iterator[Case]:
    yield Case(64, 64, (3, 3, 3), (1, 64, 64, 64), rewrite="conv3d-to-conv2d")


SWEEPS = {
    sweep.__name__: sweep for sweep in (channels, kernels, dilations, groups, strides, widths, transposed, audio, depth)
}


def variants(case: Case) -> Iterator[tuple[dict, onnx.ModelProto]]:
    """The case as it is, and after each candidate."""
    proto, steps = case.model(), {}
    yield {}, proto

    def note(site: Site) -> None:
        if any(node.name == "layer" for node in site.candidates[0].nodes):
            for params in [dict(candidate.params) for candidate, _ in site.drafts()]:
                steps.setdefault(str(params), Step(site.pass_name, site.round, site.id, "", params, ""))

    if case.rewrite:
        driver.run(load(proto), discovery.select([case.rewrite]), Settings().context(Settings().judge()), note)
    for step in steps.values():
        yield (
            step.params or {"forced": 1},
            rewriter.optimize(proto, plan=Plan(Recording(fingerprint(load(proto)), {}, (step,))), verify=False).model,
        )


def measure(
    backend: Backend, folder: Path, number: int, sweep: str, case: Case, params: dict, proto: onnx.ModelProto
) -> dict:
    path = folder / f"{number}.onnx"
    onnx.save(proto, path)
    timing = backend.run(Job((path,), ({"x": case.shape},), profile=True, rounds=7))[0]
    layers = [
        (t.name, round(t.microseconds, 1), t.info.get("TacticName"), t.info.get("Metadata")) for t in timing.layers
    ]
    found = {"us": None if timing.error else round(timing.median(), 2), "error": timing.error, "layers": layers}
    return {"sweep": sweep, "case": asdict(case), "params": params, **found}


def main() -> None:
    names = sys.argv[2:] or SWEEPS
    work = [(name, case, *variant) for name in names for case in SWEEPS[name]() for variant in variants(case)]
    rows = []
    with (
        open_backend() as backend,
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(backend.workers) as pool,
    ):
        for row in pool.map(lambda item: measure(backend, Path(folder), item[0], *item[1]), enumerate(work)):
            rows.append(row)
            Path(sys.argv[1]).write_text(json.dumps({"backend": backend.identity, "rows": rows}))
    print(f"{len(rows)} timings, {sum(row['us'] is None for row in rows)} failed")


if __name__ == "__main__":
    main()
