"""One entry in the table of operators is all that an elementwise operator needs."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
from onnx_text import parsed

from rewriter.graph import operators

ENTRY = '    "Softsign": _activation(stays_small=True),\n'
ON_THE_DLA = '    "Softsign": _activation(stays_small=True, first_dla_release=(10, 0)),\n'
# The sets are derived on import, so each table gets a process of its own.
PROBE = """
import importlib.util, json, sys
import rewriter.graph
spec = importlib.util.spec_from_file_location("rewriter.graph.operators", "table.py")
sys.modules[spec.name] = rewriter.graph.operators = importlib.util.module_from_spec(spec)
spec.loader.exec_module(rewriter.graph.operators)

def forced(path, name):
    return rewriter.optimize(path, passes=[name], target="tensorrt-rtx", force=True).model.graph

def report(path, target):
    return rewriter.optimize(path, passes=[], target=target, verify=False).report.to_dict()

padded = forced("2d.onnx", "pad-channels")
print(json.dumps({
    "lifted": [node.op_type for node in forced("1d.onnx", "conv1d-to-conv2d").node],
    "padded": [node.op_type for node in padded.node],
    "channels": max(max(tensor.dims) for tensor in padded.initializer),
    "estimates": [report(path, "tensorrt")["estimate"] for path in ("2d.onnx", "tanh.onnx")],
    "dla": report("2d.onnx", "orin-dla")["dla"]["fallbacks"][-1],
}))
"""


def probed(folder, entry):
    source = Path(operators.__file__).read_text()
    assert ENTRY in source
    (folder / "table.py").write_text(source.replace(ENTRY, entry))
    for name, op, sizes in (("1d", "Softsign", [40]), ("2d", "Softsign", [20, 20]), ("tanh", "Tanh", [20, 20])):
        shape, kernel = ",".join(map(str, [1, 16, *sizes])), [1] * len(sizes)
        text = f"(float[{shape}] x) => (float[{shape}] y) {{ a = Conv(x, u)  b = {op}(a)  y = Conv(b, v) }}"
        onnx.save(parsed(text, u=(45, 16, *kernel), v=(16, 45, *kernel)), folder / f"{name}.onnx")
    return json.loads(
        subprocess.run([sys.executable, "-c", PROBE], cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    )


def between_the_layers(ops):
    first, last = (index for index, op in enumerate(ops) if op == "Conv")
    return ops[first + 1 : last]


def test_an_operator_without_an_entry_is_a_border(tmp_path):
    found = probed(tmp_path, "")
    assert len(between_the_layers(found["lifted"])) == 3
    assert between_the_layers(found["padded"]) == ["Slice", "Softsign", "Pad"]
    assert found["estimates"][0]["unknown"] == [{"node": "b", "op": "Softsign"}]
    assert found["dla"] == 1


def test_one_entry_serves_lifting_padding_the_cost_model_and_the_dla(tmp_path):
    found = probed(tmp_path, ON_THE_DLA)
    assert between_the_layers(found["lifted"]) == ["Softsign"] and len(found["lifted"]) > 3
    assert found["padded"] == ["Conv", "Softsign", "Conv"] and found["channels"] == 48
    assert found["estimates"][0] == found["estimates"][1]
    assert found["dla"] == 0


def test_no_operator_stands_twice_and_each_is_onnxs():
    names = [name for entry in operators._TABLE for name in entry.split()]
    assert len(names) == len(set(names))
    newer = {"BitCast", "CumProd"}  # than the oldest ONNX that we support
    assert set(names) - newer <= {schema.name for schema in onnx.defs.get_all_schemas_with_history()}
