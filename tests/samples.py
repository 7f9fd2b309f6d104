"""Small model files, and ways to run the command, for the tests of files, plans and the command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rewriter.commands import main

ROOT = Path(__file__).parent.parent
FORCED = {"passes": ["conv1d-to-conv2d", "pad-channels"], "force": True, "verify": False}
FLAGS = ["--passes", "conv1d-to-conv2d,pad-channels", "--force", "--no-verify"]


def value(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model_of(nodes, inputs, outputs, constants=(), opset=17):
    graph = helper.make_graph(nodes, "sample", inputs, outputs, list(constants))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def ragged(seed=0, widths=(16, 45, 90, 16), source="x", opset=17):
    """1D convolutions with unaligned channels, and a dynamic batch and length."""
    random, nodes, constants, current = np.random.default_rng(seed), [], [], source
    for i in range(1, len(widths)):
        for name, shape in ((f"w{i}", (widths[i], widths[i - 1], 3)), (f"b{i}", (widths[i],))):
            constants.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name))
        nodes.append(helper.make_node("Conv", [current, f"w{i}", f"b{i}"], [f"c{i}"], f"conv{i}", pads=[1, 1]))
        nodes.append(helper.make_node("Tanh", [f"c{i}"], [current := f"y{i}"], f"tanh{i}"))
    ends = [value(source, ["batch", widths[0], "length"])], [value(current, ["batch", widths[-1], "length"])]
    return model_of(nodes, *ends, constants, opset)


def write(model, path, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, "protobuf", save_as_external_data=external, location="weights.bin")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def command(capsys, *args):
    """The status, standard output and standard error of the command, run in this process."""
    try:
        status = main([str(arg) for arg in args])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def refused(capsys, *args):
    """The one line with which the command must refuse these arguments."""
    status, out, err = command(capsys, *args)
    assert (status, out) == (2, ""), err
    assert err.startswith("trt-rewriter: error: ") and err.count("\n") == 1 and "internal error" not in err, err
    return err


def launch(*args, setup="", **options):
    """Run the command in a new process, after the Python code `setup`."""
    code = f"import os, sys\n{setup}\nfrom rewriter.commands import main\nsys.exit(main())"
    options.setdefault("env", os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    line = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(line, capture_output=True, encoding="utf-8", timeout=300, **options)
