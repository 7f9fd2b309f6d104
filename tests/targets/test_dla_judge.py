"""What the DLA's judge will pay for work, and what judging costs."""

import pytest
from dla_models import Net, declined, placed, rewritten

import rewriter
from rewriter.targets.dla import judge, surroundings


def stranded(outputs):
    """A large convolution, and behind a GPU node a small one whose padding the DLA does not take."""
    net = Net(1, 64, 8, 8)
    x = net.op("Erf", net.conv("x", 64, 64, 3, 3, pads=[1] * 4))
    net.conv(x, 64, outputs, 1, 1, pads=[1] * 4)
    return net.model()


def test_a_subgraph_is_opened_only_for_a_share_of_the_work():
    assert declined(stranded(2), "move-pads") == ["dla-too-little-work"]
    assert placed(rewritten(stranded(32), passes=["move-pads"])) == (2, 1)


def test_slivers_that_share_a_subgraph_pay_for_it_together():
    net = Net(1, 64, 8, 8)
    x = net.conv(net.op("Erf", net.conv("x", 64, 64, 3, 3, pads=[1] * 4)), 64, 8, 1, 1, pads=[1] * 4)
    net.conv(x, 8, 40, 1, 1, pads=[1] * 4)
    assert placed(rewritten(net.model(), passes=["move-pads"])) == (2, 1)


def test_no_fallback_is_added_for_a_sliver():
    net = Net(1, 64, 4, 4)
    x = net.conv(net.conv("x", 64, 256, 3, 3, pads=[1] * 4), 256, 1, 1, 1)
    net.conv(x, 1, 1, 9, 9, strides=[9, 9], pads=[3] * 4)
    assert declined(net.model(), "fold-stride") == ["dla-too-little-work"]


def test_a_layer_stays_on_the_gpu_if_more_bytes_would_cross():
    net = Net(1, 16, 16, 16)
    net.op("Erf", net.op("Resize", net.conv("x", 16, 16, 1, 1), "", "", net.ints(1, 16, 128, 128)))
    assert declined(net.model(), "resize-by-scales") == ["dla-costly-crossing"]


def test_transposes_that_cancel_go_though_they_are_on_the_dla():
    net = Net(1, 4, 5, 6)
    x = net.op("LeakyRelu", net.op("Transpose", net.conv("x", 4, 4, 1, 1), perm=[0, 2, 3, 1]))
    net.conv(net.op("Transpose", x, perm=[0, 3, 1, 2]), 4, 4, 1, 1)
    result = rewritten(net.model(), passes=["push-transposes"])
    assert [node.op_type for node in result.model.graph.node] == ["Conv", "LeakyRelu", "Conv"]


@pytest.mark.parametrize("between", ["HardSwish", "Erf"])
def test_judging_grows_with_the_model_and_no_faster(monkeypatch, between):
    read = []
    current = surroundings.Surroundings.current
    monkeypatch.setattr(surroundings.Surroundings, "current", lambda *given: read.append(1) or current(*given))
    monkeypatch.setattr(judge, "_SHARE_PER_SUBGRAPH", 0)  # so that every repair asks for the limit

    def reads(blocks):
        net, x = Net(1, 2, 2, 2), "x"
        for _ in range(blocks):
            x = net.op(between, net.conv(x, 2, 2, 1, 1, pads=[1, 0, 0, 0]))
        read.clear()
        rewriter.check(net.model(), target="orin-dla", passes=["lower-activations", "move-pads"])
        return len(read)

    assert reads(120) < 2.5 * reads(60)
