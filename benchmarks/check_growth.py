"""How the time of `check` grows from 50 blocks to 500, for blocks that ask different things of the DLA's judge.

    python benchmarks/check_growth.py [--target TARGET] [--rounds N] [KIND ...]

Times are processor times inside one process, so no start-up hides the growth. The status is 1 above 12 times.
"""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
import onnx

import rewriter

FEW, MANY, MOST = 50, 500, 12
WIDTH = 64
# From `{x}` to `{y}`, in block `{i}`. A Conv's second input becomes a kernel of one tap.
BLOCKS = {
    "placed": "a{i} = Conv({x}, w{i})  b{i} = Relu(a{i})  {y} = Add(b{i}, {x})",
    "activation": "a{i} = Conv({x}, w{i})  {y} = HardSwish(a{i})",
    "excitation": """a{i} = Conv({x}, w{i})  b{i} = GlobalAveragePool(a{i})  c{i} = Conv(b{i}, v{i})
        d{i} = HardSigmoid(c{i})  {y} = Mul(a{i}, d{i})""",
    "stranded": """a{i} = Conv<pads=[1,1,1,1]>({x}, w{i})  b{i} = MaxPool<kernel_shape=[3,3]>(a{i})
        c{i} = Erf(b{i})  {y} = Neg(c{i})""",
    "1d": "a{i} = Conv({x}, w{i})  b{i} = Relu(a{i})  c{i} = Conv(b{i}, v{i})  {y} = Softmax(c{i})",
}


def model(kind: str, count: int) -> onnx.ModelProto:
    lengths = [64] if kind == "1d" else [8, 8]
    blocks = " ".join(BLOCKS[kind].format(i=i, x=f"t{i}", y=f"t{i + 1}") for i in range(count))
    tensor = f"float{[1, WIDTH, *lengths]}"
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({tensor} t0) => ({tensor} t{count}) {{ {blocks} }}'
    result, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for node in result.graph.node:
        if node.op_type == "Conv":
            weights = random.standard_normal((WIDTH, WIDTH, *(1 for _ in lengths)), np.float32) / 8
            result.graph.initializer.append(onnx.numpy_helper.from_array(weights, node.input[1]))
    return result


def seconds(source: onnx.ModelProto, target: str, repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        rewriter.check(source, target=target)
    return (time.process_time() - start) / repeats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(BLOCKS))
    parser.add_argument("--target", default="orin-dla")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"| Blocks | {FEW} | {MANY} | Growth |\n|---|---|---|---|")
    worst = 0.0
    for kind in args.kinds:
        small, large = model(kind, FEW), model(kind, MANY)
        seconds(small, args.target, 1)  # imports the passes
        rounds = [(seconds(small, args.target, 3), seconds(large, args.target, 1)) for _ in range(args.rounds)]
        few, many = map(min, zip(*rounds, strict=True))
        worst = max(worst, many / few)
        print(f"| {kind} | {few:.2f} s | {many:.2f} s | {many / few:.1f} times |", flush=True)
    return int(worst > MOST)


if __name__ == "__main__":
    sys.exit(main())
