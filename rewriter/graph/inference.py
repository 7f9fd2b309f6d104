"""Inference over a whole model: through subgraphs, and into functions from their call sites."""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat

from onnx import GraphProto, ModelProto

from rewriter.errors import InputError
from rewriter.graph import limits
from rewriter.graph.dims import Dim, is_never_negative, symbol
from rewriter.graph.model import Infos, Model, Scope, literal
from rewriter.graph.node import Node, attributes_of, bodies_of, reads_of
from rewriter.graph.operators import schema
from rewriter.graph.recall import inferred
from rewriter.graph.sequences import read_from
from rewriter.graph.tensors import Array, Info, Shape, info_of_array, info_of_type

ASSUMED_SIZE = 256  # for a dimension that depends on the data


def concrete(info: Info) -> Info:
    """The info with a number for every dimension."""
    if info.shape is None or info.static is not None:
        return info if info.value is None or info.known is not None else replace(info, value=None)
    return Info(info.dtype, tuple(_assumed(size, axis) for axis, size in enumerate(info.shape)))


def _assumed(size: Dim, axis: int) -> int:
    if isinstance(size, int):
        return size
    return ASSUMED_SIZE if axis else 1


def _common(infos: Sequence[Info], name: str) -> Info:
    """What holds whichever of several tensors arrives."""
    first = infos[0]
    dtype = first.dtype if all(info.dtype == first.dtype for info in infos) else 0
    if first.shape is None or any(info.rank != first.rank for info in infos):
        return Info(dtype)
    columns = zip(*(info.shape or () for info in infos), strict=True)
    return Info(dtype, tuple(c[0] if len(set(c)) == 1 else symbol(f"{name}[{i}]") for i, c in enumerate(columns)))


def _from_caller(info: Info) -> Info:
    """Symbols are named after tensors, and a function may give its own tensors the names of its caller's."""
    if info.shape is None:
        return info
    return Info(info.dtype, tuple(d if isinstance(d, int) else symbol(f"caller({d})") for d in info.shape))


