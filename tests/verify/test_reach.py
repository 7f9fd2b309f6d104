"""The trials reach every switch, index and kind of size, within bounded work."""

import io
import zipfile

import numpy as np
import pytest
from onnx_text import noise, parsed

import rewriter
from rewriter.graph.load import load
from rewriter.runtime import runner
from rewriter.verify.models import compare_models

UNCHECKED = "could not be checked"


def outcome(a, b, **options):
    return rewriter.verify(a, b, **options).outcome


def differs_only_if(condition, inputs="float[1,40] x", result="x", **constants):
    """The outcome for two models that differ only where the text `condition` makes `c` true."""
    text = f"({inputs}) => (float[] y) {{ {condition}  f = Where(c, k, unit)  y = Mul({result}, f) }}"
    numbers = {f"n{n}": np.int64(n) for n in (0, 1, 2, 3, 4, 7, 8, 16000)}
    models = [parsed(text, k=k, unit=1.0, **numbers, **constants) for k in (1.0, 2.0)]
    assert outcome(models[0], models[0]) == "equivalent"
    return outcome(*models)


@pytest.mark.parametrize(
    ("inputs", "condition"),
    [
        ("bool a", "c = Identity(a)"),
        ("bool a", "c = Not(a)"),
        ("bool[1] a", "c = Not(a)"),
        ("bool a, bool b, bool d", "n = Not(b)  e = And(a, n)  c = And(e, d)"),
        ("bool[2] a", "p = Gather(a, n0)  q = Gather(a, n1)  c = Xor(p, q)"),
        ("int64 rate", "c = Equal(rate, n16000)"),
        ("int64 rate", "c = Greater(rate, n16000)"),
    ],
)
def test_every_setting_of_the_switches_is_tried(inputs, condition):
    assert differs_only_if(condition, f"float[1,40] x, {inputs}") == "different"


def test_a_wrong_else_branch_differs():
    text = """(float[1,40] x, bool b) => (float[1,40] y) { y = If(b) <then_branch = t () => (float[1,40] p)
        { p = Relu(x) }, else_branch = e () => (float[1,40] q) { q = Mul(x, k) }> }"""
    assert outcome(parsed(text, k=3.0), parsed(text, k=-7.0)) == "different"


@pytest.mark.parametrize(("rows", "wrong"), [(20, 19), (1000, 617), (50000, 31234)])
@pytest.mark.parametrize("path", ["i = Identity(ids)", "f = Flatten(ids)  i = Cast<to=6>(f)"])
def test_one_wrong_row_of_a_table_differs(rows, wrong, path):
    text = f"(int64[1,8] ids) => (float[1,8,4] y) {{ {path}  y = Gather(table, i) }}"
    table = noise(rows, 4)
    other = table.copy()
    other[wrong, 2] += 0.1
    assert outcome(parsed(text, table=table), parsed(text, table=other)) == "different"


def test_the_whole_range_of_an_index_is_tried_also_where_the_tables_are_equal():
    condition = "g = Gather(table, i)  c = Equal(i, chosen)"
    assert differs_only_if(condition, "int64[1,8] i", "g", table=noise(600), chosen=np.int64(345)) == "different"


def test_an_index_that_allows_less_than_its_table_is_still_compared():
    text = "(int64[1,40] i) => (float[1,40] y) { a = Gather(t, i)  j = Mul(i, ten)  b = Gather(t, j)  y = Add(a, b) }"
    model = parsed(text, t=noise(100), ten=np.int64(10))
    assert outcome(model, model) == "equivalent"


@pytest.mark.parametrize(
    "condition",
    [
        "c = Equal(batch, n1)",
        "c = Greater(batch, n1)",
        "c = Equal(length, n7)",  # the shortest that the kernel allows
        "m = Mod(length, n8)  c = Equal(m, n0)",
        "m = Mod(length, n3)  c = Equal(m, n0)",
        "m = Mod(length, n4)  c = Equal(m, n2)",
        "m = Mod(length, n4)  c = Equal(m, n3)",
        "m = Mod(length, n2)  c = Equal(m, n1)",
    ],
)
def test_every_kind_of_size_is_tried(condition):
    sizes = "r = Conv(x, w)  s = Shape(x)  batch = Gather(s, n0)  length = Gather(s, n2)"
    assert differs_only_if(f"{sizes}  {condition}", "float[n,2,t] x", "r", w=noise(3, 2, 7)) == "different"


def test_each_axis_is_tried_at_its_own_shortest_length():
    condition = "r = Conv(x, w)  s = Shape(x)  height = Gather(s, n2)  c = Equal(height, n3)"
    assert differs_only_if(condition, "float[1,2,h,w] x", "r", w=noise(3, 2, 3, 21)) == "different"


def test_a_length_below_a_pools_window_is_not_held_against_a_model():
    text = "(float[1,2,t] x) => (float[] y) {{ y = {} }}"
    pool = parsed(text.format("AveragePool<kernel_shape=[4], strides=[4]>(x)"))
    conv = parsed(text.format("Conv<strides=[4], group=2>(x, w)"), w=np.full((2, 1, 4), 0.25))
    assert outcome(pool, conv) == "equivalent"


