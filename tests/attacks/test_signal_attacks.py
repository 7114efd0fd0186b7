"""The attacks that need no model: dsp, ffmpeg_filters and lossy_codecs."""

from functools import cache

import numpy as np
import pytest
import torch
from support.audio import SAMPLE_RATE, apply_attack, load_speech

from latentmark import LatentmarkError
from latentmark.attacks import ATTACKS, AttackChain, AttackContext, dsp, neural_codecs
from latentmark.audio.metrics import compute_si_snr

SIGNAL_ATTACKS = [name for name, attack in ATTACKS.items() if attack.function.__module__ != neural_codecs.__name__]
DSP_ATTACKS = [name for name, attack in ATTACKS.items() if attack.function.__module__ == dsp.__name__]
DURATION_CHANGING_ATTACKS = ("crop", "fast", "tempo")
TONE_SECONDS = 2


def generate_tone(frequency):
    times = np.arange(TONE_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    return (0.3 * np.sin(2 * np.pi * frequency * times)).astype(np.float32)


def measure_peak_frequency(waveform):
    return np.abs(np.fft.rfft(waveform)).argmax() * SAMPLE_RATE / len(waveform)


@cache
def load_stereo_speech(sample_rate):
    return load_speech(sample_rate, 2).reshape(2, -1)


@pytest.mark.parametrize("sample_rate", [8000, 44100])
@pytest.mark.parametrize("name", SIGNAL_ATTACKS)
def test_attack_changes_audio_reproducibly(name, sample_rate):
    audio = torch.tensor(load_stereo_speech(sample_rate))
    chain = AttackChain("lowpass:3000" if name == "lowpass" else name)  # the default cutoff exceeds 4 kHz

    attacked = chain(audio, AttackContext(sample_rate, np.random.default_rng(1), original=audio / 2))
    repeated = chain(audio, AttackContext(sample_rate, np.random.default_rng(1), original=audio / 2))

    assert np.array_equal(audio, load_stereo_speech(sample_rate)), "the input was modified"
    assert torch.equal(attacked, repeated)
    assert torch.equal(attacked, audio) == (name == "none")
    assert attacked.dtype == torch.float32
    assert attacked.isfinite().all()
    assert len(attacked) == 2
    assert attacked.shape == audio.shape or name in DURATION_CHANGING_ATTACKS


@pytest.mark.parametrize("name", DSP_ATTACKS)
def test_dsp_attack_is_differentiable(name):
    audio = torch.tensor(load_stereo_speech(8000), requires_grad=True)
    context = AttackContext(8000, np.random.default_rng(0), original=audio.detach() / 2)
    AttackChain(name)(audio, context).square().sum().backward()
    assert audio.grad.isfinite().all()
    assert audio.grad.any()


@pytest.mark.parametrize("name", ["mp3", "aac", "opus", "gsm", "resample", "lowpass", "denoise"])
def test_attack_adds_no_delay(speech, name):
    attacked = apply_attack(speech.copy(), name)
    cross_correlation = np.fft.irfft(np.fft.rfft(attacked) * np.fft.rfft(speech).conj(), len(speech))
    lags = np.arange(-1200, 1200)
    assert abs(lags[cross_correlation[lags].argmax()]) <= 1


def test_noise_has_requested_snr(speech):
    noisy = apply_attack(speech.copy(), "noise:12")
    assert compute_si_snr(torch.tensor(speech), torch.tensor(noisy)) == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize(
    ("name", "pitch_ratio", "duration_ratio"), [("fast", 1.2, 1 / 1.2), ("tempo", 1, 1 / 1.2), ("pitch", 1.2, 1)]
)
def test_attack_scales_pitch_and_duration(name, pitch_ratio, duration_ratio):
    attacked = apply_attack(generate_tone(500), f"{name}:1.2")
    assert measure_peak_frequency(attacked) / 500 == pytest.approx(pitch_ratio, rel=0.01)
    assert len(attacked) / (TONE_SECONDS * SAMPLE_RATE) == pytest.approx(duration_ratio, rel=0.01)


@pytest.mark.parametrize(("name", "frequency"), [("lowpass", 4500), ("highpass", 700), ("telephone", 900)])
def test_filter_preserves_passband(name, frequency):
    tone = generate_tone(frequency)
    assert apply_attack(tone, name).std() == pytest.approx(tone.std(), rel=0.03)


@pytest.mark.parametrize(("name", "frequency"), [("lowpass", 5500), ("highpass", 300), ("telephone", 150)])
def test_filter_attenuates_stopband(name, frequency):
    steady_state = apply_attack(generate_tone(frequency), name)[2000:-2000]
    assert steady_state.std() < 0.003


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [("crop:99", "left no audio"), ("replace", "original"), ("bandpass:low=900,high=800", "low < high")],
)
def test_inapplicable_attack_raises(text, expected_error):
    with pytest.raises(LatentmarkError, match=expected_error):
        apply_attack(generate_tone(500), text)
