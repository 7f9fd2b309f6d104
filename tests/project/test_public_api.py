"""Pins what users rely on: names, signatures, flags and format versions.

After a deliberate change, `make pin` records the new interface; review the difference.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

from samples import FORCED, ragged

import rewriter
from rewriter import pass_api
from rewriter.commands import build_parser
from rewriter.engine import discovery, plan
from rewriter.measure.bench import Benchmark

PINNED = Path(__file__).parents[1] / "data" / "public-api.txt"


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(r"<function .*?>", "...", str(inspect.Signature(bare)))


def describe(path, value):
    if inspect.isfunction(value):
        yield path + signature(value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{path}: {value.__base__.__name__}, status {getattr(value, 'status', None)}"
    elif inspect.isclass(value) and value.__module__.startswith("rewriter"):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        yield f"{path}({', '.join(name for name in fields if not name.startswith('_'))})"
        for name in dir(value):
            if not name.startswith("_") and name not in fields:
                yield from describe(f"{path}.{name}", getattr(value, name))
    else:
        yield path


def reached_by_a_pass():
    """The objects that the engine hands to a pass, whose attributes their classes do not all show."""
    found = {}

    class Probe(pass_api.Pass):
        def propose(self, graph, context):
            def build(edit):
                size = edit.sizes("x")[0]
                found.update(graph=graph, edit=edit, size=size, dim=graph.info("x").shape[0], node=graph.nodes[0])
                found.update(carrier=pass_api.Carrier(edit, [], None, None), refused=pass_api.Refused("", ""))
                raise found["refused"]

            yield pass_api.Candidate(graph.nodes[:1], build, "")

    rewriter.optimize(ragged(), passes=[Probe()], verify=False)
    for value in found.values():
        names = [name for name in dir(value) if not name.startswith("_") and not hasattr(Exception, name)]
        yield f"reached {type(value).__name__}({', '.join(names)})"
    families = [name for name, value in vars(pass_api.operators).items() if isinstance(value, frozenset)]
    yield f"reached operators({', '.join(sorted(families))})"


def interface():
    for module in (rewriter, pass_api):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from reached_by_a_pass()
    result, findings = rewriter.optimize(ragged(), **FORCED), rewriter.check(ragged())
    benchmark = Benchmark({}, "fp16", [], [], None, [])
    for returned in (result.report, result.report.remarks[0], rewriter.verify(ragged(), ragged()), findings, benchmark):
        yield from describe(type(returned).__name__, type(returned))
    for data in (result.report.to_dict(), findings.to_dict(), benchmark.to_dict()):
        yield f"{data['format']} {data['version']}: {' '.join(sorted(data))}"
    yield f"{plan.FORMAT} {plan.VERSION}"
    [commands] = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        for action in parser._actions:
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            yield f"trt-rewriter {name} {' '.join(action.option_strings) or action.metavar}{choices}"
    for name, entry in sorted(discovery.installed().items()):
        if entry.value.startswith("rewriter."):
            yield f"{discovery.GROUP}: {name}"


def test_the_public_interface_is_as_pinned():
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
