"""What graph libraries tend to lose or corrupt between reading a model and writing it."""

import numpy as np
import onnx
import oracle
import pytest
from nets import BF16, FP32, Net
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import rewriter


def small_model(opset=21):
    net = Net(opset)
    return net, net.model(net.op("Relu", net.conv(net.input(2, 3, 11, name="x"), 5)))


def rewritten(model, **options):
    """With all passes forced. The caller's model must stay as it was."""
    original = model.SerializeToString()
    result = rewriter.optimize(model, passes=oracle.ALL_PASSES, force=True, **{"verify": False, **options})
    assert result.changed
    assert result.model.SerializeToString() != original == model.SerializeToString()
    return result.model


def expose(model, name, dtype, shape):
    model.graph.output.append(helper.make_tensor_value_info(name, dtype, shape))


def test_metadata_and_doc_strings_survive():
    _, model = small_model()
    graph = model.graph
    model.producer_name, model.producer_version, model.domain, model.model_version = "maker", "1.2", "org.example", 7
    graph.node[0].name, graph.node[1].name = "conv", "relu"
    graph.node.append(helper.make_node("Softmax", ["x"], ["side"], "side", axis=1))
    graph.node.append(helper.make_node("Add", ["side", "offset"], ["sum"]))
    graph.node[2].attribute[0].doc_string = "the channels"
    graph.initializer.append(numpy_helper.from_array(np.ones((2, 3, 11), np.float32), "offset"))
    graph.value_info.append(helper.make_tensor_value_info("side", FP32, [2, 3, 11]))
    expose(model, "sum", FP32, [2, 3, 11])
    graph.input[0].type.denotation, graph.input[0].type.tensor_type.shape.dim[0].denotation = "AUDIO", "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="side").quant_parameter_tensor_names.add(key="SCALE", value="offset")
    model.training_info.add().algorithm.name = "training"
    model.configuration.add(name="two devices", num_devices=2)
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, graph.initializer[-1]):
        part.doc_string = f"about {type(part).__name__}"
        part.metadata_props.add(key="source", value="test")
    after = rewritten(model)
    for name in ("conv", "relu", "side"):
        (node,) = (node for node in after.graph.node if node.name == name)
        own = [entry for entry in node.metadata_props if not entry.key.startswith("trt_rewriter.")]
    assert (node.doc_string, own) == ("about NodeProto", list(graph.node[0].metadata_props))
    assert oracle.nodes(after, "Softmax")[0].attribute == graph.node[2].attribute
    for each in (model, after):
        del each.graph.node[:], each.graph.initializer[:]
    assert after == model


_TYPES = ["FLOAT8E4M3FNUZ", "FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4", "FLOAT4E2M1", "BFLOAT16", "STRING"]


@pytest.mark.parametrize("kind", _TYPES)
@pytest.mark.parametrize("repeats", [1, 1001])
def test_tensors_of_rare_types_keep_their_bytes(kind, repeats):
    dtype, (_, model) = getattr(TensorProto, kind), small_model(23)
    values = [b"\xff", b"b", b"c"] if kind == "STRING" else [1, 2, 4]
    for name in ("read", "unused"):
        tensor = helper.make_tensor(name, dtype, [3 * repeats], values * repeats)
        tensor.doc_string = "rare"
        model.graph.initializer.append(tensor)
    model.graph.node.append(helper.make_node("Identity", ["read"], ["copy"]))
    expose(model, "copy", dtype, [3 * repeats])
    after = rewritten(model, skip="cleanup")
    assert all(tensor in after.graph.initializer for tensor in model.graph.initializer[-2:])
    assert model.graph.initializer[-2] in rewritten(model).graph.initializer


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ"])
def test_rewritten_weights_of_rare_types_keep_their_type_and_values(kind):
    net, dtype = Net(21), getattr(TensorProto, kind)
    weights = net.op("DequantizeLinear", net.constant(net.random.integers(1, 7, (5, 3, 3)), dtype), net.constant(0.1))
    after = oracle.checked(net, net.op("Conv", net.input(2, 3, 11), weights), *oracle.ALL_PASSES)
    assert dtype in {tensor.data_type for tensor in after.graph.initializer}


def test_two_constants_with_one_name_are_refused():
    _, model = small_model()
    model.graph.initializer.append(numpy_helper.from_array(np.ones(5, np.float32), model.graph.initializer[1].name))
    with pytest.raises(rewriter.InputError, match="same name"):
        rewriter.optimize(model)


def test_sparse_tensors_and_odd_attributes_survive():
    _, model = small_model()
    values, indices = numpy_helper.from_array(np.ones(1, np.float32), "sparse"), numpy_helper.from_array(np.array([2]))
    sparse = helper.make_sparse_tensor(values, indices, [4])
    model.graph.sparse_initializer.append(sparse)
    node = helper.make_node("Plugin", ["sparse", ""], ["odd"], domain="org.example", blob=b"\xff\xfe", table=sparse)
    node.attribute.append(helper.make_attribute("empty", [], attr_type=AttributeProto.INTS))
    model.graph.node.append(node)
    model.opset_import.append(helper.make_opsetid("org.example", 1))
    expose(model, "odd", FP32, [4])
    after = rewritten(model, verify=True)
    assert (oracle.nodes(after, "Plugin"), list(after.graph.sparse_initializer)) == ([node], [sparse])


