"""Runs a user's trtexec command, and learns what it is."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import TensorProto, helper

from rewriter.config.choices import is_strongly_typed
from rewriter.errors import MeasureError, brief
from rewriter.graph.tensors import Array, Info, numpy_type
from rewriter.measure.trtexec_command import Command
from rewriter.measure.trtexec_flags import pairs

ONCE = ("--warmUp=0", "--duration=0", "--iterations=1")
MOST_SECONDS = 3600.0  # for one command; a build on a small board is slow


class TrtexecError(MeasureError):
    """`log` has all the errors that it printed."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


class TrtexecTimeoutError(MeasureError):
    """It was ended because its time was up."""


class Trtexec:
    """Every file that the command reads or writes lies under the temporary folder, and is named by its full path."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = Command(command)
        log = self._probe()
        tag = re.search(r"\[TensorRT(.RTX)? v(\d{4,6})\]", log)
        if tag is None:
            raise MeasureError(f"{self.command.program} printed no TensorRT version; is it trtexec 8 or later?")
        self.major, minor = divmod(int(tag[2]) // 100, 10 if len(tag[2]) == 4 else 100)
        self.version = f"{self.major}.{minor}.{int(tag[2]) % 100}"
        self.release = self.major, minor
        self.engine = "tensorrt-rtx" if tag[1] else "tensorrt"
        self.is_always_strong = is_strongly_typed(self.engine, self.major)
        gpu = re.search(r"Selected Device: *(.*\S)", log)
        self.gpu = gpu[1] if gpu else "unknown"

    def _probe(self) -> str:
        """The log of a trivial model: it shows that the command works, and on what."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 16, 8, 8)) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
        with tempfile.TemporaryDirectory(prefix="trt-rewriter-", ignore_cleanup_errors=True) as folder:
            Path(folder, "probe.onnx").write_bytes(model.SerializeToString())
            try:
                return self.call(f"--onnx={Path(folder, 'probe.onnx')}", *ONCE)
            except MeasureError as error:
                remedy = f"check that the command runs, has a GPU, and sees {Path(folder).parent} under that path"
                raise MeasureError(f"{error}; {remedy}") from error

    def call(self, *arguments: str, seconds: float = MOST_SECONDS) -> str:
        try:
            done = subprocess.run(
                self.command.followed_by(arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            )
        except OSError as error:
            raise MeasureError(f"cannot run {self.command.program}: {error.strerror}") from error
        except subprocess.TimeoutExpired as error:
            raise TrtexecTimeoutError(f"trtexec did not finish within {seconds:.0f} seconds") from error
        log = done.stdout.decode(errors="replace")
        if done.returncode or "&&&& FAILED" in log:
            errors = re.findall(r"\[E\] (.*\S)", log) or log.strip().splitlines()[-1:]
            message = brief(Exception(": ".join([f"trtexec failed (status {done.returncode})", *errors[:1]])))
            raise TrtexecError(message, "\n".join(errors))
        return log

    def data(self, inputs: Mapping[str, Info], feed: Mapping[str, Array], folder: Path) -> list[str]:
        """Write a feed into the folder, and give the arguments that load it. TensorRT 8 takes INT64 as INT32."""
        files = {name: folder / f"input{i}.bin" for i, name in enumerate(inputs) if name in feed}
        narrowed: dict[int, int] = {TensorProto.DOUBLE: TensorProto.FLOAT}
        if self.engine == "tensorrt" and self.major < 9:
            narrowed[TensorProto.INT64] = TensorProto.INT32
        for name, file in files.items():
            dtype = inputs[name].dtype
            feed[name].astype(numpy_type(narrowed.get(dtype, dtype))).tofile(file)
        return pairs("--loadInputs", files)
