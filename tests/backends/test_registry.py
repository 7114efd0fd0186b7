"""How a name resolves to a backend, and what loading one does and does not touch."""

import json
from pathlib import Path

import pytest
import soundfile
import torch
from support.audio import KEY, SAMPLE_RATE

from latentmark import LatentmarkError, Watermarker
from latentmark.codecs import CODECS
from latentmark.models.waveform import WaveformConfig, WaveformModel


@pytest.fixture
def shadowing_directory(tmp_path, monkeypatch):
    """The working directory contains an untrained checkpoint named like the default backend."""
    monkeypatch.chdir(tmp_path)
    WaveformModel(WaveformConfig()).save(tmp_path / "waveform", {"bits": 32})
    return tmp_path / "waveform"


def test_registered_name_takes_precedence_over_directory(shadowing_directory, watermarked_speech, run_cli):
    assert Watermarker.from_pretrained("waveform", key=KEY).detect(watermarked_speech, SAMPLE_RATE).message == 0xBEEF
    soundfile.write("in.wav", watermarked_speech, SAMPLE_RATE)
    Path("key").write_text(KEY)
    assert run_cli("detect", "in.wav", "--key-file", "key").status == 0


@pytest.mark.parametrize("name", ["./waveform", Path("waveform")])
def test_explicit_path_selects_directory(shadowing_directory, name):
    watermarker = Watermarker.from_pretrained(name, key=KEY, device="cpu")
    assert watermarker.bits == 32
    assert repr(watermarker).startswith(f"Watermarker.from_pretrained({str(shadowing_directory)!r}")


def test_checkpoint_of_unknown_backend_raises(shadowing_directory):
    config_path = shadowing_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"backend": "future"}))
    with pytest.raises(LatentmarkError, match="unknown backend, 'future'"):
        Watermarker.from_pretrained(shadowing_directory, key=KEY)


@pytest.mark.parametrize("backend", ["encodec", "speechtokenizer", "mimi", "mimi-rvq"])
def test_keyed_detection_loads_no_codec(backend, watermarked_speech, run_cli, tmp_path, monkeypatch):
    def refuse_to_load(*_):
        raise LatentmarkError("a codec was loaded")

    for codec_name in CODECS:
        monkeypatch.setitem(CODECS, codec_name, refuse_to_load)
    watermarker = Watermarker(backend, key=KEY)
    assert watermarker.detect(watermarked_speech, SAMPLE_RATE).message == 0xBEEF
    soundfile.write(tmp_path / "in.wav", watermarked_speech, SAMPLE_RATE)
    monkeypatch.setenv("LATENTMARK_KEY", KEY)
    assert run_cli("detect", tmp_path / "in.wav", "--model", backend).status == 0
    with pytest.raises(LatentmarkError, match="a codec was loaded"):
        watermarker.embed(watermarked_speech, SAMPLE_RATE, message=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda watermarker: watermarker.codec,
        lambda watermarker: watermarker.codec_sample_rate,
        lambda watermarker: watermarker.embed_codes(torch.zeros(8, 4, dtype=torch.long), message=1),
        lambda watermarker: watermarker.mark_latents(torch.zeros(1, 8, 4), message=1),
    ],
)
def test_waveform_backend_rejects_codec_features(watermarker, call):
    with pytest.raises(LatentmarkError, match="needs a codec backend"):
        call(watermarker)
