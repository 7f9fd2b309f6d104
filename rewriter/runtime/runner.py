"""Runs a model through Polygraphy on ONNX Runtime, with its optimizer off, so that the graph runs as written."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rewriter.errors import brief, restated
from rewriter.graph.feeds import Feed
from rewriter.graph.limits import MAX_PROTOBUF_BYTES
from rewriter.graph.model import Model
from rewriter.graph.opsets import FIRST_IR_WITH_FUNCTIONS, set_opset
from rewriter.graph.save import save, to_proto
from rewriter.graph.serialize import weight_bytes
from rewriter.graph.tensors import Array, numpy_type
from rewriter.runtime import standard, variants
from rewriter.runtime.rounding import Rounding
from rewriter.runtime.steps import Replacement

_NEWEST_IR = 10  # every ONNX Runtime that we support reads this; later versions only add element types
_SAFE_OPSET = 21  # and this
_PROVIDERS = ["CPUExecutionProvider"]
# Operators that nearly every opset redefines, and whose kernels therefore come last.
_PROBE = "probe (float x) => (float y) { q = QuantizeLinear(x, x) d = DequantizeLinear(q, x) y = Cast<to = 1>(d) }"

Inference = Callable[[Feed], Mapping[str, Any]]


class RunError(Exception):
    """ONNX Runtime cannot load the model, or cannot run it on this input."""


@contextmanager
def quiet() -> Iterator[None]:
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        yield


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """An output as tensors; a sequence or a map gives several."""
    if isinstance(value, list | dict):
        yield f"{name}.length", np.array(len(value))
        items = value if isinstance(value, dict) else dict(enumerate(value))
        for key, item in items.items():
            yield from _flattened(f"{name}[{key}]", item)
    elif value is not None:
        array = np.asarray(value)
        yield name, array.astype(str) if array.dtype == object else array


@functools.cache
def _runnable_opset(wanted: int) -> int:
    """ONNX Runtime lags behind ONNX. Both models are then run under its newest opset, whose schemas it enforces."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for opset in range(min(wanted, onnx.defs.onnx_opset_version()), _SAFE_OPSET, -1):
        header = f'<ir_version: {_NEWEST_IR}, opset_import: ["": {opset}]>'
        probe = onnx.parser.parse_model(header + _PROBE)
        with suppress(Exception):
            onnxruntime.InferenceSession(probe.SerializeToString(), options, _PROVIDERS, enable_fallback=0)
            return opset
    return min(wanted, _SAFE_OPSET)


class Runner:
    """`extra` is nodes to append; the results that none of them reads are returned too.

    `wide` computes in FP32, and `rounding` does so with the tensors that it names rounded. They are the last resort,
    so a model that ONNX Runtime cannot load even then may go to ONNX's reference implementation.
    """

    _LEAST_BYTES_FOR_THREADS = 2**16  # of weights

    def __init__(
        self,
        model: Model,
        cleanup: ExitStack,
        replace: Replacement = variants.repeatable,
        wide: bool = False,
        extra: Sequence[onnx.NodeProto] = (),
        rounding: Rounding | None = None,
    ) -> None:
        os.environ.setdefault("ALLOW_RELEASED_ONNX_OPSET_ONLY", "0")
        import onnxruntime

        self.wide, path = wide or rounding is not None, None
        if weight_bytes(model) < MAX_PROTOBUF_BYTES // 2:
            proto = to_proto(model)
        else:
            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-rewriter-"))) / "model.onnx"
            save(model, path, external=True)
            proto = onnx.load(path, load_external_data=False)
        variants.substitute(proto, model, replace, self.wide, rounding)
        if model.references:
            proto.ir_version = max(proto.ir_version, FIRST_IR_WITH_FUNCTIONS)
        set_opset(proto, _runnable_opset)
        proto.ir_version = min(proto.ir_version, _NEWEST_IR)
        proto.graph.node.extend(extra)
        read = {name for node in extra for name in node.input}
        proto.graph.output.extend(onnx.ValueInfoProto(name=n.output[0]) for n in extra if n.output[0] not in read)
        if path:
            path.write_bytes(proto.SerializeToString())
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena, options.enable_mem_pattern = 4, False, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.x64quantprecision", "1")  # or products of bytes saturate on some CPUs
        if model.node_count() < 64 and weight_bytes(model) < self._LEAST_BYTES_FOR_THREADS:
            options.intra_op_num_threads = 1
        try:
            standard.require_readable(model)
            source = str(path) if path else proto.SerializeToString()
            session = onnxruntime.InferenceSession(source, options, _PROVIDERS, enable_fallback=0)
        except Exception as error:  # its exceptions share no base
            opset = model.graph.opset
            if path or not self.wide or not standard.can_stand_in(model, str(error), _runnable_opset(opset) < opset):
                raise RunError(brief(error)) from error
            set_opset(proto, lambda _: opset)
            with restated(Exception, brief(error), RunError):
                self._infer = standard.inference(proto)
        else:
            self._infer = self._inference(session, cleanup)

    def _inference(self, session: Any, cleanup: ExitStack) -> Inference:
        from polygraphy.backend.onnxrt import OnnxrtRunner

        runner = cleanup.enter_context(OnnxrtRunner(session, name="onnxruntime"))
        return functools.partial(runner.infer, check_inputs=False)

    def __call__(self, feed: Feed) -> dict[str, Array]:
        if self.wide:
            narrow = [numpy_type(dtype) for dtype in variants.UNRUNNABLE]
            feed = {name: v.astype(np.float32) if v.dtype in narrow else v for name, v in feed.items()}
        try:
            outputs = self._infer(feed)
        except Exception as error:
            raise RunError(brief(error)) from error
        return dict(pair for name, value in outputs.items() for pair in _flattened(name, value))


class BareRunner(Runner):
    """Without Polygraphy's runner, which imports PyTorch if that is installed: seconds and 500 MB in `check`."""

    _LEAST_BYTES_FOR_THREADS = 2**22  # its inputs are made small, and threads would cost more than they save

    def _inference(self, session: Any, cleanup: ExitStack) -> Inference:
        names = [output.name for output in session.get_outputs()]
        return lambda feed: dict(zip(names, session.run(None, dict(feed)), strict=True))
