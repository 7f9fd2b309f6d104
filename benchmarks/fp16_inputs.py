"""Realistic inputs for the models of fp16_agreement.py. Each function gives feeds of one shape, by what they hold."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoTokenizer, WhisperFeatureExtractor

from rewriter.graph.tensors import Array

Feeds = dict[str, list[Array]]  # the arrays are in the order of the model's inputs
_PCM = 32767
_PHONEMES = "ðə fˈɛɹi lˈiːvz æt sˈɛvən, ænd ðə lˈæst bˈʌs fɹʌm ðə hˈɑːɹbɚ ɡˈoʊz bˈæk æt mˈɪdnaɪt."  # noqa: RUF001
_SENTENCES = (
    "The ferry leaves at seven, and the last bus from the harbour goes back at midnight.",
    "How do I convert a model to half precision?",
    "Rain.",
    "She repaired the bicycle in the morning, rode forty kilometres along the coast, and was home before dark.",
)


@functools.cache
def _speech() -> Array:
    """A sentence from a Piper voice, at 16 kHz and full scale."""
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")
    settings = json.loads(Path(path).read_text(encoding="utf-8"))
    ids = np.array([[settings["phoneme_id_map"][sign][0] for sign in f"^_{'_'.join(_PHONEMES)}_$"]])
    feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}
    samples = onnxruntime.InferenceSession(models.fetch("piper")).run(None, feed)[0].reshape(-1)
    places = np.arange(0, samples.size, settings["audio"]["sample_rate"] / 16000)
    return np.interp(places, np.arange(samples.size), samples / np.abs(samples).max())


def _music(length: int) -> Array:
    """Plucked notes with six partials each, at 22.05 kHz and full scale."""
    time, sound = np.arange(length) / 22050, np.zeros(length)
    for place, note in enumerate((48, 55, 60, 64, 67, 72, 69, 65)):
        since = np.maximum(time - place * 0.22, 0)
        for partial in range(1, 7):
            sound += np.sin(2 * np.pi * 440 * 2 ** ((note - 69) / 12) * partial * since) * np.exp(-3 * since) / partial
    return sound / np.abs(sound).max()


def _at_each_level(name: str, sound: Array) -> Feeds:
    """With the noise of 16 bits, as any recording has."""
    dither = np.random.default_rng(0).triangular(-1, 0, 1, sound.shape)
    loud, quiet = ((sound * peak + dither).round() for peak in (_PCM - 1, 100))
    return {name: [loud / _PCM], f"{name} as PCM": [loud], f"quiet {name}": [quiet / _PCM], "silence": [sound * 0]}


def _basic_pitch() -> Feeds:
    return _at_each_level("music", _music(43844).reshape(1, -1, 1))


def _dnsmos() -> Feeds:
    return _at_each_level("speech", np.resize(_speech(), (1, 144160)))


def _whisper() -> Feeds:
    extractor = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    sounds = {"one sentence": _speech(), "30 s of speech": np.resize(_speech(), 480000)}
    return {name: [extractor(s, sampling_rate=16000, return_tensors="np").input_features] for name, s in sounds.items()}


def _minilm() -> Feeds:
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(list(_SENTENCES), padding="max_length", max_length=32, return_tensors="np")
    return {"four padded sentences": [tokens[key] for key in ("input_ids", "attention_mask", "token_type_ids")]}


def _ppocr() -> Feeds:
    with tempfile.TemporaryDirectory() as folder:
        models.from_wheel("scikit-image==0.25.2", "skimage/data/page.png", Path(folder, "page.png"))
        page = np.asarray(Image.open(Path(folder, "page.png")).convert("RGB").resize((768, 384)))
    return {"a scanned page": [page.transpose(2, 0, 1)[None] / 127.5 - 1]}


def _magika() -> Feeds:
    """The first and the last 1,024 bytes of each file."""
    root = Path(__file__).parents[1]
    files = [(root / name).read_bytes() for name in ("README.md", "pyproject.toml", "Makefile", "docs/report.png")]
    return {"four files": [np.array([list(data[:1024] + data[-1024:]) for data in files])]}


FEEDS: dict[str, Callable[[], Feeds]] = {
    "basic-pitch": _basic_pitch,
    "dnsmos": _dnsmos,
    "minilm": _minilm,
    "whisper-encoder": _whisper,
    "ppocr-det": _ppocr,
    "magika": _magika,
}
