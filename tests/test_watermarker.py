"""The options, results, errors and checkpoints of `Watermarker`, with the default backend."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from support.audio import KEY, SAMPLE_RATE

from latentmark import PUBLIC_KEY, LatentmarkError, Watermarker, generate_key
from latentmark.audio.metrics import compute_si_snr


def test_detect_returns_the_embedded_message(watermarker, speech, watermarked_speech):
    detection = watermarker.detect(watermarked_speech, SAMPLE_RATE)
    assert detection.detected is True
    assert detection.message == 0xBEEF
    assert detection.best_guess == 0xBEEF
    assert detection.bits == 16
    assert detection.key_name is None
    assert detection.p_value < 1e-30
    [segment] = detection.segments
    assert segment.start < 0.2
    assert segment.end > len(speech) / SAMPLE_RATE - 0.3


def test_embed_keeps_si_snr_above_19_db(speech, watermarked_speech):
    assert compute_si_snr(torch.tensor(speech), torch.tensor(watermarked_speech)) > 19


def test_detection_is_immutable(watermarker, watermarked_speech):
    detection = watermarker.detect(watermarked_speech, SAMPLE_RATE)
    with pytest.raises(dataclasses.FrozenInstanceError):
        detection.message = 1


@pytest.mark.parametrize(("key", "audio_fixture"), [(KEY, "speech"), (PUBLIC_KEY, "watermarked_speech")])
def test_audio_without_the_keys_watermark_is_not_detected(watermarker, request, key, audio_fixture):
    detection = watermarker.with_key(key).detect(request.getfixturevalue(audio_fixture), SAMPLE_RATE)
    assert detection.detected is False
    assert detection.message is None
    assert detection.segments == ()
    assert detection.p_value > 1e-3


@pytest.mark.parametrize(("bits", "message"), [(bits, value) for bits in (16, 32, 64) for value in (0, 2**bits - 1)])
def test_detect_finds_the_payload_size(watermarker, speech, bits, message):
    watermarked = Watermarker(key=KEY.encode(), bits=bits).embed(speech, SAMPLE_RATE, message=message)
    detection = watermarker.detect(watermarked, SAMPLE_RATE)
    assert detection.message == message
    assert detection.bits == bits


def test_detect_thresholds_p_value_at_false_positive_rate(watermarker, watermarked_speech):
    clip = watermarked_speech[SAMPLE_RATE : 2 * SAMPLE_RATE]
    p_value = watermarker.detect(clip, SAMPLE_RATE).p_value
    assert watermarker.detect(clip, SAMPLE_RATE, false_positive_rate=p_value * 2).detected
    assert not watermarker.detect(clip, SAMPLE_RATE, false_positive_rate=p_value / 2).detected


def test_detect_names_the_key_and_corrects_for_the_key_count(watermarker, watermarked_speech):
    other_keys = {str(index): f"key {index}" for index in range(9)}
    keys = other_keys | {"ours": KEY}
    detection = watermarker.with_key("unused").detect(watermarked_speech, SAMPLE_RATE, keys=keys)
    single_key_p_value = watermarker.detect(watermarked_speech, SAMPLE_RATE).p_value
    assert detection.message == 0xBEEF
    assert detection.key_name == "ours"
    assert detection.segments[0].key_name == "ours"
    assert detection.p_value / single_key_p_value == pytest.approx(len(keys), rel=0.01)
    assert not watermarker.detect(watermarked_speech, SAMPLE_RATE, keys=other_keys).detected


@pytest.mark.parametrize("gain", [1, 3, 2**15])
def test_reconstruct_returns_a_copy(watermarker, speech, gain):
    audio = gain * speech
    reconstruction = watermarker.reconstruct(audio, SAMPLE_RATE)
    np.testing.assert_array_equal(reconstruction, audio)
    assert not np.shares_memory(reconstruction, audio)


@pytest.mark.parametrize("message", [-1, 2**16, 1.0, "1", None, True, 2**20000], ids=lambda value: type(value).__name__)
def test_invalid_message_raises(watermarker, speech, message):
    with pytest.raises(LatentmarkError, match="message must be"):
        watermarker.embed(speech, SAMPLE_RATE, message=message)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({}, "PUBLIC_KEY"),
        ({"key": None}, "generate_key"),
        ({"key": b""}, "empty"),
        ({"key": 12}, "str or bytes"),
        ({"key": "k", "backend": "nope"}, "unknown backend 'nope'; choose from waveform"),
        ({"key": "k", "bits": 8}, "16, 32 or 64"),
        ({"key": "k", "strength": 0}, "strength"),
        ({"key": "k", "strength": float("nan")}, "strength"),
        ({"key": "k", "device": "abacus"}, "device"),
        ({"key": "k", "codec": "kyutai/mimi"}, "no codec"),
    ],
)
def test_invalid_constructor_option_raises(options, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        Watermarker(**options)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"false_positive_rate": 0}, "false_positive_rate"),
        ({"false_positive_rate": 1}, "false_positive_rate"),
        ({"keys": {}}, "keys must map"),
        ({"keys": ["k"]}, "keys must map"),
        ({"keys": {"a": ""}}, "empty"),
    ],
)
def test_invalid_detect_option_raises(watermarker, speech, options, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        watermarker.detect(speech, SAMPLE_RATE, **options)


def test_generate_key_returns_distinct_keys_of_64_characters():
    key = generate_key()
    assert len(key) == 64
    assert key != generate_key()


def test_key_is_absent_from_reprs_and_checkpoint(watermarker, speech, tmp_path):
    key = generate_key()
    watermarker = watermarker.with_key(key)
    watermarker.save_pretrained(tmp_path)
    assert key not in repr(watermarker)
    assert key not in repr(watermarker.stream(SAMPLE_RATE, message=1))
    assert key not in repr(watermarker.detect(speech, SAMPLE_RATE, keys={"a": key}))
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.iterdir())


MISPLACED_KEY_CALLS = {
    "backend": lambda watermarker, audio, key: Watermarker(key),
    "checkpoint name": lambda watermarker, audio, key: Watermarker.from_pretrained(key),
    "message": lambda watermarker, audio, key: watermarker.embed(audio, SAMPLE_RATE, message=key),
    "sample rate": lambda watermarker, audio, key: watermarker.detect(audio, key),
    "list of keys": lambda watermarker, audio, key: watermarker.detect(audio, SAMPLE_RATE, keys=[key]),
}


@pytest.mark.parametrize("argument", MISPLACED_KEY_CALLS)
def test_misplaced_key_is_absent_from_the_error(watermarker, speech, argument):
    key = generate_key()
    with pytest.raises(LatentmarkError) as error_info:
        MISPLACED_KEY_CALLS[argument](watermarker, speech, key)
    assert key not in str(error_info.value)


def test_checkpoint_restores_weights_and_options(watermarker, speech, tmp_path):
    directory = tmp_path / "new" / "directory"
    saved = watermarker.with_key(KEY, bits=32, strength=0.8)
    saved.save_pretrained(directory)
    loaded = Watermarker.from_pretrained(directory, key=KEY, device="cpu")
    expected = saved.embed(speech, SAMPLE_RATE, message=2**31)
    np.testing.assert_array_equal(loaded.embed(speech, SAMPLE_RATE, message=2**31), expected)
    assert Watermarker.from_pretrained(str(directory), key=KEY, bits=64).bits == 64


def test_from_pretrained_downloads_a_hub_id(watermarker, watermarked_speech, tmp_path, monkeypatch):
    watermarker.save_pretrained(tmp_path)
    repo_ids = []

    def download_snapshot(repo_id, **options):
        repo_ids.append(repo_id)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    downloaded = Watermarker.from_pretrained("team/mark", key=KEY)
    assert downloaded.detect(watermarked_speech, SAMPLE_RATE).message == 0xBEEF
    assert repo_ids == ["team/mark"]


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [("truncated", "cannot load"), ("newer", "upgrade"), ("", "cannot load"), ("missing", "not a directory")],
)
def test_invalid_checkpoint_raises(watermarker, tmp_path, name, expected_error):
    watermarker.save_pretrained(tmp_path / "truncated")
    weights_path = tmp_path / "truncated" / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    watermarker.save_pretrained(tmp_path / "newer")
    config_path = tmp_path / "newer" / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"version": 99}))
    with pytest.raises(LatentmarkError, match=expected_error):
        Watermarker.from_pretrained(tmp_path / name, key=KEY)
