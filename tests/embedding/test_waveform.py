"""What the waveform backend changes in a signal, what it leaves, and what the watermark survives."""

import numpy as np
import pytest
import soxr
import torch
from support.audio import KEY, SAMPLE_RATE, apply_attack, load_speech

from latentmark.audio.metrics import compute_si_snr
from latentmark.evaluation.suites import DEFAULT_ATTACKS

SIGNAL_ATTACKS = [attack for attack in DEFAULT_ATTACKS if not attack.startswith(("mimi", "lyra"))]
WARP_ATTACKS = ["fast:0.8", "fast:1.2", "tempo:0.8", "tempo:1.2", "pitch:0.8", "pitch:1.2"]


@pytest.mark.slow
@pytest.mark.parametrize("attack", [*SIGNAL_ATTACKS, *WARP_ATTACKS, "crop:2.345,end=2+mp3"])
def test_message_survives_attack(watermarker, watermarked_speech, attack):
    assert watermarker.detect(apply_attack(watermarked_speech, attack), SAMPLE_RATE).message == 0xBEEF


@pytest.mark.parametrize("sample_rate", [8000, 11025, 22050, 24000, 44100, 48000, 96000, 192000, 12345])
def test_message_is_detected_before_and_after_resampling(watermarker, sample_rate):
    watermarked = watermarker.embed(load_speech(sample_rate, 4), sample_rate, message=5)
    assert watermarker.detect(watermarked, sample_rate).message == 5
    assert watermarker.detect(soxr.resample(watermarked, sample_rate, SAMPLE_RATE), SAMPLE_RATE).message == 5


def test_fractional_hop_length_does_not_drift(watermarker):
    audio = load_speech(SAMPLE_RATE, 40)
    expected = watermarker.embed(audio, SAMPLE_RATE, message=5) - audio
    resampled = soxr.resample(audio, SAMPLE_RATE, 22050)
    perturbation = soxr.resample(watermarker.embed(resampled, 22050, message=5) - resampled, 22050, SAMPLE_RATE)
    last_seconds = slice(-3 * SAMPLE_RATE, None)
    assert compute_si_snr(torch.from_numpy(expected[last_seconds]), torch.from_numpy(perturbation[last_seconds])) > 10


def test_embed_preserves_spectrum_above_8_khz(watermarker):
    audio = load_speech(48000, 3) + np.random.default_rng(0).normal(0, 0.01, 3 * 48000).astype(np.float32)
    perturbation = watermarker.embed(audio, 48000, message=1) - audio
    window = np.hanning(len(audio))
    is_high_band = np.fft.rfftfreq(len(audio), 1 / 48000) >= 8300
    audio_norm = np.linalg.norm(np.fft.rfft(audio * window)[is_high_band])
    assert np.linalg.norm(np.fft.rfft(perturbation * window)[is_high_band]) < 1e-3 * audio_norm


def test_channels_get_the_same_gains(watermarker, speech):
    left, right = watermarker.embed(np.stack([speech, -0.25 * speech]), SAMPLE_RATE, message=1)
    np.testing.assert_allclose(right, -0.25 * left, atol=1e-6)


def test_dc_offset_is_preserved_without_a_click(watermarker, speech):
    audio = 0.1 * speech + 0.4
    watermarked = watermarker.embed(audio, SAMPLE_RATE, message=3)
    assert watermarked.mean() == pytest.approx(0.4, abs=1e-3)
    assert np.abs(watermarked - audio)[:800].max() < 0.03
    assert watermarker.detect(watermarked, SAMPLE_RATE).message == 3


def test_strength_increases_perturbation_and_robustness(watermarker, speech):
    weak = watermarker.with_key(KEY, strength=0.5).embed(speech, SAMPLE_RATE, message=1)
    strong = watermarker.with_key(KEY, strength=1.5).embed(speech, SAMPLE_RATE, message=1)
    weak_detection = watermarker.detect(apply_attack(weak, "noise:15"), SAMPLE_RATE)
    strong_detection = watermarker.detect(apply_attack(strong, "noise:15"), SAMPLE_RATE)
    assert strong_detection.p_value < weak_detection.p_value
    assert np.std(strong - speech) > 2 * np.std(weak - speech)


@pytest.mark.filterwarnings("ignore::latentmark.WeakMarkWarning")
@pytest.mark.parametrize("num_harmonics", [1, 10])
@pytest.mark.parametrize("fundamental_hz", [110, 440, 1000, 3100])
def test_tones_and_held_notes_are_nearly_unchanged(watermarker, fundamental_hz, num_harmonics):
    times = np.arange(3 * 44100) / 44100
    harmonics = [number for number in range(1, num_harmonics + 1) if number * fundamental_hz < 20_000]
    note = sum(np.sin(2 * np.pi * fundamental_hz * number * times) / number for number in harmonics) / 4
    perturbation = watermarker.embed(note, 44100, message=1) - note
    steady_part = perturbation[8820:-8820]  # the abrupt start and end are clicks
    assert steady_part.std() < 10 ** (-45 / 20) * note.std()
