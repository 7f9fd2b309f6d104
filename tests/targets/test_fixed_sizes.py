"""`check` fails where an export declares a dynamic dimension and has fixed it inside."""

import pytest
from onnx_text import parsed

import rewriter


def model(body, result="float[?,?] y", **constants):
    return parsed(f"(float[n,t,8] x) => ({result}) {{ r = Relu(x)  {body} }}", **constants)


def found(proto, **settings):
    return [each for each in rewriter.check(proto, **settings).findings if each.code == "fixed-dimension"]


@pytest.mark.parametrize(
    ("proto", "axes"),
    [
        (model("[here] y = Reshape(r, s)", s=[4, 40]), [0, 1]),
        (model("[here] y = Reshape(r, s)", s=[0, 40]), [1]),
        (model("[here] y = Concat<axis=1>(k, r)", "float[?,?,8] y", k=(1, 1, 8)), [0]),
        (model("[here] y = Add(r, k)", "float[?,?,8] y", k=(1, 5, 8)), [1]),
        (model("f = Flatten(r)  [here] y = Gemm<transB=1>(f, w)", w=(3, 40)), [1]),
        (model("[here] y = Squeeze(r, a)", a=[0]), [0]),
        (model("[here] y, z = Split<axis=1>(r, s)", "float[?,?,8] y", s=[2, 3]), [1]),
        (model("[here] f = Reshape(r, s)  y = Tanh(f)", "float[n,?] y", s=[1, -1]), [0]),
        (
            model(
                "[here] , y = GRU<hidden_size=2>(r, w, v, , , h)",
                "float[1,?,2] y",
                w=(1, 6, 8),
                v=(1, 6, 2),
                h=(1, 4, 2),
            ),
            [1],
        ),
    ],
)
def test_the_node_and_the_axis_are_named(proto, axes):
    findings = found(proto)
    assert [(each.node, each.severity) for each in findings] == [("here", "error")] * len(axes)
    assert [each.message.partition(" is declared")[0] for each in findings] == [
        f"axis {axis} of input 'x'" for axis in axes
    ]


@pytest.mark.parametrize(
    "proto",
    [
        model("y = Reshape(r, s)", s=[-1, 8]),
        model("y = Reshape(r, s)", "float[?,?,2,4] y", s=[0, 0, 2, 4]),
        model("y = Add(r, k)", "float[?,?,8] y", k=(1, 1, 8)),
        model("p = Slice(r, b, e, a)  y = Add(p, k)", "float[?,?,8] y", b=[0], e=[5], a=[1], k=(1, 5, 8)),
        model("m = ReduceMean<axes=[0,1]>(r)  y = Reshape(m, s)", s=[2, 4]),
    ],
)
def test_a_dimension_that_stays_free_passes(proto):
    assert found(proto) == []


def test_static_shapes_settle_it_and_optimize_only_notes_it():
    proto, shapes = model("y = Reshape(r, s)", s=[0, 40]), {"x": (2, 5, 8)}
    assert found(proto, shapes=shapes, static=True) == []
    assert [(each.code, each.severity) for each in rewriter.optimize(proto, shapes=shapes).report.findings] == [
        ("fixed-dimension", "note")
    ]