class _Inference:
    def __init__(self, model: Model, sampling: bool) -> None:
        self.model, self.sampling = model, sampling
        self.results: dict[Scope, Infos] = {}
        self.calls: dict[Scope, dict[tuple[object, ...], tuple[list[Info], list[Info]]]] = {}

    def run(self, inputs: Infos) -> dict[Scope, Infos]:
        self.scope(self.model.graph, inputs, {})
        for body in self.model.functions:
            calls = [arguments for arguments, _ in self.calls.get(body, {}).values()]
            merged = [_common(column, name) for name, *column in zip(body.inputs, *calls, strict=False) if column]
            self.scope(body, dict(zip(body.inputs, map(_from_caller, merged), strict=False)), {})
        return self.results

    def scope(self, graph: Scope, inputs: Infos, outer: Mapping[str, Info]) -> list[Info]:
        proto, storage = graph.proto, self.model.storage
        declared = {value.name: value.type for value in proto.value_info}
        if isinstance(proto, GraphProto):
            declared |= {value.name: value.type for value in (*proto.output, *proto.input)}
        infos = {name: storage.info(tensor) for name, tensor in graph.initializers.items()}
        for name in graph.inputs:
            if name in infos:
                infos[name] = infos[name] if graph.stored(name) is not None else replace(infos[name], value=None)
            else:
                infos[name] = inputs.get(name) or (info_of_type(declared[name], name) if name in declared else Info())
                infos[name] = concrete(infos[name]) if self.sampling else infos[name]
        visible = ChainMap(infos, outer) if outer else infos  # type: ignore[arg-type]
        for node in graph.nodes:
            for name, info in zip(node.outputs, self.node(graph, node, visible), strict=True):
                if name in declared and (info.shape is None or not info.dtype):
                    hint = info_of_type(declared[name], name)
                    is_doubtful = schema(node.op, graph.opset) or _ignores_dynamic_sizes(node, hint, visible)
                    info = self.hinted(info, hint, name, bool(is_doubtful))
                if (info.size or 0) > limits.MAX_ELEMENTS and not self.sampling:
                    raise InputError(f"tensor '{name}' has {info.size} elements; the limit is {limits.MAX_ELEMENTS}")
                if name:
                    infos[name] = concrete(info) if self.sampling else info
        self.results[graph] = infos
        return [visible.get(name, Info()) for name in graph.outputs]

    @staticmethod
    def hinted(info: Info, hint: Info, name: str, is_doubtful: bool) -> Info:
        """Fill gaps from a declared type. Those go stale, so of a doubtful one only the rank is taken."""
        shape = hint.shape
        if is_doubtful and shape is not None:
            shape = tuple(symbol(f"{name}[{axis}]") for axis in range(len(shape)))
        return Info(info.dtype or hint.dtype, shape if info.shape is None else info.shape)

    def node(self, graph: Scope, node: Node, visible: Mapping[str, Info]) -> list[Info]:
        inputs = [visible.get(name, Info()) for name in node.inputs]
        body = self.model.callee(node)
        if body is not None:
            key = tuple((info.dtype, info.shape) for info in inputs)
            calls = self.calls.setdefault(body, {})
            if key not in calls:
                arguments = [Info(info.dtype, info.shape) for info in inputs]
                calls[key] = arguments, self.scope(body, dict(zip(body.inputs, arguments, strict=False)), {})
            return self.outside(node, calls[key][1])
        if bodies_of(node):
            return self.control_flow(node, inputs, visible)
        if node.op in ("SequenceAt", "ConcatFromSequence") and (maker := graph.producer(node.input(0))):
            parts = [visible.get(name, Info()) for name in maker.inputs]
            return [read_from(node, inputs[-1], maker, parts)] * len(node.outputs)
        if self.sampling and all(info is graph.info(name) for name, info in zip(node.inputs, inputs, strict=True)):
            declared = [graph.info(name) for name in node.outputs]
            if all(info.static is not None for info in declared):  # nothing here depends on the sample
                return declared
        stored = literal(node) if node.op == "Constant" and len(node.outputs) == 1 else None
        if stored is not None:
            return [self.model.storage.info(stored)]
        return inferred(node, inputs, graph.opset, self.sampling)

    def control_flow(self, node: Node, inputs: list[Info], visible: Mapping[str, Info]) -> list[Info]:
        carried = {}
        if node.op == "Loop" and self.sampling:
            names = bodies_of(node)[0].inputs[2:]
            carried = {n: Info(i.dtype, i.shape) for n, i in zip(names, inputs[2:], strict=False) if i.static}
        if node.op in ("Loop", "Scan"):
            carried = _undeclared(node, inputs) | carried
        results = [self.scope(subgraph, carried, visible) for subgraph in bodies_of(node)]
        if node.op in ("Loop", "Scan") and not self.sampling:
            results = [self.without_stale_sizes(node, _first_turn(node, inputs), results[0], visible)]
        if node.op == "Loop":
            return self.outside(node, [Info(info.dtype) for info in results[0][1:]])
        if node.op != "If":
            return self.outside(node, [])
        taken = _taken_branch(node, inputs, results)
        if taken is None:
            return self.outside(node, [_common(column, "") for column in zip(*results, strict=False)])
        # Another subgraph may name its tensors, and so its symbols, as this one does.
        known = {size for name in reads_of(node) for size in visible.get(name, Info()).shape or ()}
        return self.outside(node, taken, known, with_values=True)

    def without_stale_sizes(
        self, node: Node, first: Sequence[Info], results: list[Info], visible: Mapping[str, Info]
    ) -> list[Info]:
        """A body's results. If one of its declared shapes is wrong, only the sizes that provably hold are kept."""
        body = bodies_of(node)[0]
        if len(first) != len(body.inputs):
            return results
        is_loop = node.op == "Loop"
        carried = body.inputs[1:] if is_loop else body.inputs[: len(first) - node.attribute("num_scan_inputs", 0)]
        infos, later = self.results[body], dict(zip(carried, results, strict=False))
        firsts = dict(zip(body.inputs, first, strict=True))
        if not any(_is_stale(infos[name], firsts[name], later.get(name, Info())) for name in body.inputs):
            return results
        held = {name: Info(infos[name].dtype, infos[name].shape) for name in body.inputs}
        while True:
            before, later = dict(held), dict(zip(carried, results, strict=False))
            for name in body.inputs[2:] if is_loop else body.inputs:
                held[name] = _common([held[name], firsts[name], later.get(name, held[name])], name)
            if held == before:
                return results
            results = self.scope(body, held, visible)

    @staticmethod
    def outside(node: Node, results: list[Info], kept: Collection[Dim] = (), with_values: bool = False) -> list[Info]:
        """A body's results as the node's outputs; its symbols, but for those `kept`, mean nothing beyond it."""
        outputs = []
        for name, info in zip(node.outputs, chain(results, repeat(Info())), strict=False):
            dims = tuple(
                size if isinstance(size, int) or size in kept else symbol(f"{name}[{axis}]")
                for axis, size in enumerate(info.shape or ())
            )
            outputs.append(Info(info.dtype, None if info.shape is None else dims, info.known if with_values else None))
        return outputs


def _ignores_dynamic_sizes(node: Node, hint: Info, visible: Mapping[str, Info]) -> bool:
    """Whether a static result is declared for dynamic inputs, as is left when a model's batch is made dynamic later."""
    inputs = (visible.get(name, Info()) for name in node.inputs)
    return hint.static is not None and any(info.shape is not None and info.static is None for info in inputs)


def _first_turn(node: Node, inputs: Sequence[Info]) -> list[Info]:
    """What the body of a Loop or a Scan gets at first, for each of its inputs."""
    if node.op == "Loop":
        return [Info(), Info(), *inputs[2:]]
    count = node.attribute("num_scan_inputs", 0)
    first = list(inputs[: len(inputs) - count])
    for info, axis in zip(inputs[len(first) :], node.attribute("scan_input_axes") or repeat(0), strict=False):
        kept = [size for place, size in enumerate(info.shape or ()) if axis not in (place, place - (info.rank or 0))]
        first.append(Info(info.dtype, None if info.shape is None else tuple(kept)))
    return first


