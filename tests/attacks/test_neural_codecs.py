import os

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE, apply_attack

from latentmark import LatentmarkError
from latentmark.attacks import AttackChain, AttackContext, neural_codecs
from latentmark.audio.metrics import compute_si_snr
from latentmark.codecs import CODECS


@pytest.fixture
def input_devices(monkeypatch):
    """Replace every codec by a stub, and return the list of the devices on which the stubs receive audio."""
    devices = []

    class StubCodec:
        sample_rate = 24_000

        def __init__(self, source, device):
            self.device = device

        def round_trip(self, audio, num_codebooks):
            devices.append(audio.device)
            return torch.zeros(audio.shape)

    for name in CODECS:
        monkeypatch.setitem(CODECS, name, StubCodec)
    monkeypatch.setattr(neural_codecs, "_load_codec", neural_codecs._load_codec.__wrapped__)  # bypasses the cache
    return devices


@pytest.mark.parametrize(("context_device", "expected_device"), [(torch.device("meta"), "meta"), (None, "cpu")])
@pytest.mark.parametrize("name", CODECS)
def test_codec_runs_on_context_device(input_devices, name, context_device, expected_device):
    audio = torch.ones(1, SAMPLE_RATE)
    attacked = AttackChain(name)(audio, AttackContext(SAMPLE_RATE, np.random.default_rng(0), device=context_device))
    assert input_devices == [torch.device(expected_device)]
    assert attacked.device == audio.device
    assert attacked.shape == audio.shape


@pytest.mark.parametrize(("text", "expected_error"), [("encodec:5", "1.5, 3, 6"), ("lyra", "LATENTMARK_LYRA")])
def test_unavailable_codec_raises(monkeypatch, speech, text, expected_error):
    monkeypatch.delenv("LATENTMARK_LYRA", raising=False)
    with pytest.raises(LatentmarkError, match=expected_error):
        apply_attack(speech.copy(), text)


@pytest.mark.usefixtures("mimi_directory")
@pytest.mark.parametrize("text", ["mimi:32", "mimi:16", "crop:0.777+mimi:32+mp3"])
def test_watermark_survives_mimi(watermarker, watermarked_speech, text):
    attacked = apply_attack(watermarked_speech, text)
    assert watermarker.detect(attacked, SAMPLE_RATE).message == 0xBEEF
    assert compute_si_snr(torch.tensor(watermarked_speech[-len(attacked) :]), torch.tensor(attacked)) < 16


@pytest.mark.slow
@pytest.mark.skipif("LATENTMARK_LYRA" not in os.environ, reason="needs Lyra's models in LATENTMARK_LYRA")
def test_watermark_survives_lyra(watermarker, watermarked_speech):
    attacked = apply_attack(watermarked_speech, "lyra:6")
    assert watermarker.detect(attacked, SAMPLE_RATE).message == 0xBEEF
    assert compute_si_snr(torch.tensor(watermarked_speech), torch.tensor(attacked)) < 5
