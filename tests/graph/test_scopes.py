"""Rewriting inside If, Loop and Scan bodies and local functions."""

import oracle
import pytest
from nets import FP32, Net
from onnx import AttributeProto, TensorProto, helper

import rewriter

DOMAIN = "org.example"


def all_rewritten(net, before, skip=()):
    """Every convolution is lifted and padded, the values stay, and each rewrite has evidence."""
    result = rewriter.optimize(before, passes=oracle.ALL_PASSES, skip=skip, force=True)
    oracle.assert_equivalent(before, result.model, net.feeds())
    assert all(len(shape) == 4 and shape[1] % 8 == 0 for shape in oracle.weight_shapes(result.model))
    assert all("region" in step["evidence"] for step in result.report.to_dict()["rewrites"])
    assert not rewriter.optimize(result.model, skip=skip, force=True, verify=False).changed
    return result.model


def choice(net, make, condition=None):
    condition, branches = condition or net.input(dtype=TensorProto.BOOL), {}
    for side in ("then", "else"):
        inner = net.body(f"{net.prefix}{side}/")
        result = make(inner)
        branches[f"{side}_branch"] = inner.graph(result)
    return net.op("If", condition, shapes=inner.shapes[result], **branches)


@pytest.mark.parametrize("storage", ["initializer", "constant", "subgraph"])
def test_inside_nested_branches(storage):
    net = Net(storage=storage)
    x, second = net.input(2, 3, (11, 14)), net.input(dtype=TensorProto.BOOL)
    y = choice(net, lambda outer: choice(outer, lambda inner: inner.same(x, 5), second))
    assert len(oracle.weight_shapes(all_rewritten(net, net.model(y)))) == 4


def test_an_output_and_a_weight_that_a_branch_also_reads():
    net = Net()
    weights = net.weight(3, 3, 3)
    x = net.op("Conv", net.input(2, 3, 11), weights, pads=[1, 1])
    y = choice(net, lambda inner: inner.op("Mul", x, inner.op("ReduceMax", weights)))
    after = all_rewritten(net, net.model(y), skip="cleanup")  # which would fold the branch's use of the weights
    assert net.values[weights] in after.graph.initializer
    assert oracle.nodes(after, "If") == oracle.nodes(net.model(y), "If")


def test_outer_weights_that_only_branches_read_are_dropped_once_rewritten():
    net = Net()
    x, weights = net.input(2, 3, 11), net.weight(5, 3, 3)
    after = all_rewritten(net, net.model(choice(net, lambda inner: inner.op("Conv", x, weights))))
    assert weights not in oracle.stored(after)


def test_a_new_outer_name_avoids_those_inside_a_branch():
    def build(taken):
        net = Net()
        x = net.conv(net.input(2, 3, 11), 5)

        def make(inner):
            return inner.op("Sum", x, *(inner.constant(1, name=name) for name in taken))

        return net, net.model(choice(net, make))

    taken = sorted(name for node in all_rewritten(*build([])).graph.node for name in node.output if "/" in name)
    assert taken
    all_rewritten(*build(taken))


@pytest.mark.parametrize("grows", [False, True], ids=["same length", "longer each turn"])
@pytest.mark.parametrize("declared", [False, True], ids=["no shape", "declared shape"])
def test_inside_a_loop(grows, declared):
    net = Net()
    x, inner = net.input(2, 3, 11), net.body("body/")
    net.dynamic = True
    inner.input(dtype=TensorProto.INT64)
    going, state = inner.input(dtype=TensorProto.BOOL), inner.input(2, 3, (11, 12) if grows else 11)
    if not declared:
        inner.inputs[-1].type.tensor_type.ClearField("shape")
    result = inner.op("Tanh", inner.conv(state, 3, pads=[1, 1 + grows]))
    body = inner.graph(inner.op("Identity", going), result)
    y = net.op("Loop", net.ints(3), "", x, body=body, shapes=net.shapes[x])
    all_rewritten(net, net.model(y))


def test_inside_a_scan():
    net = Net()
    start, frames, inner = net.input(2, 5, 11), net.input(4, 2, 3, 11), net.body("body/")
    state, frame = inner.input(2, 5, 11), inner.input(2, 3, 11)
    body = inner.graph(inner.op("Tanh", inner.op("Add", state, inner.same(frame, 5))))
    all_rewritten(net, net.model(net.op("Scan", start, frames, body=body, num_scan_inputs=1, shapes=net.shapes[start])))


def function(name, inner, result, overload=None, attributes=()):
    inputs, imports = [i.name for i in inner.inputs], [helper.make_opsetid("", inner.opset)]
    return helper.make_function(DOMAIN, name, inputs, [result], inner.nodes, imports, attributes, overload=overload)


def with_functions(model, *functions):
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    model.ir_version = 10
    return model


def block(seed=0):
    inner = Net(storage="constant", seed=seed, prefix=f"f{seed}/")
    return inner, inner.op("Relu", inner.same(inner.input(2, 3, 11), 3))


def test_inside_a_function_that_is_called_at_two_lengths():
    net = Net()
    calls = [net.op("Block", x, domain=DOMAIN, shapes=net.shapes[x]) for x in (net.input(2, 3, 12), net.input(1, 3, 7))]
    made = function("Block", *block())
    made.doc_string = "a block"
    made.metadata_props.add(key="source", value="test")
    (after,) = all_rewritten(net, with_functions(net.model(*calls), made)).functions
    assert (after.doc_string, after.metadata_props) == (made.doc_string, made.metadata_props)


def test_overloads_of_a_function_stay_apart():
    net = Net()
    x = net.input(2, 3, 11)
    calls = [net.op("Block", x, domain=DOMAIN, overload=name, shapes=net.shapes[x]) for name in "ab"]
    functions = [function("Block", *block(seed), overload=name) for seed, name in enumerate("ab")]
    after = all_rewritten(net, with_functions(net.model(*calls), *functions))
    assert [each.overload for each in after.functions] == ["a", "b"]


def test_a_node_whose_attribute_comes_from_the_caller_is_left_alone():
    inner = Net(storage="constant", prefix="f/")
    y = inner.same(inner.op("Softmax", inner.same(inner.input(2, 3, 11), 5)), 3)
    softmax = next(node for node in inner.nodes if node.op_type == "Softmax")
    softmax.attribute.append(AttributeProto(name="axis", ref_attr_name="along", type=AttributeProto.INT))
    net = Net()
    x = net.input(2, 3, 11)
    calls = [net.op("Block", x, domain=DOMAIN, along=axis, shapes=net.shapes[x]) for axis in (-1, 1)]
    after = all_rewritten(net, with_functions(net.model(*calls), function("Block", inner, y, attributes=["along"])))
    assert oracle.nodes(after, "Softmax") == [softmax]


def test_a_function_may_reuse_the_tensor_names_of_its_caller():
    """The function's `cut` has another length than the caller's, and is broadcast against it."""

    def cut(net, x, end):
        net.nodes.append(helper.make_node("Slice", [x, net.ints([0]), net.ints([end]), net.ints([2])], ["cut"]))
        return net.declare("cut", [(2, 3, min(end, n)) for n in (11, 14)])

    inner = Net(storage="constant", prefix="f/")
    x = inner.input(2, 3, (11, 14))
    y = inner.same(inner.op("Add", inner.same(x, 3), cut(inner, x, 1)), 3)
    net = Net()
    x = cut(net, net.input(2, 3, (11, 14)), 99)
    call = net.op("Block", x, domain=DOMAIN, shapes=net.shapes[x], dtype=FP32)
    all_rewritten(net, with_functions(net.model(call), function("Block", inner, y)))
