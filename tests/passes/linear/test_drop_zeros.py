"""drop-zeros."""

import numpy as np
import oracle
import pytest
from nets import Net
from onnx import numpy_helper

import rewriter


@pytest.mark.parametrize("length", [9, (9, 12)])
@pytest.mark.parametrize(("fill", "left"), [(0, 0), (1, 1)])
def test_only_an_add_of_zeros_is_dropped(length, fill, left):
    net = Net()
    y = net.conv(net.input(2, 3, length), 4)
    value = numpy_helper.from_array(np.array([fill], np.float32))
    filled = net.op("ConstantOfShape", net.op("Shape", y), value=value, shapes=net.shapes[y])
    before = net.model(net.op("Relu", net.op("Add", filled, y)))
    after = rewriter.optimize(before, passes=["drop-zeros"]).model
    assert oracle.counts(after)["Add"] == oracle.counts(after)["ConstantOfShape"] == left
    oracle.assert_equivalent(before, after, net.feeds())


def test_zeros_that_broadcast_the_result_stay():
    net = Net()
    model = net.model(net.op("Add", net.conv(net.input(1, 3, 9), 4), net.constant(np.zeros((2, 4, 7)))))
    assert oracle.forced(model, "drop-zeros") == model
