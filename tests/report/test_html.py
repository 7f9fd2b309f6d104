"""The HTML report."""

from html.parser import HTMLParser

import pytest
from samples import FORCED, ragged

import rewriter
from rewriter.measure.bench import Benchmark, Run
from rewriter.measure.profile import LayerProfile, Profile
from rewriter.measure.statistics import Ratio
from rewriter.report import html, html_times

HOSTILE = "</td><script>alert(1)</script><img src=x>&amp;\x1b[2J"


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html.render(report))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += f"{data}|"


def profile(*layers):
    return Profile([LayerProfile(n, nodes, us, 0.1, None, None, "no", n, not nodes, n) for n, nodes, us in layers], 0.1)


def timed(report, before, after, name="x"):
    backend = dict.fromkeys(("gpu", "engine", "version", "driver"), name)
    run = Run({name: (1, 16, 512)}, [2000.0, 800.0], Ratio(2.5, 2.4, 2.6))
    return report | {"benchmark": Benchmark(backend, "fp16", [name], [run], 1e-3, [before, after]).to_dict()}


@pytest.fixture(scope="module")
def report():
    return rewriter.optimize(ragged(), **FORCED | {"verify": True}).report.to_dict()


def test_without_a_benchmark_all_but_the_times_is_shown(report):
    text = Page(report | {"tuning": {"message": "kept two of five"}}).text
    assert "1D convolutions|3|0|" in text and "whole model|region alone" in text and "kept two of five" in text
    assert f"y3|{report['verification']['outputs'][0]['error']:.2g}|0.0001" in text
    assert all(remark["message"] in text for conv in report["convolutions"] for remark in conv["remarks"])
    assert "Time by layer" not in text and "Latency" not in text


def test_an_idle_unverified_run_says_so():
    text = Page(rewriter.optimize(ragged(), passes=[], verify=False).report.to_dict()).text
    assert "No rewrite was applied" in text and "not verified" in text


def test_layers_are_matched_by_their_convolutions(report):
    before = profile(("a", ["conv1", "tanh1"], 90), ("b", ["conv2"], 30), ("c", ["conv3"], 20), ("copy", [], 8))
    after = profile(
        ("d", ["conv1/pad-channels_1"], 25),
        ("e", ["conv1/pad-channels/Conv"], 5),
        ("f", ["conv2", "conv3"], 40),
        ("g", ["tanh3"], 3),
    )
    data = timed(report, before, after)
    rows = [(row.convolutions or row.label, row.us) for row in html_times.rows(data, data["benchmark"]["profiles"])]
    assert rows == [
        (["conv1"], [90, 30]),
        (["conv2", "conv3"], [50, 40]),
        (html_times.COPIES, [8, 0]),
        (html_times.OTHERS, [0, 3]),
    ]
    text = Page(data).text
    assert "2.000 ms|800.0 µs|2.50x|2.400 to 2.600" in text and "90.0 µs|30.0 µs|3.00x" in text


def test_names_from_the_model_stay_text_and_nothing_is_loaded():
    model = ragged(source=HOSTILE)
    model.graph.node[0].name = model.graph.node[-1].output[0] = model.graph.output[0].name = f"n{HOSTILE}"
    result = rewriter.optimize(model, **FORCED | {"verify": True})
    layers = profile((HOSTILE, [f"n{HOSTILE}"], 1.0))
    page = Page(timed(result.report.to_dict(), layers, layers, HOSTILE) | {"model": HOSTILE})
    assert not page.tags & {"script", "img", "link", "a"} and not page.attributes & {"src", "href"}
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text and "url(" not in page.text
    assert "\x1b" not in page.text + str(result.report)