def _undeclared(node: Node, inputs: Sequence[Info]) -> Infos:
    """The types of those inputs of a body that it does not declare. A Scan's also keep their shapes."""
    pairs = zip(bodies_of(node)[0].proto.input, _first_turn(node, inputs), strict=False)
    bare = {value.name: info for value, info in pairs if not value.HasField("type") and info.dtype}
    return {name: Info(info.dtype, info.shape if node.op == "Scan" else None) for name, info in bare.items()}


def _size_pairs(declared: Info, arriving: Info) -> Iterator[tuple[Dim, Dim]]:
    return zip(declared.shape or (), arriving.shape or (), strict=False)


def _is_stale(declared: Info, first: Info, later: Info) -> bool:
    """Whether a body's input evidently does not keep its declared shape: it begins as another, grows or shrinks."""
    if any(isinstance(old, int) and old != new for old, new in _size_pairs(declared, first)):
        return True
    pairs = (*_size_pairs(declared, first), *_size_pairs(declared, later))
    return any(old != new and (is_never_negative(new - old) or is_never_negative(old - new)) for old, new in pairs)


def _taken_branch(node: Node, inputs: Sequence[Info], results: Sequence[list[Info]]) -> list[Info] | None:
    """The results of the branch that an If takes, if its condition is known."""
    condition = inputs[0].known if inputs else None
    if condition is None or condition.size != 1:
        return None
    names = [name for name, attribute in attributes_of(node).items() if attribute.HasField("g")]
    return dict(zip(names, results, strict=False)).get("then_branch" if condition.item() else "else_branch")


def _with_shapes(model: Model, shapes: Mapping[str, Shape]) -> Infos:
    return {name: Info(model.graph.info(name).dtype, shape) for name, shape in shapes.items()}


def infer_declared(model: Model) -> None:
    """Record in each scope what holds for every input."""
    for graph, infos in _Inference(model, sampling=False).run(_with_shapes(model, model.frozen)).items():
        graph.infos, graph.samples, graph.constness = infos, dict(infos), {}


def infer_again(model: Model) -> None:
    """Learn what a plainer graph shows, as a fresh load of it would. Samples stay, unless a size proves static."""
    for graph, infos in _Inference(model, sampling=False).run(_with_shapes(model, model.frozen)).items():
        learned = (name for name, info in infos.items() if info.static is not None and graph.info(name).static is None)
        graph.samples.update({name: concrete(infos[name]) for name in learned})
        graph.infos, graph.constness = infos, {}


def infer_holder(scope: Scope, node: Node, infos: Infos, samples: Infos) -> tuple[list[Info], list[Info]]:
    """Describe the subgraphs of a new node, given all that it reads. Returns its outputs, and those at the samples."""
    found = []
    for sampling, visible in ((False, infos), (True, samples)):
        inference = _Inference(scope.model, sampling)
        found.append(inference.node(scope, node, visible))
        for body, results in inference.results.items():
            setattr(body, "samples" if sampling else "infos", results)
    return found[0], [concrete(info) for info in found[1]]


def _certainty(info: Info) -> tuple[bool, bool, int, bool]:
    fixed = sum(isinstance(size, int) for size in info.shape or ())
    return bool(info.dtype), info.shape is not None, fixed, info.value is not None


def is_more_certain(new: Info, old: Info) -> bool:
    pairs = list(zip(_certainty(new), _certainty(old), strict=True))
    return all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


def pass_on(scope: Scope, names: Sequence[str]) -> None:
    """More is known of these tensors than was, so infer anew what follows from them."""
    pending = deque(names)
    while pending:
        for node in scope.consumers(pending.popleft()):
            if bodies_of(node):
                continue
            infos = inferred(node, [scope.info(name) for name in node.inputs], scope.opset)
            samples = inferred(node, [scope.sample_info(name) for name in node.inputs], scope.opset, sampling=True)
            for name, info, sample in zip(node.outputs, infos, samples, strict=True):
                if name and is_more_certain(info, scope.info(name)):
                    scope.infos[name], scope.samples[name] = info, concrete(sample)
                    scope.constness.pop(name, None)
                    pending.append(name)


def infer_samples(
    model: Model, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None = None
) -> dict[Scope, Infos]:
    """Each scope's tensors at the given input shapes."""
    inputs = _with_shapes(model, shapes) | {name: info_of_array(value) for name, value in (values or {}).items()}
    return _Inference(model, sampling=True).run(inputs)


def derived(model: Model, proto: ModelProto) -> Model:
    """An edited copy of a model's protobuf as a model of its own, which reads its weights where that one does."""
    result = Model(proto, model.storage, model.path)
    result.external, result.stamp, result.graph.changed = model.external, None, True  # no file holds it
    infer_declared(result)
    return result
