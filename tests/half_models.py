"""Converting to FP16, and judging the result with ONNX's own evaluator, which computes in NumPy's FP16."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import rewriter


def converted(model, **options):
    """The model in FP16, which is valid and loads, and the report's notes."""
    result = rewriter.optimize(model, **{"passes": [], **options}, to_fp16=True)
    onnx.checker.check_model(result.model, full_check=True)
    if all(entry.domain == "" for entry in result.model.opset_import):
        onnxruntime.InferenceSession(result.model.SerializeToString())
    return result.model, " ".join(result.report.to_dict()["notes"])


def evaluated(model, **feed):
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    typed = {name: np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, value in feed.items()}
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, typed)


def true_error(model, half, **feed):
    """The largest relative L2 error of any output."""
    errors = []
    for expected, actual in zip(evaluated(model, **feed), evaluated(half, **feed), strict=True):
        assert expected.shape == actual.shape and expected.dtype == actual.dtype
        expected = expected.astype(np.float64)
        errors.append(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))
    return np.nan_to_num(max(errors) if np.isfinite(errors).all() else np.inf, posinf=np.inf)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def in_half(model, op):
    """For each node of this operator, in any graph, whether its first output is FP16."""
    inferred = onnx.shape_inference.infer_shapes(model)
    graphs = [inferred.graph, *(a.g for node in all_nodes(inferred.graph) for a in node.attribute)]
    types = {v.name: v.type.tensor_type.elem_type for graph in graphs for v in (*graph.value_info, *graph.output)}
    return [types[node.output[0]] == TensorProto.FLOAT16 for node in all_nodes(inferred.graph) if node.op_type == op]


def casts(model):
    return sum(node.op_type == "Cast" for node in all_nodes(model.graph))


def build_errors(models):
    """What TensorRT for RTX says of each serialized model; empty if it builds. Call it in a process of its own."""
    import tensorrt_rtx as trt

    logger, errors = trt.Logger(trt.Logger.ERROR), []
    builder = trt.Builder(logger)
    for model in models:
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
        if not parser.parse(model):
            errors.append(parser.get_error(0).desc())
            continue
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(tensor.name, *([n if d < 0 else d for d in tensor.shape] for n in (8, 16, 32)))
        config.add_optimization_profile(profile)
        errors.append("it does not build" if builder.build_serialized_network(network, config) is None else "")
    return errors