@pytest.mark.parametrize(
    ("layers", "weights"),
    [
        ("y = Conv(x, w)", (4, 5, 3, 3)),
        ("r = Relu(x)  y = ConvTranspose(r, w)", (7, 2, 2, 2)),
        ("t = Transpose<perm=[0,3,1,2]>(x)  y = Conv(t, w)", (4, 3, 1, 1)),
        ("j = Concat<axis=1>(x, x)  y = Conv(j, w)", (4, 10, 1, 1)),
        ("y = MatMul(x, w)", (19, 4)),
        ("y = Mul(x, w)", (6, 1, 1)),
    ],
)
def test_a_dynamic_channel_axis_gets_the_size_that_the_weights_need(layers, weights):
    text = f"(float[a,b,c,d] x) => (float[] y) {{ {layers} }}"
    reference = parsed(text, w=noise(*weights))
    assert outcome(reference, reference) == "equivalent"
    assert outcome(reference, parsed(text, w=noise(*weights) * 1.01)) == "different"


@pytest.mark.parametrize("bad", [(1, 2, 3), (2**20, 2, 2**11)], ids=["too short", "too large"])
def test_a_given_shape_that_cannot_be_run_is_reported(bad):
    model = parsed("(float[n,2,t] x) => (float[n,3,u] y) { y = Conv(x, w) }", w=noise(3, 2, 7))
    shapes, flag = [{"x": (1, 2, 20)}, {"x": bad}], "--shape x:" + "x".join(map(str, bad))
    found = rewriter.verify(model, model, shapes=shapes)
    assert (found.outcome, f"{flag} could not be run" in found.message) == (UNCHECKED, True)
    report = rewriter.optimize(model, shapes=shapes, passes=["conv1d-to-conv2d"], force=True).report.to_dict()
    assert any(f"{flag} could not be run" in note for note in report["notes"])


def test_a_volume_is_compared_at_small_sizes(monkeypatch):
    sizes, run = [], runner.Runner.__call__
    monkeypatch.setattr(runner.Runner, "__call__", lambda self, feed: sizes.append(feed["x"].size) or run(self, feed))
    text = """(float[n,1,d,h,w] x) => (float[] y) { p = MaxPool<kernel_shape=[8,8,8], strides=[8,8,8]>(x)
        u = ConvTranspose<strides=[8,8,8]>(p, k)  y = Add(x, u) }"""
    model = parsed(text, k=noise(1, 32, 8, 8, 8))
    assert outcome(model, model) == "equivalent"
    assert sum(sizes) < 10**6


def test_progress_is_shown_when_asked_for(capsys):
    model = parsed("(float[1,2,20] x) => (float[1,3,14] y) { y = Conv(x, w) }", w=noise(3, 2, 7))
    rewriter.verify(model, model, progress=True)
    assert "verifying" in capsys.readouterr().err
    rewriter.optimize(model, passes=["conv1d-to-conv2d"], force=True, progress=True)
    assert "verifying each rewrite" in capsys.readouterr().err


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_damage_anywhere_in_an_npz_gives_a_clean_error(tmp_path, method):
    from rewriter.graph.feeds import read_inputs

    array, packed, path = io.BytesIO(), io.BytesIO(), tmp_path / "inputs.npz"
    np.save(array, noise(1, 8))
    with zipfile.ZipFile(packed, "w", method) as archive:
        archive.writestr("x.npy", array.getvalue())
    whole, refused = packed.getvalue(), 0
    for place in range(0, len(whole), 2):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                read_inputs(path)
            except rewriter.InputError as error:
                refused += "inputs.npz" in str(error)
    assert refused > len(whole) / 2


def test_a_region_in_a_branch_that_needs_long_inputs_is_reached():
    text = """(float[1,1,t] x) => (float[1,C,u] y) { top = ReduceMax<keepdims=0>(x)  never = Greater(top, large)
        y = If(never) <then_branch = a () => (float[1,2,u] p) { p = Conv(x, w) },
        else_branch = b () => (float[1,1,u] q) { q = Neg(x) }> }"""
    result = rewriter.optimize(parsed(text, w=noise(2, 1, 1000), large=1e4), passes=["conv1d-to-conv2d"], force=True)
    assert [step["evidence"] for step in result.report.to_dict()["rewrites"]] == [["region"]]


def test_a_batch_above_one_is_tried_also_if_another_inputs_first_axis_is_no_batch():
    condition = "r = Add(x, z)  s = Shape(x)  batch = Gather(s, n0)  c = Greater(batch, n1)"
    assert differs_only_if(condition, "float[n,3,t] x, float[u] z", "r") == "different"


def test_regions_take_their_sizes_from_the_feed_with_the_shortest_outputs():
    text = """(float[400] x) => (int64[1,n] y) { a = Abs(x)  small = Less(a, limit)  y = NonZero(small) }"""
    model = load(parsed(text, limit=1.0))
    [feed] = compare_models(model, model).accepted
    assert 0 < np.count_nonzero(abs(feed["x"]) < 1) < 120  # a fifth of the wide data; two thirds of the first feed
