"""A user's trtexec command. Each of its flags takes the place of ours, or is refused by name."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from rewriter.errors import InputError, restated

_OWN_FILES = "the engines and their times are kept in temporary files; bench --read-times reads those of your own run"
_REFUSED = {
    "--onnx": "name the model to trt-rewriter",
    "--loadInputs": "give the data to trt-rewriter with --inputs",
    **{flag: f"give {flag} to trt-rewriter" for flag in ("--shapes", "--minShapes", "--optShapes", "--maxShapes")},
    "--saveEngine": "give --save-engine to trt-rewriter optimize",
    **dict.fromkeys(
        ("--loadEngine", "--exportTimes", "--exportProfile", "--exportLayerInfo", "--exportOutput"), _OWN_FILES
    ),
}
_PLUGINS = ("--plugins", "--staticPlugins")
_OPPOSITES = {"--useCudaGraph": "--noCudaGraph", "--noCudaGraph": "--useCudaGraph", "--useSpinWait": "--noSpinWait"}


def _name(argument: str) -> str:
    return argument.partition("=")[0]


class Command:
    """Given as a list of arguments, or as a string that is split as a shell would split it. No shell sees it."""

    def __init__(self, command: Sequence[str]) -> None:
        with restated(ValueError, "cannot split the trtexec command"):
            arguments = shlex.split(command) if isinstance(command, str) else list(command)
        if (
            not arguments
            or not all(isinstance(each, str) and "\0" not in each for each in arguments)
            or not arguments[0]
        ):
            raise InputError('the trtexec command must name a program, as in --trtexec "/usr/src/tensorrt/bin/trtexec"')
        self._arguments, self.program = arguments, arguments[0]
        self.words = " ".join(arguments[1:]).split()  # ssh takes a whole command line as one argument
        for flag, remedy in _REFUSED.items():
            if self.has(flag):
                raise InputError(f"leave {flag} out of the trtexec command: {remedy}")

    def has(self, *flags: str) -> bool:
        return any(_name(word) in flags for word in self.words)

    def require_room_for(self, plugins: Sequence[str]) -> None:
        for flag in _PLUGINS:
            if plugins and self.has(flag):
                raise InputError(f"the trtexec command has {flag}; name all plugin libraries there, or all beside it")

    def followed_by(self, ours: Sequence[str]) -> list[str]:
        """The command with those of our arguments that it leaves open."""
        return [*self._arguments, *(each for each in ours if not self.has(_name(each), _OPPOSITES.get(each, each)))]
