from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.audio import KEY, SAMPLE_RATE

from latentmark import LatentmarkError
from latentmark.app import service
from latentmark.evaluation.dataset import AudioClip


@pytest.fixture(autouse=True)
def clear_shared_watermarkers():
    yield
    service._load_shared_watermarker.cache_clear()


def test_registered_backend_is_used_even_on_space(custom_backend, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/name")
    watermarker = service.prepare_embedding("custom", KEY)
    assert isinstance(watermarker.implementation, custom_backend)
    assert watermarker.bits == 32


def test_concurrent_visitors_share_one_backend(custom_backend):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(service.prepare_embedding, ["custom"] * 4, "abcd"))
    assert custom_backend.instance_count == 1


def test_unloadable_codec_prevents_embedding(monkeypatch, tmp_path):
    monkeypatch.setenv("LATENTMARK_ENCODEC", str(tmp_path / "nonexistent"))
    with pytest.raises(LatentmarkError, match="neither a directory nor a Hub id"):
        service.prepare_embedding("encodec", KEY)


def test_unloadable_codec_does_not_prevent_detection(monkeypatch, tmp_path, watermarked_speech):
    monkeypatch.setenv("LATENTMARK_ENCODEC", str(tmp_path / "nonexistent"))
    clip = AudioClip(torch.from_numpy(watermarked_speech)[None], SAMPLE_RATE)
    assert service.detect_watermark(clip, service.create_watermarker("encodec", KEY)).message == 0xBEEF


@pytest.mark.parametrize(
    ("backend", "key", "expected_error"), [("nonexistent", KEY, "choose a backend"), ("waveform", "", "key is empty")]
)
def test_invalid_backend_or_key_raises(backend, key, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        service.create_watermarker(backend, key)
