"""The timing cache's file, with a stand-in for TensorRT's object: a set of words."""

import tempfile
from pathlib import Path

import pytest

from rewriter.measure.timing_cache import CacheFile, TimingCache


class Words(set):
    def combine(self, other, ignore_mismatch):
        self.update(other)

    def serialize(self):
        return b" ".join(sorted(self))


class Config:
    """As Polygraphy makes it."""

    def __init__(self, path):
        self.cache = Words(Path(path).read_bytes().split() if path else ())

    def create_timing_cache(self, data):
        return Words(data.split())

    def get_timing_cache(self):
        return None if b"foreign" in self.cache and len(self.cache) > 1 else self.cache


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def build(word, gpu="A/B 100", version="8.6.0", meanwhile=lambda: None):
    """Returns what the build found in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        cache = TimingCache(CacheFile(gpu, version), Path(folder))
        config = Config(cache.copy)
    found = set(config.cache)
    config.cache.add(word)
    meanwhile()
    cache.store(config)
    return found


def test_each_gpu_and_version_has_a_cache_that_outlives_the_process(home):
    assert build(b"conv") == build(b"other", gpu="C") == build(b"other", version="10.3") == set()
    assert build(b"pool") == {b"conv"}
    assert (home / "trt-rewriter/timing/A-B-100-8.6.0.cache.gz").is_file()


def test_overlapping_builds_lose_nothing():
    build(b"slow", meanwhile=lambda: build(b"quick"))
    assert build(b"next") == {b"quick", b"slow"}


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"text", lambda d: d[:12] + b"\xff" + d[13:]])
def test_a_damaged_file_is_replaced(damage):
    build(b"conv")
    path = CacheFile("A/B 100", "8.6.0").path
    path.write_bytes(damage(path.read_bytes()))
    assert build(b"pool") == set()
    assert build(b"next") == {b"pool"}


def test_a_cache_that_tensorrt_rejects_is_dropped():
    build(b"foreign")
    build(b"rejected")
    assert build(b"conv") == set()


def test_a_folder_that_cannot_be_written_only_costs_the_cache(home):
    home.write_text("a file")
    assert build(b"conv") == build(b"pool") == set()