def test_optional_sequence_and_map_types_survive():
    _, model = small_model()
    tensor = helper.make_tensor_type_proto(FP32, [1, 2])
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(FP32, []))
    model.graph.input.append(helper.make_value_info("maybe", helper.make_optional_type_proto(tensor)))
    model.graph.node.append(helper.make_node("OptionalGetElement", ["maybe"], ["there"]))
    model.graph.node.append(helper.make_node("SequenceConstruct", ["there"], ["list"]))
    model.graph.node.append(
        helper.make_node("ZipMap", ["there"], ["map"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    )
    for name, element in (("list", tensor), ("map", scores)):
        model.graph.output.append(helper.make_value_info(name, helper.make_sequence_type_proto(element)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    oracle.assert_well_formed(model, rewritten(model, verify=True))


def test_ir_version_3_keeps_every_initializer_among_its_inputs():
    net, model = small_model(9)
    model.ir_version = 3
    model.graph.input.extend(helper.make_tensor_value_info(t.name, FP32, t.dims) for t in model.graph.initializer)
    oracle.assert_equivalent(model, rewritten(model, verify=True), net.feeds())


def test_repeated_node_names_do_not_stop_verification():
    _, model = small_model()
    for node in model.graph.node:
        node.name = "twin"
    assert rewriter.verify(model, rewritten(model, verify=True))


def test_no_stale_shape_is_left_on_a_rewritten_tensor():
    net, model = small_model()
    model = onnx.shape_inference.infer_shapes(model)
    assert model.graph.value_info
    oracle.assert_equivalent(model, rewritten(model), net.feeds())


def test_a_wrong_declared_shape_is_not_trusted():
    net, model = small_model()
    model.graph.value_info.append(helper.make_tensor_value_info(model.graph.node[0].output[0], FP32, [2, 5, 16]))
    oracle.assert_equivalent(small_model()[1], rewritten(model, verify=True), net.feeds())


def test_untouched_nodes_keep_their_order():
    net = Net()
    x = net.input(2, 4)
    first, second = net.op("Sin", x), net.op("Cos", x)
    model = net.model(net.conv(net.input(2, 3, 11), 5), net.op("Tanh", second), net.op("Erf", first))
    kept = ("Sin", "Cos", "Tanh", "Erf")
    assert oracle.nodes(rewritten(model), *kept) == oracle.nodes(model, *kept)


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    net = Net()
    y = net.conv(net.input(1, 3, 5), 5)
    for _ in range(1200):
        y = net.op("Tanh", y, shapes=net.shapes[y])
    before = net.model(y)
    net.nodes.reverse()
    after = oracle.forced(net.model(y), "conv1d-to-conv2d", "pad-channels")
    oracle.assert_equivalent(before, after, net.feeds())


def test_saving_twice_gives_the_same_files_and_keeps_the_weights_in_memory(tmp_path):
    net = Net()
    onnx.save(net.model(net.conv(net.input(2, 17, 11), 17)), tmp_path / "in.onnx", save_as_external_data=True)
    result = rewriter.optimize(tmp_path / "in.onnx", passes=["pad-channels"], force=True)
    listings = []
    for _ in range(2):
        result.save(tmp_path / "out.onnx")
        listings.append({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert listings[0] == listings[1]
    assert oracle.weight_shapes(result.model) == [(24, 24, 3)]


def test_external_data_that_is_not_loaded_is_named(tmp_path):
    net = Net()
    onnx.save(net.model(net.conv(net.input(2, 17, 11), 17)), tmp_path / "in.onnx", save_as_external_data=True)
    with pytest.raises(rewriter.InputError, match="external data"):
        rewriter.optimize(onnx.load(tmp_path / "in.onnx", load_external_data=False))


def test_a_folded_shape_honours_start_and_end():
    net = Net()
    x = net.conv(net.input((2, 3), 3, 11, name="x"), 5)
    after = rewritten(net.model(x, net.op("Shape", x, start=1, end=-1)), shapes={"x": (2, 3, 11)}, static=True)
    assert not oracle.nodes(after, "Shape")
    assert oracle.run(after, net.feeds()[:1])[0][1].tolist() == [5]


@pytest.mark.parametrize("op", ["RandomNormal", "RandomUniformLike", "Custom_TRT"])
def test_random_or_unknown_weights_are_not_frozen(op):
    net = Net()
    source = {"shape": [5, 3, 3]} if op == "RandomNormal" else {}
    weights = net.op(op, *[net.weight(5, 3, 3)] * (not source), shapes=[(5, 3, 3)] * 2, **source)
    x = net.input(2, 3, 11)
    after = rewritten(net.model(net.op("Conv", x, weights, kernel_shape=[3]), net.conv(x, 5)))
    assert oracle.counts(after)[op] == 1
    assert any(array.ndim == 4 for array in oracle.stored(after).values())


@pytest.mark.parametrize("op", ["ConstantOfShape", "Expand"])
@pytest.mark.parametrize("shape", [(1, 5, 50_000), (1, 5, 200, 250)])
def test_a_filled_tensor_is_not_written_out(op, shape):
    net = Net()
    filled = net.op(op, *[net.constant(2)] * (op == "Expand"), net.ints(shape))
    y = net.op("Add", net.same(net.input(1, 3, *shape[2:]), 5), net.op("Neg", filled))
    assert oracle.checked(net, y, *oracle.ALL_PASSES).ByteSize() < 100_000


def test_a_graphsurgeon_graph_is_accepted_and_left_as_it_was():
    import onnx_graphsurgeon as gs

    net = Net(22, BF16)
    model = net.model(net.conv(net.input(2, 3, 11), 5))
    graph = gs.import_onnx(model)
    oracle.assert_equivalent(model, rewriter.optimize(graph, passes=["pad-channels"], force=True).model, net.feeds())
    assert [node.op for node in graph.nodes] == ["Conv"]
