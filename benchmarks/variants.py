"""The files that speed.py times. Each model and column has a folder, with one ONNX file for each variant.

Only the command line of trt-rewriter is used, so that an earlier release can add its outputs to the same folders.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import shlex
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx
import onnx_graphsurgeon as gs
from blocks import BLOCKS

from rewriter.commands import main as trt_rewriter

COLUMNS = STATIC, BATCH_1, DYNAMIC = "static", "batch-1", "dynamic"
ORIGINAL, ONNXSLIM = "original", "onnxslim"


class VariantError(Exception):
    """A variant could not be made."""


@dataclass(frozen=True)
class Recipe:
    """How to make a variant: with `flags` for `optimize`, or from `file`. Its name says how otherwise."""

    name: str
    flags: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Cell:
    """One model in one column."""

    work: Path
    model: str
    column: str

    @property
    def folder(self) -> Path:
        return self.work / self.column / self.model

    @property
    def source(self) -> Path:
        """What every variant is made from."""
        return self.folder / "source" / "model.onnx"

    def shape_sets(self) -> list[dict[str, models.Shape]]:
        stored = json.loads(self.source.with_name("shapes.json").read_text())
        return [{name: tuple(shape) for name, shape in shapes.items()} for shapes in stored]

    def path(self, variant: str) -> Path:
        return self.folder / f"{variant}.onnx"

    def variants(self) -> dict[str, dict[str, Any]]:
        """What is known of each variant, the original first: its file's hash, or why there is no file."""
        found = {}
        for record in sorted(self.folder.glob("*.json"), key=lambda path: (path.stem != ORIGINAL, path.stem)):
            facts = json.loads(record.read_text())
            if "error" not in facts:
                facts["sha256"] = hashlib.sha256(self.path(record.stem).read_bytes()).hexdigest()
            found[record.stem] = facts
        return found


def _profile_ends(model: onnx.ModelProto, shapes: dict[str, models.Shape]) -> list[dict[str, models.Shape]]:
    """A dynamic engine's min, with a batch of 1, and its max, with twice the batch.

    Any other dynamic size is halved in the first, and a quarter larger in the second.
    """
    least, most = {}, {}
    for value in model.graph.input:
        batch, *sizes = shapes[value.name]
        dims = list(zip(value.type.tensor_type.shape.dim[1:], sizes, strict=True))
        least[value.name] = (1, *(dim.dim_value or size // 2 for dim, size in dims))
        most[value.name] = (2 * batch, *(dim.dim_value or size * 5 // 4 for dim, size in dims))
    return [least, most]


def _source(cell: Cell) -> tuple[onnx.ModelProto, dict[str, models.Shape]]:
    name = cell.model
    if name in BLOCKS:
        model = BLOCKS[name].model(ORIGINAL)
        (value,) = model.graph.input
        return model, {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)}
    if cell.column != STATIC and f"{name}-dynamic" in models.SOURCES:
        name = f"{name}-dynamic"
    return onnx.load(models.fetch(name)), models.shapes(name, 1 if cell.column == BATCH_1 else None)


def write_source(cell: Cell) -> None:
    model, shapes = _source(cell)
    model.ClearField("producer_version")  # so that two machines' exports can have one hash
    sets = [shapes]
    if cell.column == DYNAMIC:
        sets += _profile_ends(model, shapes)
    else:
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, sets[0][value.name], strict=True):
                dim.dim_value = size
    cell.source.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, cell.source)
    cell.source.with_name("shapes.json").write_text(json.dumps(sets))


def spell_out_instance_norms(path: Path) -> None:
    """Replace each InstanceNormalization by arithmetic, since TensorRT before 8.6.1 needs cuDNN for the operator."""
    model = onnx.load(path)
    if not any(node.op_type == "InstanceNormalization" for node in model.graph.node):
        return
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True))
    for norm in [node for node in graph.nodes if node.op == "InstanceNormalization"]:
        _spell_out(graph, norm)
    onnx.save(gs.export_onnx(graph.cleanup().toposort(), ir_version=model.ir_version), path)


def _spell_out(graph: gs.Graph, norm: gs.Node) -> None:
    (x, scale, bias), (y,) = norm.inputs, norm.outputs
    spatial = list(range(2, len(x.shape)))

    def apply(op: str, *inputs: Any, **attributes: Any) -> gs.Variable:
        return graph.layer(op=op, inputs=list(inputs), outputs=[f"{y.name}/{op}"], attrs=attributes)[0]

    def mean(tensor: gs.Variable) -> gs.Variable:
        if graph.opset < 18:
            return apply("ReduceMean", tensor, axes=spatial)
        return apply("ReduceMean", tensor, np.array(spatial, np.int64))

    per_channel = np.array([-1] + [1] * len(spatial), np.int64)
    centred = apply("Sub", x, mean(x))
    variance = mean(apply("Mul", centred, centred))
    deviation = apply("Sqrt", apply("Add", variance, np.array(norm.attrs.get("epsilon", 1e-5), np.float32)))
    scaled = apply("Mul", apply("Div", centred, deviation), apply("Reshape", scale, per_channel))
    norm.op, norm.attrs, norm.inputs = "Add", {}, [scaled, apply("Reshape", bias, per_channel)]


def _optimize(cell: Cell, flags: str, output: Path) -> dict[str, int]:
    """Returns how often each pass was applied."""
    arguments = ["optimize", str(cell.source), "-o", str(output), "--no-verify", *shlex.split(flags)]
    if cell.column == DYNAMIC:
        for shapes in cell.shape_sets():
            for name, shape in shapes.items():
                arguments += ["--shape", f"{name}:{'x'.join(map(str, shape))}"]
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            try:
                status = trt_rewriter([*arguments, "--report", str(report)])
            except SystemExit:  # a mistyped flag
                status = 2
        if status:
            raise VariantError(printed.getvalue().strip().splitlines()[-1])
        return dict(Counter(step["pass"] for step in json.loads(report.read_text())["rewrites"]))


def twins_of(cell: Cell) -> list[Recipe]:
    return [Recipe(form) for form in BLOCKS[cell.model].twins] if cell.model in BLOCKS else []


def _write(cell: Cell, recipe: Recipe) -> dict[str, Any]:
    path = cell.path(recipe.name)
    if recipe.flags is not None:
        return {"flags": recipe.flags, "rewrites": _optimize(cell, recipe.flags, path)}
    if recipe.file is not None:
        shutil.copyfile(recipe.file.format(model=cell.model, column=cell.column), path)
    elif recipe in twins_of(cell):
        onnx.save(BLOCKS[cell.model].model(recipe.name), path)
    elif recipe.name == ONNXSLIM:
        import onnxslim

        onnx.save(onnxslim.slim(onnx.load(cell.source)), path)
    else:
        shutil.copyfile(cell.source, path)
    return {}


def write_variant(cell: Cell, recipe: Recipe, spell_out_norms: bool) -> dict[str, Any]:
    """Writes the file, and beside it a record of how it was made or why it could not be."""
    try:
        facts = _write(cell, recipe)
        if spell_out_norms:
            spell_out_instance_norms(cell.path(recipe.name))
    except (VariantError, OSError) as error:
        facts = {"error": str(error)}
    cell.path(recipe.name).with_suffix(".json").write_text(json.dumps(facts))
    return facts
